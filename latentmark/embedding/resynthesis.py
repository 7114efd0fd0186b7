"""Embeds a watermark in recorded audio of any sample rate and length, by passing it through a codec in chunks."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from latentmark.audio.dither import quantize_with_dither
from latentmark.audio.limiter import Limiter
from latentmark.audio.overlap import OverlapBuffer
from latentmark.audio.resample import pad_or_trim, resample
from latentmark.audio.stft import FRAME_RATE
from latentmark.embedding.base import BlockEmbedder, EmbeddingOptions
from latentmark.embedding.latent import LatentEmbedder
from latentmark.mark.grid import PERIOD_FRAMES

# Each chunk starts at slot 0 of the spreading code, and on a whole second, which is a whole sample at any rate.
STRIDE_SECONDS = 2 * math.lcm(PERIOD_FRAMES, FRAME_RATE) // FRAME_RATE
# A chunk replaces the previous one at some time from WARM_UP_SECONDS to OVERLAP_SECONDS after its own start.
WARM_UP_SECONDS = 2
OVERLAP_SECONDS = 3
LOOKAHEAD_SECONDS = 1
CHUNK_SECONDS = STRIDE_SECONDS + OVERLAP_SECONDS + LOOKAHEAD_SECONDS
CROSSFADE_SECONDS = 0.04

DRIFT_KNOTS_PER_SECOND = 10
ENVELOPE_CELLS_PER_SECOND = 100
ENVELOPE_HOLD_CELLS = 5
MAX_PAUSE_GAIN = 4.0  # the factor by which a codec's own noise may raise the level of a pause
MAX_MAKEUP_GAIN = 2.0
EPSILON = 1e-12


class ResynthesisEmbedder(BlockEmbedder):
    """Its chunks, and so its output, do not depend on the block sizes."""

    def __init__(
        self,
        latent_embedder: LatentEmbedder,
        patterns: Tensor,
        options: EmbeddingOptions,
        screen_excerpt: Callable[[Tensor, Tensor, int], bool],
    ) -> None:
        """Prepare to embed one of `patterns` in each row of a batch.

        `screen_excerpt` implements `is_clearly_readable`. It takes one row's first chunk of output, of shape
        (num_channels, num_samples), that row's pattern and the sample rate.
        """
        self._latent_embedder = latent_embedder
        self._patterns = patterns
        self._sample_rate = options.sample_rate
        self._strength = options.strength
        self._quantization_step = options.quantization_step
        self._screen_excerpt = screen_excerpt
        self._limiter = Limiter(options.sample_rate)
        self._input = OverlapBuffer()
        self._previous_overlap: Tensor | None = None  # the previous chunk's output for the start of the next
        self._first_output: Tensor | None = None

    def push(self, samples: Tensor) -> Tensor:
        samples = samples.to(self._patterns.device, copy=True)
        self._input.append(samples)
        stride = STRIDE_SECONDS * self._sample_rate
        chunks = self._input.pop_windows(CHUNK_SECONDS * self._sample_rate, stride)
        outputs = [self._embed_chunk(chunk, start_sample, stride) for start_sample, chunk in chunks]
        return torch.cat([samples[..., :0], *outputs], 2)

    def flush(self, samples: Tensor) -> Tensor:
        output = self.push(samples)
        last_chunk = self._input.read()
        return torch.cat([output, self._embed_chunk(last_chunk, self._input.start, last_chunk.shape[2])], 2)

    def is_clearly_readable(self, row_index: int) -> bool:
        if self._first_output is None:
            return False
        return self._screen_excerpt(self._first_output[row_index], self._patterns[row_index], self._sample_rate)

    def _embed_chunk(self, chunk: Tensor, start_sample: int, num_output_samples: int) -> Tensor:
        """Watermark a (batch_size, num_channels, num_samples) chunk, and return its first `num_output_samples`."""
        perturbation = torch.empty_like(chunk)
        for row_index, pattern in enumerate(self._patterns):
            for channel_index, channel in enumerate(chunk[row_index].float().split(1)):
                perturbation[row_index, channel_index] = self._compute_perturbation(channel, pattern)[0]

        cell_length = self._limiter.cell_length
        padding = (cell_length, cell_length + -chunk.shape[2] % cell_length)  # whole cells, and one more at each end
        watermarked = self._limiter.add_perturbation(F.pad(chunk, padding), F.pad(perturbation, padding))
        overlap_length = OVERLAP_SECONDS * self._sample_rate
        if self._previous_overlap is not None:
            overlap = watermarked[..., :overlap_length]
            overlap.copy_(crossfade_chunks(self._previous_overlap, overlap, self._sample_rate))
        self._previous_overlap = watermarked[..., num_output_samples : num_output_samples + overlap_length].clone()

        output = quantize_with_dither(watermarked[..., :num_output_samples], self._quantization_step, start_sample)
        if start_sample == 0:
            self._first_output = output
        return output

    def _compute_perturbation(self, audio: Tensor, pattern: Tensor) -> Tensor:
        """Return what to add to (1, num_samples) audio. Its DC offset, and anything above the codec band, stay."""
        embedder = self._latent_embedder
        codec = embedder.codec
        original = resample(remove_dc_drift(audio, self._sample_rate), self._sample_rate, codec.sample_rate)
        if original.shape[1] < 2 or original.double().std() == 0:
            return torch.zeros_like(audio)
        level_gain = codec.compute_level_gain(original).item()
        original = (original.double() * level_gain).float()

        latents = embedder.add_offset(embedder.encode(original), pattern[None], self._strength)
        decoded = remove_dc_drift(codec.decode(latents)[:, : original.shape[1]], codec.sample_rate)
        perturbation = match_level(decoded, original, codec.sample_rate) - original
        perturbation = resample(perturbation, codec.sample_rate, self._sample_rate)
        return pad_or_trim(perturbation, audio.shape[1]) * (1 / level_gain)


def remove_dc_drift(audio: Tensor, sample_rate: int) -> Tensor:
    """Subtract the mean of (1, num_samples) audio, and its content below about 5 Hz."""
    num_samples = audio.shape[1]
    audio = audio - audio.double().mean().float()
    num_knots = max(DRIFT_KNOTS_PER_SECOND * num_samples // sample_rate, 1)
    local_means = F.adaptive_avg_pool1d(audio[None], num_knots)
    return audio - F.interpolate(local_means, num_samples, mode="linear")[0]


def match_level(decoded: Tensor, original: Tensor, sample_rate: int) -> Tensor:
    """Attenuate (1, num_samples) `decoded` in the pauses of `original`, and then give it the RMS of `original`."""
    cell_length = sample_rate // ENVELOPE_CELLS_PER_SECOND
    original_envelope = _compute_rms_envelope(original, cell_length)
    decoded_envelope = _compute_rms_envelope(decoded, cell_length)
    cell_gains = (MAX_PAUSE_GAIN * original_envelope / (decoded_envelope + EPSILON)).clamp(max=1)
    gains = F.interpolate(cell_gains[None], scale_factor=cell_length, mode="linear")[0, :, : decoded.shape[1]]
    gated = decoded * gains
    return gated * (original.norm() / (gated.norm() + EPSILON)).clamp(max=MAX_MAKEUP_GAIN)


def crossfade_chunks(previous: Tensor, current: Tensor, sample_rate: int) -> Tensor:
    """Fade between two outputs for the same samples where they differ least, which is usually in a pause.

    Both have shape (batch_size, num_channels, OVERLAP_SECONDS * sample_rate).
    """
    fade_length = round(CROSSFADE_SECONDS * sample_rate)
    search_start = WARM_UP_SECONDS * sample_rate
    search_stride = fade_length // 4
    squared_difference = (previous - current)[..., search_start:].square().sum(1, keepdim=True)
    best_positions = F.avg_pool1d(squared_difference, fade_length, search_stride).argmin(2, keepdim=True)
    fade_start = search_start + best_positions * search_stride
    weights = (torch.arange(previous.shape[2], device=previous.device) - fade_start) / fade_length
    return torch.lerp(previous, current, weights.clamp(0, 1).to(previous))


def _compute_rms_envelope(audio: Tensor, cell_length: int) -> Tensor:
    """Map (1, num_samples) audio to (1, num_cells): the highest RMS among the ENVELOPE_HOLD_CELLS around each cell."""
    num_cells = math.ceil(audio.shape[1] / cell_length)
    cells = pad_or_trim(audio, num_cells * cell_length).unflatten(1, (num_cells, cell_length))
    return F.max_pool1d(cells.square().mean(2), ENVELOPE_HOLD_CELLS, 1, ENVELOPE_HOLD_CELLS // 2).sqrt()
