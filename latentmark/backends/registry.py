"""The table of backends, and the resolution of a name, a directory or a Hub id to one of them."""

import os
from pathlib import Path

import torch

from latentmark.backends.base import BackendSpec, LoadOptions
from latentmark.backends.keyed_codec import KeyedCodecBackend
from latentmark.backends.keyless import KeylessBackend
from latentmark.backends.waveform import WaveformBackend
from latentmark.checkpoint import CONFIG_FILENAME, WEIGHTS_FILENAME, read_config
from latentmark.errors import LatentmarkError
from latentmark.fitting.cache import HeadStore
from latentmark.models.deltamark import DeltaMark
from latentmark.models.heads import OffsetHead, RVQAttentionHead
from latentmark.models.neumark import NeuMark
from latentmark.utils.filesystem import is_directory
from latentmark.utils.hub import HubError, HubOptions, download_files, parse_hub_id

DEFAULT_BACKEND = "waveform"
BACKENDS: dict[str, BackendSpec] = {}


def register_backend(spec: BackendSpec) -> None:
    """Make `spec.name` available to `Watermarker`, the command line and the demo."""
    BACKENDS[spec.name] = spec


for _spec in (
    BackendSpec("waveform", WaveformBackend, "gains on the audio's own spectrogram"),
    BackendSpec("encodec", KeyedCodecBackend, "an offset on EnCodec's latents", "encodec", OffsetHead),
    BackendSpec(
        "speechtokenizer",
        KeyedCodecBackend,
        "residuals on SpeechTokenizer's RVQ embeddings",
        "speechtokenizer",
        RVQAttentionHead,
    ),
    BackendSpec("mimi", KeyedCodecBackend, "an offset on Mimi's latents", "mimi", OffsetHead),
    BackendSpec("mimi-rvq", KeyedCodecBackend, "residuals on Mimi's RVQ embeddings", "mimi", RVQAttentionHead),
    BackendSpec("deltamark-mimi", KeylessBackend, "DeltaMark as published, on Mimi, with no key", "mimi", DeltaMark),
    BackendSpec("neumark-mimi", KeylessBackend, "NeuMark as published, on Mimi, with no key", "mimi", NeuMark),
):
    register_backend(_spec)


def get_backend_spec(name: object) -> BackendSpec:
    if not isinstance(name, str) or name not in BACKENDS:
        raise LatentmarkError(f"unknown backend {name!r}; choose from {', '.join(BACKENDS)}")
    return BACKENDS[name]


def get_backends_with_heads() -> list[str]:
    """Return the names of the backends whose head is fitted to a codec's weights."""
    return [name for name, spec in BACKENDS.items() if issubclass(spec.backend_class, KeyedCodecBackend)]


def create_head_store(name: str, codec_source: object, device: torch.device) -> HeadStore:
    """Load the codec of the backend `name`, and return the store that finds or fits its head."""
    if name not in get_backends_with_heads():
        raise LatentmarkError(f"{name!r} has no head to fit; choose from {', '.join(get_backends_with_heads())}")
    return KeyedCodecBackend(BACKENDS[name], LoadOptions(device, codec_source=codec_source)).get_head_store()


def resolve_model(
    name: str | os.PathLike[str], revision: str | None = None, hub_options: HubOptions | None = None
) -> tuple[BackendSpec, Path | None]:
    """Return the backend for a registered name, a checkpoint directory or a Hub id, and the checkpoint's directory.

    A string that is a registered name always means that backend, whatever the working directory contains. Its
    directory is None.
    """
    if isinstance(name, str) and name in BACKENDS:
        return BACKENDS[name], None
    directory = _locate_checkpoint(name, revision, hub_options or HubOptions())
    checkpoint_type = read_config(directory)["backend"]
    for spec in BACKENDS.values():
        if spec.checkpoint_type == checkpoint_type:
            return spec, directory
    raise LatentmarkError(f"{directory} is a checkpoint of an unknown backend, {checkpoint_type!r}")


def requires_key(name: str | os.PathLike[str]) -> bool:
    return resolve_model(name)[0].backend_class.keyed


def reject_possible_key(name: object) -> None:
    """In a call without a key, `name` may be the key. Raise before it reaches an error message or a server."""
    if isinstance(name, os.PathLike):
        return
    if not isinstance(name, str) or not (name in BACKENDS or is_directory(name) or parse_hub_id(name)):
        raise LatentmarkError(
            f"the first argument is not a directory, a Hub id or one of {', '.join(BACKENDS)}. "
            "A key goes in key=, and latentmark.generate_key() generates one"
        )


def _locate_checkpoint(name: str | os.PathLike[str], revision: str | None, hub_options: HubOptions) -> Path:
    if is_directory(name):
        return Path(name).absolute()
    problem = f"{name} is not a directory, a backend ({', '.join(BACKENDS)}) or a Hub id that can be loaded"
    if (hub_id := parse_hub_id(name)) is None:
        raise LatentmarkError(problem)
    repo_id, inline_revision = hub_id
    try:
        return download_files(repo_id, (CONFIG_FILENAME, WEIGHTS_FILENAME), revision or inline_revision, hub_options)
    except HubError as error:
        raise LatentmarkError(f"{problem}: {error}") from error
