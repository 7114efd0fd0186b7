"""Embeds a watermark pattern in the latents of a frozen codec."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from latentmark.checkpoint import save_checkpoint
from latentmark.codecs.base import Codec, Encoded
from latentmark.errors import LatentmarkError
from latentmark.models.base import LatentNetwork

Network = TypeVar("Network", bound=LatentNetwork)


@dataclass(frozen=True)
class LatentEmbedder(Generic[Network]):
    """A codec, and a network that was trained for its weights.

    Attributes:
        checkpoint_config: The entries that `save` adds to the checkpoint's config, including "backend".
        keyed: Whether the network's patterns depend on a key.
    """

    codec: Codec
    network: Network
    checkpoint_config: dict[str, Any]
    keyed: bool = True

    def save(self, directory: Path, options: dict[str, Any] | None = None) -> None:
        """Save the network, with the fingerprint of the codec in place of its weights."""
        config = self.checkpoint_config | {
            "model": asdict(self.network.config),
            "options": options or {},
            "codec_fingerprint": self.codec.fingerprint,
        }
        save_checkpoint(directory, self.network, config, keyed=self.keyed)

    def encode(self, audio: Tensor) -> Encoded:
        """Encode (batch_size, num_samples) audio at the codec's sample rate."""
        return self.network.encode(self.codec, self.codec.pad_to_frames(audio))

    def dequantize(self, codes: Tensor) -> Encoded:
        """Pair (batch_size, num_codebooks, num_frames) codes with their latents."""
        return Encoded(self.codec.dequantize(codes), codes)

    def add_offset(self, encoded: Encoded, pattern: Tensor, strength: float = 1.0) -> Tensor:
        """Return the watermarked latents of an utterance, of shape (batch_size, latent_dim, num_frames)."""
        return encoded.latents + strength * self.compute_offset(pattern, 0, encoded.latents.shape[2], encoded.codes)

    def compute_offset(self, pattern: Tensor, start_frame: int, num_frames: int, codes: Tensor | None = None) -> Tensor:
        """Run `LatentNetwork.compute_offset` in chunks, which bounds its memory."""
        offsets = []
        for chunk_start in range(0, num_frames, self.network.max_chunk_frames):
            chunk_frames = min(self.network.max_chunk_frames, num_frames - chunk_start)
            rvq_embeddings = None
            if self.network.requires_codes:
                if codes is None:
                    raise LatentmarkError("this backend needs the RVQ codes as well as the latents; use embed_codes")
                rvq_embeddings = self.codec.get_rvq_embeddings(codes[..., chunk_start : chunk_start + chunk_frames])
            offsets.append(
                self.network.compute_offset(pattern, start_frame + chunk_start, chunk_frames, rvq_embeddings)
            )
        return torch.cat(offsets, dim=2)


def verify_codec_fingerprint(directory: Path, config: dict[str, Any], codec: Codec) -> None:
    """Raise unless the checkpoint in `directory`, whose config is `config`, was trained for `codec`'s weights."""
    if config.get("codec_fingerprint") != codec.fingerprint:
        raise LatentmarkError(
            f"{directory} was trained for other {codec.repository.name} weights; pass those as codec="
        )
