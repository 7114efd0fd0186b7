"""The demo's operations on a visitor's audio, and their limits. Nothing here depends on Gradio."""

import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from latentmark.attacks import AttackChain, AttackContext
from latentmark.backends.registry import BACKENDS, get_backends_with_heads
from latentmark.checkpoint import BUNDLED_CHECKPOINTS_DIRECTORY
from latentmark.codecs.loading import get_weights_source
from latentmark.errors import LatentmarkError
from latentmark.evaluation.dataset import AudioClip
from latentmark.evaluation.suites import DEFAULT_ATTACKS
from latentmark.keys import PUBLIC_KEY
from latentmark.media.reader import open_audio_file
from latentmark.results import Detection
from latentmark.watermarker import Watermarker

MAX_UPLOAD_MEGABYTES = 100
MAX_CHANNELS = 2
MAX_SECONDS = 60
MAX_ATTACKED_SECONDS = 2 * MAX_SECONDS  # an attack can slow the audio down
ENCODER_PADDING_SECONDS = 0.1  # a lossy file may exceed a limit by this much
MAX_CHAIN_PASSES = 12

SUITE_SECONDS = 8
SUITE_ATTACKS = [*DEFAULT_ATTACKS, "encodec:6"]
REPEATED_CODEC_ATTACKS = {"Mimi, 4.4 kbps": "mimi:32", "Mimi, 2.2 kbps": "mimi:16"}
NUM_CODEC_PASSES = 4

_construction_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


class Payload(NamedTuple):
    message: int
    bits: int


class AttackResult(NamedTuple):
    """The detection after the attack `chain_text`. If the attack could not run, it is None and `error` says why."""

    chain_text: str
    detection: Detection | None
    error: str = ""


def read_clip(path: str, max_seconds: float = MAX_SECONDS) -> AudioClip:
    """Read an uploaded file. A file beyond the limits raises an error before all of it is decoded."""
    with open_audio_file(Path(path)) as reader:  # it adds the path to the errors of this block
        if reader.num_channels > MAX_CHANNELS:
            raise LatentmarkError(f"it has {reader.num_channels} channels, and the demo's limit is {MAX_CHANNELS}")
        clip = AudioClip(reader.read_excerpt(0, max_seconds + 1), reader.sample_rate)
        if clip.duration > max_seconds + ENCODER_PADDING_SECONDS:
            raise LatentmarkError(f"it is longer than the demo's limit of {max_seconds:g} seconds")
    return clip


def write_clip(clip: AudioClip, path: Path) -> str:
    """Write float samples, so that nothing is clipped or rescaled, and return the path for Gradio."""
    soundfile.write(path, clip.waveform.T.numpy(), clip.sample_rate, subtype="FLOAT")
    return str(path)


def create_watermarker(backend: str, key: str, bits: int | None = None, strength: float | None = None) -> Watermarker:
    """Return a `Watermarker` for one visitor's key. It shares its networks with all others of the backend."""
    if backend not in BACKENDS:
        raise LatentmarkError(f"choose a backend from {', '.join(BACKENDS)}")
    is_keyed = BACKENDS[backend].backend_class.keyed
    if is_keyed and not key:
        raise LatentmarkError(f"the key is empty: type any text, or {PUBLIC_KEY} for a watermark that anyone can read")
    omit_key = not is_keyed and key in ("", PUBLIC_KEY)  # PUBLIC_KEY is the initial value of the key field
    with _construction_locks[backend]:
        shared_watermarker = _load_shared_watermarker(backend)
    return shared_watermarker.with_key(None if omit_key else key, bits=bits, strength=strength)


def prepare_embedding(backend: str, key: str, bits: int | None = None, strength: float | None = None) -> Watermarker:
    """`create_watermarker`, with the backend's codec and head loaded. On a Space, it never fits a head."""
    watermarker = create_watermarker(backend, key, bits, strength)
    needs_fit = backend in get_backends_with_heads() and not (BUNDLED_CHECKPOINTS_DIRECTORY / backend).is_dir()
    if needs_fit and _is_running_on_space():
        raise LatentmarkError(f"this Space has no head for {backend}: its codec could not be downloaded for the build")
    watermarker.load_embedder()
    return watermarker


def apply_attack(clip: AudioClip, chain: AttackChain, original: AudioClip | None = None) -> AudioClip:
    if chain.max_pass_count > MAX_CHAIN_PASSES:
        raise LatentmarkError(f"the demo runs at most {MAX_CHAIN_PASSES} passes in one chain")
    context = AttackContext(
        clip.sample_rate,
        np.random.default_rng(),
        original=original.waveform if original else None,
        max_seconds=MAX_ATTACKED_SECONDS,
    )
    return AudioClip(chain(clip.waveform, context), clip.sample_rate)


def detect_watermark(clip: AudioClip, watermarker: Watermarker) -> Detection:
    return watermarker.detect(clip.waveform[None], clip.sample_rate)


def run_attack_suite(clip: AudioClip, watermarker: Watermarker) -> Iterator[AttackResult]:
    """Yield the result of each of SUITE_ATTACKS as soon as it is known."""
    for chain_text in SUITE_ATTACKS:
        try:
            attacked = apply_attack(clip, AttackChain(chain_text))
        except LatentmarkError as error:
            yield AttackResult(chain_text, None, str(error))
        else:
            yield AttackResult(chain_text, detect_watermark(attacked, watermarker))


def run_codec_passes(clip: AudioClip, watermarker: Watermarker) -> Iterator[tuple[str, int, Detection]]:
    """Yield (label, num_passes, detection) for each of REPEATED_CODEC_ATTACKS, from 0 to NUM_CODEC_PASSES passes."""
    initial_detection = detect_watermark(clip, watermarker)
    for label, chain_text in REPEATED_CODEC_ATTACKS.items():
        yield label, 0, initial_detection
        attacked = clip
        for num_passes in range(1, NUM_CODEC_PASSES + 1):
            attacked = apply_attack(attacked, AttackChain(chain_text))
            yield label, num_passes, detect_watermark(attacked, watermarker)


def _is_running_on_space() -> bool:
    return bool(os.environ.get("SPACE_ID"))


@cache
def _load_shared_watermarker(backend: str) -> Watermarker:
    """It is cached, so it must never hold a visitor's key."""
    spec = BACKENDS[backend]
    key = PUBLIC_KEY if spec.backend_class.keyed else None
    bits = spec.backend_class.payload_bit_counts[0]
    if _is_running_on_space():  # its heads were fitted to the publishers' weights
        return Watermarker(backend, key=key, bits=bits, device="cpu")
    codec_source = get_weights_source(spec.codec_name) if spec.codec_name else None
    return Watermarker(backend, key=key, bits=bits, codec=codec_source)
