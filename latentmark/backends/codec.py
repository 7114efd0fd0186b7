"""What all codec backends share: embedding by resynthesis, from codes and in latents."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from latentmark.backends.base import Backend
from latentmark.codecs import Codec
from latentmark.embedding.base import EmbeddingOptions
from latentmark.embedding.latent import LatentEmbedder
from latentmark.embedding.resynthesis import ResynthesisEmbedder
from latentmark.errors import LatentmarkError
from latentmark.validation import describe_value, to_integer

MAX_CODES_SECONDS = 600  # one pass of a decoder holds all of its audio, many channels wide


class CodecBackend(Backend):
    """Adds an offset to a frozen codec's latents, which the codec's decoder then renders."""

    resynthesizes = True

    @property
    @abstractmethod
    def codec(self) -> Codec: ...

    @abstractmethod
    def load_embedder(self) -> LatentEmbedder: ...

    def require_codec(self, feature: str) -> Self:
        return self

    def save(self, output_directory: Path, options: dict[str, Any]) -> None:
        self.load_embedder().save(output_directory, options)

    def create_embedder(self, patterns: Tensor, options: EmbeddingOptions) -> ResynthesisEmbedder:
        return ResynthesisEmbedder(self.load_embedder(), patterns, options, self.is_clearly_readable)

    def is_clearly_readable(self, audio: Tensor, pattern: Tensor, sample_rate: int) -> bool:
        """Return whether a shortcut shows that (num_channels, num_samples) audio, or its start, carries `pattern`.

        False means unknown: the caller then runs the detector, which suits a detector that is cheap beside the codec.
        """
        return False

    def embed_codes(self, codes: object, pattern: Tensor, strength: float) -> Tensor:
        """Decode a caller's codes to watermarked audio of shape (batch_size, num_samples)."""
        batched_codes = validate_codes(codes, self.codec)
        embedder = self.load_embedder()
        latents = embedder.add_offset(embedder.dequantize(batched_codes), pattern, strength)
        return self.codec.decode(latents).clamp(-1, 1)

    def compute_offset(self, latents: np.ndarray | Tensor, pattern: Tensor, start_frame: object) -> Tensor:
        """Return the offset to add to a caller's latents, of shape (1, latent_dim, num_frames)."""
        validate_latents(latents, self.codec)
        start_index = to_integer(start_frame)
        if start_index is None or start_index < 0:
            raise LatentmarkError(f"start_frame must be a non-negative integer, not {describe_value(start_frame)}")
        return self.load_embedder().compute_offset(pattern, start_index, latents.shape[2])


def validate_codes(codes: object, codec: Codec) -> Tensor:
    """Return a caller's codes with shape (batch_size, num_codebooks, num_frames), on the codec's device."""
    if isinstance(codes, np.ndarray) and codes.dtype.kind in "iu":
        codes = torch.from_numpy(codes.astype(np.int64))
    if not isinstance(codes, Tensor) or codes.is_floating_point() or codes.is_complex() or codes.dtype == torch.bool:
        raise LatentmarkError("codes must be a NumPy array or a tensor of integers")
    if codes.ndim == 3 and _may_be_codebooks_first(codes.shape, codec):
        raise LatentmarkError(
            f"codes of shape {tuple(codes.shape)} look like (codebooks, batch, frames), but must be (batch, codebooks, "
            f"frames): pass codes.transpose(0, 1). If they are {len(codes)} clips, pass each as (codebooks, frames)"
        )
    if codes.ndim not in (2, 3) or not codes.numel() or codes.shape[-2] > codec.num_codebooks:
        raise LatentmarkError(
            f"codes must be (codebooks, frames) or (batch, codebooks, frames), with 1 to {codec.num_codebooks} "
            f"codebooks and at least one frame, not {tuple(codes.shape)}"
        )
    seconds = codes.shape[-1] * codec.hop_length / codec.sample_rate
    if seconds > MAX_CODES_SECONDS:
        raise LatentmarkError(f"these codes are {seconds:.0f} s long; the limit for one call is {MAX_CODES_SECONDS} s")
    codes = codes.to(codec.device, torch.long)
    if codes.min() < 0 or codes.max() >= codec.codebook_size:
        raise LatentmarkError(f"codes must be from 0 to {codec.codebook_size - 1}; remove any special tokens")
    return codes.reshape(-1, *codes.shape[-2:])


def validate_latents(latents: object, codec: Codec) -> None:
    if not isinstance(latents, np.ndarray | Tensor) or "float" not in str(latents.dtype):
        raise LatentmarkError("latents must be a NumPy array or a tensor of floats")
    if latents.ndim != 3 or latents.shape[1] != codec.latent_dim or 0 in latents.shape:
        raise LatentmarkError(f"latents must be (batch, {codec.latent_dim}, frames), not {tuple(latents.shape)}")


def _may_be_codebooks_first(shape: torch.Size, codec: Codec) -> bool:
    """Recognize the layout of `SpeechTokenizer.encode` and of the quantizers in transformers.

    For any codec, that is the likelier reading of several clips with one codebook each. For a codec whose publisher
    uses the layout, it is also that of any shape whose first axis is the more plausible number of codebooks.
    """
    first_size, second_size, _ = shape
    if first_size > codec.num_codebooks or first_size == second_size:
        return False
    if not codec.returns_codebooks_first:
        return second_size == 1
    return first_size > second_size or first_size == codec.num_codebooks or second_size > codec.num_codebooks
