"""A codec's exact round trip, with a surrogate gradient for its quantizer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from latentmark.audio.resample import pad_or_trim, resample
from latentmark.codecs.base import Codec, Encoded
from latentmark.training.replay_buffer import concatenate_batches

ENCODING_BATCH_SIZE = 4
RIDGE_FRACTION = 0.01  # of the mean variance of the latents


class DifferentiableCodec(nn.Module):
    """Backpropagates through the codec's own decoder and encoder, and through a linear regression of its quantizer.

    A straight-through estimator would overrate the latent directions that a small number of codebooks discards.

    Args:
        codec: The frozen codec.
        codebook_counts: The values of `num_codebooks` that `forward` accepts.
        sample_rate: Of the input and the output, which are resampled to and from the codec's.

    Attributes:
        quantizer_jacobians: Shape (len(codebook_counts), latent_dim, latent_dim). Set by `fit_quantizer`.
    """

    quantizer_jacobians: Tensor

    def __init__(self, codec: Codec, codebook_counts: Sequence[int], sample_rate: int) -> None:
        super().__init__()
        self.codec = codec
        self.codebook_counts = list(codebook_counts)
        self.sample_rate = sample_rate
        jacobians = torch.zeros(len(codebook_counts), codec.latent_dim, codec.latent_dim)
        self.register_buffer("quantizer_jacobians", jacobians)

    def fit_quantizer(self, audio: Tensor) -> None:
        """Regress the quantized latents on the continuous latents of (batch_size, num_samples) audio."""
        encoded_batches = [self._encode(batch, max(self.codebook_counts)) for batch in audio.split(ENCODING_BATCH_SIZE)]
        latents, codes = concatenate_batches(*encoded_batches)
        continuous = _flatten_frames(latents)
        quantized = torch.stack(
            [_flatten_frames(self.codec.dequantize(codes[:, :count])) for count in self.codebook_counts]
        )
        with torch.autocast(audio.device.type, enabled=False):
            centered = continuous - continuous.mean(0)
            gram = centered.T @ continuous
            gram.diagonal().add_(RIDGE_FRACTION * gram.diagonal().mean())
            self.quantizer_jacobians.copy_(torch.linalg.solve(gram, centered.T @ quantized))

    def forward(self, audio: Tensor, num_codebooks: int) -> Tensor:
        """Encode, quantize and decode (batch_size, num_samples) audio. The output has the same shape."""
        latents, codes = self._encode(audio, num_codebooks)
        surrogate = (latents.mT @ self.quantizer_jacobians[self.codebook_counts.index(num_codebooks)]).mT
        decoded = self.codec.decode(self.codec.dequantize(codes) + (surrogate - surrogate.detach()))
        return pad_or_trim(resample(decoded.float(), self.codec.sample_rate, self.sample_rate), audio.shape[1])

    def _encode(self, audio: Tensor, num_codebooks: int) -> Encoded:
        resampled = resample(audio, self.sample_rate, self.codec.sample_rate)
        return self.codec.encode(self.codec.pad_to_frames(resampled), num_codebooks)


def _flatten_frames(latents: Tensor) -> Tensor:
    """Reshape (batch_size, latent_dim, num_frames) to (batch_size * num_frames, latent_dim), in float32."""
    return latents.float().mT.flatten(0, 1)
