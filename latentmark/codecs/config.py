"""The dimensions of a codec."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CodecConfig:
    """The attributes of a `Codec` that determine the shape of a network for it. Checkpoints store them."""

    sample_rate: int
    hop_length: int
    latent_dim: int
    num_codebooks: int
