"""The interface through which backends, training and attacks use a neural codec."""

import math
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from latentmark.audio.resample import pad_or_trim
from latentmark.checkpoint import compute_fingerprint
from latentmark.codecs.config import CodecConfig
from latentmark.codecs.loading import HubRepository, freeze_model, resolve_codec_directory
from latentmark.errors import LatentmarkError
from latentmark.utils.hub import HubOptions
from latentmark.utils.torch_context import isolate_model_construction

ROUND_TRIP_CHUNK_SECONDS = 20  # bounds the memory of a round trip
ROUND_TRIP_CONTEXT_SECONDS = 2  # of the previous chunk are encoded again, and then discarded
NOMINAL_RMS_RANGE = (0.03, 0.15)  # the input levels for which codecs are designed
RMS_EPSILON = 1e-30


class Encoded(NamedTuple):
    """The encoding of a batch of audio.

    Attributes:
        latents: Shape (batch_size, latent_dim, num_frames), in the decoder's input space.
        codes: Shape (batch_size, num_codebooks, num_frames), for the first `num_codebooks` RVQ codebooks.
    """

    latents: Tensor
    codes: Tensor


class Codec(ABC):
    """A frozen float32 codec. Audio has the shape (batch_size, num_samples), and latents and codes as in `Encoded`.

    Args:
        source: A Hub id, a directory, or a loaded model, which is copied. None selects the publisher's weights.
        device: Runs the model.
        hub_options: For the download, if there is one.

    Attributes:
        repository: Where the publisher's weights are.
        returns_codebooks_first: Whether the publisher's own API returns (num_codebooks, batch_size, num_frames) codes.
        hop_length: Samples per frame.
        fingerprint: A hash of the weights that does not depend on the kind of `source`.
    """

    repository: ClassVar[HubRepository]
    returns_codebooks_first: ClassVar[bool] = False
    sample_rate: int
    hop_length: int
    latent_dim: int
    num_codebooks: int
    codebook_size: int

    def __init__(self, source: object, device: torch.device, hub_options: HubOptions | None = None) -> None:
        self.device = device
        with isolate_model_construction():
            model = self._load_source(source, hub_options)
            self.fingerprint = compute_fingerprint(model)  # before any layer is folded or replaced
            self.model: Any = freeze_model(model).to(device)
            self._configure()
            if not self._has_trained_codebooks():
                raise LatentmarkError(f"this {self.repository.name} model is untrained: its codebooks are empty")

    @property
    def config(self) -> CodecConfig:
        return CodecConfig(self.sample_rate, self.hop_length, self.latent_dim, self.num_codebooks)

    @abstractmethod
    def encode(self, audio: Tensor, num_codebooks: int = 1) -> Encoded:
        """Return the unquantized latents, and the codes of the first `num_codebooks` codebooks."""

    @abstractmethod
    def get_rvq_embeddings(self, codes: Tensor) -> Tensor:
        """Look up each codebook's term of the latents: shape (batch_size, num_codebooks, latent_dim, num_frames)."""

    @abstractmethod
    def decode(self, latents: Tensor) -> Tensor:
        """Return `hop_length` samples for each frame. It is differentiable."""

    def dequantize(self, codes: Tensor) -> Tensor:
        """Return the latents that `codes` stand for."""
        return self.get_rvq_embeddings(codes).sum(1)

    def extract_features(self, audio: Tensor) -> Tensor:
        """Return the encoder's output, of shape (batch_size, latent_dim, num_frames). It is differentiable."""
        return self.encode(audio).latents

    def pad_to_frames(self, audio: Tensor) -> Tensor:
        """Append zeros up to a multiple of `hop_length`."""
        return pad_or_trim(audio, math.ceil(audio.shape[1] / self.hop_length) * self.hop_length)

    @torch.no_grad()
    def compute_level_gain(self, audio: Tensor) -> Tensor:
        """Return (batch_size, 1) gains that bring each clip into NOMINAL_RMS_RANGE, but its peak no higher than 1."""
        rms = audio.double().std(1, keepdim=True) + RMS_EPSILON
        peak = audio.abs().amax(1, keepdim=True)
        return (rms.clamp(*NOMINAL_RMS_RANGE) / rms).minimum(1 / peak).float()

    @torch.no_grad()
    def round_trip(self, audio: Tensor, num_codebooks: int) -> Tensor:
        """Encode with the first `num_codebooks` codebooks, and decode to the same length."""
        if not 1 <= num_codebooks <= self.num_codebooks:
            raise LatentmarkError(
                f"this {self.repository.name} model has 1 to {self.num_codebooks} codebooks, not {num_codebooks}"
            )
        chunk_length = ROUND_TRIP_CHUNK_SECONDS * self.sample_rate
        decoded_chunks = []
        for start_sample in range(0, audio.shape[1], chunk_length):
            context_length = min(start_sample, ROUND_TRIP_CONTEXT_SECONDS * self.sample_rate)
            chunk = audio[:, start_sample - context_length : start_sample + chunk_length]
            codes = self.encode(self.pad_to_frames(chunk), num_codebooks).codes
            decoded_chunks.append(self.decode(self.dequantize(codes))[:, context_length : chunk.shape[1]])
        return torch.cat(decoded_chunks, dim=1).float()

    def differentiable_round_trip(self, audio: Tensor, num_codebooks: int | None = None) -> Tensor:
        """Encode and decode audio whose length is a multiple of `hop_length`.

        The quantizer has a straight-through gradient. With `num_codebooks` None, it is bypassed altogether.
        """
        latents, codes = self.encode(audio, num_codebooks or 1)
        if num_codebooks:
            latents = latents + (self.dequantize(codes) - latents).detach()
        return self.decode(latents)

    @abstractmethod
    def _load_model(self, directory: Path) -> nn.Module:
        """Load the publisher's file layout. Raise if any weight is missing or unused."""

    def _copy_model(self, model: nn.Module) -> nn.Module | None:
        """Return an independent float32 copy of a caller's model, or None if its type is not supported."""
        return None

    @abstractmethod
    def _configure(self) -> None:
        """Set the sample rate and the dimensions from `self.model`, which is frozen and on `self.device`."""

    def _has_trained_codebooks(self) -> bool:
        codes = torch.zeros(1, self.num_codebooks, 1, dtype=torch.long, device=self.device)
        return bool(self.dequantize(codes).any())

    def _load_source(self, source: object, hub_options: HubOptions | None) -> nn.Module:
        name = self.repository.name
        if source is None or isinstance(source, str | os.PathLike):
            directory = resolve_codec_directory(self.repository, source, hub_options)
            try:
                return self._load_model(directory)
            except LatentmarkError:
                raise
            except Exception as error:  # each library raises its own types for a damaged file
                raise LatentmarkError(f"cannot load the {name} model in {directory}: {error!r}") from error
        model = self._copy_model(source) if isinstance(source, nn.Module) else None
        if model is None:
            raise LatentmarkError(
                f"codec must be a Hub id, a directory or a loaded {name} model, not {type(source).__name__}"
            )
        return model
