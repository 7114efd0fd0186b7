"""Heads: small networks that map chips to an offset on a frozen codec's latents.

A head works in the latents' PCA basis, at a measured scale, and samples the chips at times in seconds. Its
hyperparameters therefore depend on neither the codec's latent scale nor its frame rate.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from latentmark.audio.stft import FRAME_RATE
from latentmark.codecs.config import CodecConfig
from latentmark.mark.grid import FRAMES_PER_SLOT, NUM_CHIP_BANDS, PERIOD_FRAMES, PERIOD_SLOTS, interpolate_over_time
from latentmark.models.base import LatentNetwork
from latentmark.models.pca import PCA

TAP_SPACING_SECONDS = 0.015
TAP_MARGIN_SECONDS = 0.035  # the taps extend this far before and after a codec frame
MAX_RANK = 256
RIDGE_DIAGONAL_FACTOR = 1.3  # regularizes the regression, since adjacent taps are strongly correlated
NUM_ATTENTION_HEADS = 8
KEY_DIM = 8  # per attention head
CONTENT_DIM = 128


class Head(PCA, LatentNetwork):
    """The base class of heads: a linear filter from the chips around each codec frame to PCA coefficients.

    Attributes:
        weight: Shape (num_taps, NUM_CHIP_BANDS, rank).
        bias: Shape (rank,).
        gain: Scalar. It scales the output, so that the entries of `weight` stay of order 1.
    """

    gain: Tensor

    def __init__(self, config: CodecConfig) -> None:
        rank = min(math.ceil(config.latent_dim / NUM_ATTENTION_HEADS) * NUM_ATTENTION_HEADS, MAX_RANK)
        super().__init__(config.latent_dim, rank)
        self.config = config
        frame_seconds = config.hop_length / config.sample_rate
        self.num_taps = math.ceil((frame_seconds + 2 * TAP_MARGIN_SECONDS) / TAP_SPACING_SECONDS)
        self.weight = _create_zero_parameter(self.num_taps, NUM_CHIP_BANDS, rank)
        self.bias = _create_zero_parameter(rank)
        self.register_buffer("gain", torch.ones((), dtype=torch.float32))

    @torch.no_grad()
    def fit_linear_filter(self, latents: Tensor, target_offsets: Tensor, taps: Tensor) -> None:
        """Fit the PCA to `latents`, and then `weight` and `gain` by ridge regression of `target_offsets` on `taps`.

        Args:
            latents: Shape (num_frames, latent_dim).
            target_offsets: The same shape.
            taps: Shape (num_frames, num_taps, NUM_CHIP_BANDS), from `sample_taps`.
        """
        self.fit(latents)
        inputs = taps.flatten(1) / math.sqrt(self.num_taps * NUM_CHIP_BANDS)
        gram = inputs.T @ inputs
        gram.diagonal().mul_(RIDGE_DIAGONAL_FACTOR)
        solution = torch.linalg.solve(gram, inputs.T @ target_offsets @ self.components.T)
        self.gain.copy_(solution.std())
        self.weight.copy_(solution.view_as(self.weight) / self.gain)

    def sample_taps(self, chips: Tensor, start_frame: int, num_frames: int) -> Tensor:
        """Interpolate the periodic chips at `num_taps` times around each codec frame.

        Args:
            chips: Shape (batch_size, PERIOD_SLOTS, NUM_CHIP_BANDS).
            start_frame: Index of the first codec frame.
            num_frames: Number of codec frames.

        Returns:
            Shape (batch_size, num_frames, num_taps, NUM_CHIP_BANDS).
        """
        sample_rate = self.config.sample_rate
        hop_length = self.config.hop_length
        # FRAME_RATE periods are an integer number of samples, so this reduction is exact for any start_frame.
        start_sample = start_frame * hop_length % (PERIOD_FRAMES * sample_rate)
        frame_times = (start_sample + torch.arange(num_frames) * hop_length).double() / sample_rate
        tap_delays = TAP_SPACING_SECONDS * (torch.arange(self.num_taps) + 0.5)
        tap_times = frame_times[:, None] - TAP_MARGIN_SECONDS + tap_delays
        slot_positions = (tap_times * FRAME_RATE / FRAMES_PER_SLOT % PERIOD_SLOTS).flatten().to(chips)

        wrapped_chips = torch.cat([chips, chips[:, :1]], dim=1)
        taps = interpolate_over_time(wrapped_chips, slot_positions.expand(len(chips), -1))
        return taps.unflatten(1, (num_frames, self.num_taps))


class OffsetHead(Head):
    """After DeltaMark: the offset depends on the chips alone. It is one convolution over them."""

    requires_codes = False

    def compute_offset(
        self, pattern: Tensor, start_frame: int, num_frames: int, rvq_embeddings: Tensor | None = None
    ) -> Tensor:
        taps = self.sample_taps(pattern, start_frame, num_frames)
        coefficients = _project(taps.flatten(2), self.weight.flatten(0, 1)) + self.bias
        return self.unproject(self.gain * coefficients)


class RVQAttentionHead(Head):
    """After NeuMark: each codebook attends to a memory of the chips, and the offset is a weighted mean of the results.

    The memory has one entry for each chip band around the frame. A null entry lets a codebook take a smaller offset.
    A codebook's query comes from the sum of the RVQ embeddings up to its own.
    """

    requires_codes = True

    def __init__(self, config: CodecConfig) -> None:
        super().__init__(config)
        attention_dim = NUM_ATTENTION_HEADS * KEY_DIM
        self.content_weight = _create_normal_parameter(self.rank, CONTENT_DIM)
        self.codebook_embedding = _create_zero_parameter(config.num_codebooks, 1, CONTENT_DIM)
        self.query_weight = _create_zero_parameter(CONTENT_DIM, attention_dim)
        self.key_weight = _create_normal_parameter(self.num_taps, attention_dim)
        self.key_bias = _create_normal_parameter(NUM_CHIP_BANDS, attention_dim)
        self.gate_input_weight = _create_normal_parameter(self.rank, CONTENT_DIM)
        self.gate_output_weight = _create_zero_parameter(CONTENT_DIM, self.rank)
        self.codebook_logits = nn.Parameter(torch.arange(1, config.num_codebooks + 1, dtype=torch.float32).log())

    def compute_offset(
        self, pattern: Tensor, start_frame: int, num_frames: int, rvq_embeddings: Tensor | None = None
    ) -> Tensor:
        assert rvq_embeddings is not None
        batch_size, num_codebooks = rvq_embeddings.shape[:2]
        taps = self.sample_taps(pattern, start_frame, num_frames).expand(batch_size, -1, -1, -1)
        whitened_latents = self.whiten(rvq_embeddings.cumsum(1))
        content = F.silu(_project(whitened_latents, self.content_weight) + self.codebook_embedding[:num_codebooks])

        attended = self._attend_to_bands(content, taps)
        # The latent direction that changes a band's gain depends on the sound, so the content gates a correction.
        gated = _project(attended, self.gate_input_weight) * content
        residuals = attended + _project(gated, self.gate_output_weight)
        coefficients = torch.einsum("bkfr,k->bfr", residuals, self.codebook_logits[:num_codebooks].softmax(0))
        return self.unproject(self.gain * coefficients)

    def _attend_to_bands(self, content: Tensor, taps: Tensor) -> Tensor:
        """Apply multi-head attention over the chip bands, independently in each frame.

        The einsum indices are batch, codebook (k), frame, tap, band (n), rank, head and its dimension.

        Args:
            content: Shape (batch_size, num_codebooks, num_frames, CONTENT_DIM).
            taps: Shape (batch_size, num_frames, num_taps, NUM_CHIP_BANDS).

        Returns:
            Shape (batch_size, num_codebooks, num_frames, rank).
        """
        keys = _project(taps.mT, self.key_weight) / 2 + self.key_bias
        values = torch.einsum("bftn,tnr->bfnr", taps, self.weight) / math.sqrt(self.num_taps * NUM_CHIP_BANDS)
        queries = _project(content, self.query_weight)
        scores = torch.einsum("bkfhd,bfnhd->bkfhn", _split_heads(queries), _split_heads(keys)) / KEY_DIM**0.5
        # With zero queries the null entry takes half of the weight, and the scaled result is OffsetHead's filter.
        attention = F.pad(scores, (0, 1), value=math.log(NUM_CHIP_BANDS)).softmax(-1)[..., :-1]
        attended = torch.einsum("bkfhn,bfnhd->bkfhd", attention, _split_heads(values)).flatten(3)
        return 2 * NUM_CHIP_BANDS * attended + self.bias


def _create_normal_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape, dtype=torch.float32))


def _create_zero_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape, dtype=torch.float32))


def _project(inputs: Tensor, weight: Tensor) -> Tensor:
    """Apply a linear map with an equalized learning rate: the fan-in scaling is here, and not in `weight`."""
    return inputs @ weight / math.sqrt(len(weight))


def _split_heads(features: Tensor) -> Tensor:
    return features.unflatten(-1, (NUM_ATTENTION_HEADS, -1))
