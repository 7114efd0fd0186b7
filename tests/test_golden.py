"""Audio watermarked and checkpoints saved by earlier releases. Running this file adds those that are missing."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import soundfile
import torch
from support.audio import SAMPLE_RATE, load_speech
from support.environment import MINIATURES_DIRECTORY

from latentmark import Watermarker, samples
from latentmark.models.waveform import WaveformConfig, WaveformModel

GOLDEN_DIRECTORY = Path(__file__).with_name("golden") / "v1"
KEY = "the golden key \N{GREEK SMALL LETTER PHI}"
MESSAGES = {16: 0xBEEF, 32: 0xC0FFEE42, 64: 0x0123456789ABCDEF}
KEYED_BACKENDS = ["waveform", "encodec", "speechtokenizer", "mimi", "mimi-rvq"]
KEYLESS_BACKENDS = ["deltamark-mimi", "neumark-mimi"]
KEYED_CHECKPOINTS = ["waveform", "encodec", "speechtokenizer"]
KEYLESS_CHECKPOINT_CODECS = {"deltamark": "encodec", "neumark": "speechtokenizer"}
MAX_RELATIVE_ERROR = 0.05


def load_keyed_checkpoint(name):
    codec = None if name == "waveform" else MINIATURES_DIRECTORY / name
    return Watermarker.from_pretrained(GOLDEN_DIRECTORY / name, key=KEY, codec=codec, device="cpu")


def load_clip():
    return load_speech(SAMPLE_RATE, 3)[SAMPLE_RATE:]


def compute_perturbation(watermarker):
    watermarked = watermarker.embed(load_clip(), SAMPLE_RATE, message=MESSAGES[watermarker.bits])
    return watermarked - watermarker.reconstruct(load_clip(), SAMPLE_RATE)


def compute_keyless_outputs(method):
    codec_directory = MINIATURES_DIRECTORY / KEYLESS_CHECKPOINT_CODECS[method]
    watermarker = Watermarker.from_pretrained(GOLDEN_DIRECTORY / method, codec=codec_directory, device="cpu")
    model = watermarker.implementation.model
    output = model.extract(model.compute_features(watermarker.codec, torch.from_numpy(load_clip())[None]))
    return {
        "change": compute_perturbation(watermarker),
        "bits": output.bit_logits.numpy(),
        "presence": output.presence_logits.numpy(),
    }


def compute_relative_error(actual, expected):
    expected = expected.astype(np.float32)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("bits", MESSAGES)
@pytest.mark.parametrize("backend", KEYED_BACKENDS)
def test_keyed_watermark_is_detected(backend, bits):
    detection = Watermarker(key=KEY).detect_file(GOLDEN_DIRECTORY / f"{backend}-{bits}.ogg")
    assert detection.message == MESSAGES[bits]
    assert detection.bits == bits


@pytest.mark.parametrize("backend", KEYLESS_BACKENDS)
def test_keyless_watermark_is_detected(backend, mimi_directory):
    assert Watermarker.from_pretrained(backend).detect_file(GOLDEN_DIRECTORY / f"{backend}.ogg").message == MESSAGES[16]


# The golden checkpoints are untrained or miniature: their outputs are under test, and not their detectability.
@pytest.mark.filterwarnings("ignore::latentmark.WeakMarkWarning")
@pytest.mark.parametrize("name", KEYED_CHECKPOINTS)
def test_keyed_checkpoint_reproduces_its_output(name):
    watermarker = load_keyed_checkpoint(name)
    assert (watermarker.backend, watermarker.bits, watermarker.strength) == (name, 32, 1.25)
    expected = np.load(GOLDEN_DIRECTORY / name / "change.npy")
    assert compute_relative_error(compute_perturbation(watermarker), expected) < MAX_RELATIVE_ERROR


@pytest.mark.filterwarnings("ignore::latentmark.WeakMarkWarning")
@pytest.mark.parametrize("method", KEYLESS_CHECKPOINT_CODECS)
def test_keyless_checkpoint_reproduces_its_outputs(method):
    expected = np.load(GOLDEN_DIRECTORY / method / "results.npz")
    for name, output in compute_keyless_outputs(method).items():
        assert compute_relative_error(output, expected[name]) < MAX_RELATIVE_ERROR, name


def write_missing_audio():
    for backend in KEYED_BACKENDS:
        is_miniature = backend in KEYLESS_CHECKPOINT_CODECS.values()
        # A miniature codec's watermark is weaker, so it gets more strength and more audio.
        options = {"codec": MINIATURES_DIRECTORY / backend, "strength": 1.5} if is_miniature else {}
        speech = load_speech(SAMPLE_RATE, 10 if is_miniature else None)
        for bits, message in MESSAGES.items():
            if not (path := GOLDEN_DIRECTORY / f"{backend}-{bits}.ogg").exists():
                watermarker = Watermarker(backend, key=KEY, bits=bits, **options)
                soundfile.write(path, watermarker.embed(speech, SAMPLE_RATE, message=message), SAMPLE_RATE)
    for backend in KEYLESS_BACKENDS:
        if not (path := GOLDEN_DIRECTORY / f"{backend}.ogg").exists():
            watermarked = Watermarker(backend).embed(load_speech(SAMPLE_RATE), SAMPLE_RATE, message=MESSAGES[16])
            soundfile.write(path, watermarked, SAMPLE_RATE)


def write_missing_keyed_checkpoints():
    options = {"bits": 32, "strength": 1.25}
    for name in KEYED_CHECKPOINTS:
        if (directory := GOLDEN_DIRECTORY / name).exists():
            continue
        if name == "waveform":  # small and random, since only its layout is under test
            torch.manual_seed(0)
            model = WaveformModel(WaveformConfig(8, [1, 2], 8, [1]))
            torch.nn.init.normal_(model.embedder.backbone.head.weight, std=0.3)
            model.save(directory, options)
        else:
            Watermarker(name, key=KEY, codec=MINIATURES_DIRECTORY / name, **options).save_pretrained(directory)
        np.save(directory / "change.npy", compute_perturbation(load_keyed_checkpoint(name)).astype(np.float16))


def write_missing_keyless_checkpoints():
    from support import tiny_recipes  # it needs the `train` extra

    for method, codec_name in KEYLESS_CHECKPOINT_CODECS.items():
        if (directory := GOLDEN_DIRECTORY / method).exists():
            continue
        with TemporaryDirectory() as run_directory:
            tiny_recipes.train(method, samples.SPEECH.parent, run_directory, 2)
            Watermarker.from_pretrained(run_directory, codec=MINIATURES_DIRECTORY / codec_name).save_pretrained(
                directory
            )
        outputs = {name: output.astype(np.float16) for name, output in compute_keyless_outputs(method).items()}
        np.savez(directory / "results.npz", **outputs)


if __name__ == "__main__":
    GOLDEN_DIRECTORY.mkdir(parents=True, exist_ok=True)
    write_missing_audio()
    write_missing_keyed_checkpoints()
    write_missing_keyless_checkpoints()
