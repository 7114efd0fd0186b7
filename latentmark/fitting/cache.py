"""Finds the head for a codec's weights: in the cache, among the bundled checkpoints, or by fitting one."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub.constants
from filelock import FileLock

from latentmark.checkpoint import (
    BUNDLED_CHECKPOINTS_DIRECTORY,
    CONFIG_FILENAME,
    WEIGHTS_FILENAME,
    compute_fingerprint,
    load_checkpoint,
    read_config,
)
from latentmark.codecs import Codec
from latentmark.codecs.config import CodecConfig
from latentmark.embedding.latent import LatentEmbedder, verify_codec_fingerprint
from latentmark.errors import LatentmarkError
from latentmark.fitting.trainer import HeadTrainingConfig, fit_head
from latentmark.models.heads import Head
from latentmark.models.waveform import WaveformModel

CACHE_VARIABLE = "LATENTMARK_CACHE"
LOCK_FILENAME = ".lock"
FINGERPRINT_PREFIX_LENGTH = 16


@dataclass(frozen=True)
class HeadStore:
    """The heads of one backend for one codec's weights and one chip estimator."""

    backend_name: str
    head_class: type[Head]
    codec: Codec
    model: WaveformModel

    @property
    def cache_directory(self) -> Path:
        root = os.environ.get(CACHE_VARIABLE) or Path(huggingface_hub.constants.HF_ASSETS_CACHE, "latentmark")
        fingerprints = (self.codec.fingerprint, compute_fingerprint(self.model.chip_estimator))
        suffix = "-".join(fingerprint[:FINGERPRINT_PREFIX_LENGTH] for fingerprint in fingerprints)
        return Path(root).expanduser() / f"{self.backend_name}-{suffix}"

    def create_untrained(self) -> LatentEmbedder[Head]:
        head = self.head_class(self.codec.config).to(self.codec.device)
        return self._create_embedder(head, compute_fingerprint(self.model.chip_estimator))

    def load(self, directory: Path) -> LatentEmbedder[Head]:
        config = read_config(directory)
        verify_codec_fingerprint(directory, config, self.codec)
        head = load_checkpoint(directory, lambda dimensions: self.head_class(CodecConfig(**dimensions)))
        return self._create_embedder(head.to(self.codec.device), config.get("chip_estimator_fingerprint", ""))

    def load_or_fit(self) -> tuple[LatentEmbedder[Head], Path]:
        """Return the head and its directory. Of processes that start together, one fits it and the others wait."""
        if existing := self._load_existing():
            return existing
        with self._lock_cache():
            return self._load_existing() or (
                self._fit(self.cache_directory, HeadTrainingConfig()),
                self.cache_directory,
            )

    def prepare(self, config: HeadTrainingConfig, output_directory: Path | None, *, overwrite: bool) -> Path:
        """Fit a head into `output_directory`, or into the cache if that is None, and return its directory.

        With the default `config` and no `overwrite`, a cached or bundled head is kept.
        """
        if output_directory is None and config == HeadTrainingConfig() and not overwrite:
            return self.load_or_fit()[1]
        directory = output_directory or self.cache_directory
        if not overwrite and any((directory / name).exists() for name in (CONFIG_FILENAME, WEIGHTS_FILENAME)):
            raise LatentmarkError(f"{directory} already contains a checkpoint; pass --overwrite to replace it")
        with _lock_directory(directory, "choose another") if output_directory else self._lock_cache():
            self._fit(directory, config)
        if output_directory:
            (directory / LOCK_FILENAME).unlink(missing_ok=True)
        return directory

    def _create_embedder(self, head: Head, chip_estimator_fingerprint: str) -> LatentEmbedder[Head]:
        config = {"backend": self.backend_name, "chip_estimator_fingerprint": chip_estimator_fingerprint}
        return LatentEmbedder(self.codec, head, config)

    def _load_existing(self) -> tuple[LatentEmbedder[Head], Path] | None:
        for directory in self.cache_directory, BUNDLED_CHECKPOINTS_DIRECTORY / self.backend_name:
            with suppress(LatentmarkError):  # absent, damaged, or fitted to other weights
                return self.load(directory), directory
        return None

    def _fit(self, directory: Path, config: HeadTrainingConfig) -> LatentEmbedder[Head]:
        embedder = fit_head(self.create_untrained, self.model, config)
        embedder.save(directory)
        return embedder

    def _lock_cache(self) -> AbstractContextManager[None]:
        return _lock_directory(self.cache_directory, f"set {CACHE_VARIABLE} to a writable directory")


@contextmanager
def _lock_directory(directory: Path, remedy: str) -> Iterator[None]:
    """Taking the lock also shows that `directory` is writable, before minutes are spent on fitting."""
    with ExitStack() as stack:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(directory / LOCK_FILENAME))
        except OSError as error:
            raise LatentmarkError(f"cannot write a head to {directory} ({error.strerror}); {remedy}") from error
        yield
