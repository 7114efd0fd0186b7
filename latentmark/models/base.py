"""The interface of the networks that embed a watermark in a codec's latents."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor, nn

from latentmark.codecs.base import Codec, Encoded


class LatentNetwork(nn.Module, ABC):
    """Computes the offset that a message adds to the latents of a frozen codec.

    Attributes:
        requires_codes: Whether the offset depends on the audio's RVQ codes as well as on the message.
        config: A dataclass of hyperparameters, which is saved in the checkpoint.
        max_chunk_frames: The most frames to pass to one `compute_offset` call.
    """

    requires_codes: ClassVar[bool]
    config: Any
    max_chunk_frames = 512

    def encode(self, codec: Codec, audio: Tensor) -> Encoded:
        """Encode (batch_size, num_samples) audio of whole frames to the latents that the offset is added to.

        By default they are unquantized, so they keep the residual that the last codebook would discard.
        """
        return codec.encode(audio, codec.num_codebooks if self.requires_codes else 1)

    @abstractmethod
    def compute_offset(
        self, pattern: Tensor, start_frame: int, num_frames: int, rvq_embeddings: Tensor | None = None
    ) -> Tensor:
        """Compute the latent offset of `num_frames` frames.

        Args:
            pattern: The encoded messages, as chips or bits, with a batch size of 1 or batch_size.
            start_frame: Index of the first frame, counted from the start of the utterance.
            num_frames: Number of frames.
            rvq_embeddings: Shape (batch_size, num_codebooks, latent_dim, num_frames), if `requires_codes`.

        Returns:
            Shape (batch_size, latent_dim, num_frames).
        """
