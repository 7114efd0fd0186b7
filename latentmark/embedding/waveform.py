"""The waveform backend's embedder: keyed gains on the audio's own spectrogram."""

import math

import torch
from torch import Tensor

from latentmark.audio.dither import quantize_with_dither
from latentmark.audio.limiter import Limiter
from latentmark.audio.overlap import OverlapBuffer
from latentmark.audio.stft import (
    FRAMES_PER_WINDOW,
    STFT,
    compute_bin_power,
    compute_gain_perturbation,
    compute_mel_power,
    count_complete_frames,
    get_frame_start,
)
from latentmark.embedding.base import BlockEmbedder
from latentmark.embedding.screening import ReadabilityScreen
from latentmark.mark.grid import PERIOD_FRAMES, upsample_chip_period
from latentmark.models.waveform import BACKBONE_STRIDE, EmbedderNetwork

# In beeps and clicks between digital silence, the watermark lies in the edges, which is what masking removes.
MASKING_ERROR_WEIGHT = 3


class WaveformEmbedder(BlockEmbedder):
    """Its output does not depend on the block sizes: each call runs the network again on the context that it needs."""

    def __init__(
        self,
        network: EmbedderNetwork,
        chips: Tensor,
        sample_rate: int,
        strength: float,
        quantization_step: float = 0.0,
        screen: ReadabilityScreen | None = None,
    ) -> None:
        """`chips` has shape (batch_size, PERIOD_SLOTS, NUM_CHIP_BANDS). `screen` is given the frames as they come."""
        self._network = network
        self._frame_chips = upsample_chip_period(chips)
        self._sample_rate = sample_rate
        self._strength = strength
        self._quantization_step = quantization_step
        self._screen = screen
        self._lookahead_frames = network.backbone.lookahead_frames
        self._limiter = Limiter(sample_rate)
        self._input = OverlapBuffer()
        self._num_output_samples = 0
        self._num_screened_frames = 0

    def push(self, samples: Tensor) -> Tensor:
        self._input.append(samples.to(self._frame_chips.device, copy=True))
        end_frame = _round_down(count_complete_frames(self._input.end, self._sample_rate), BACKBONE_STRIDE)
        num_final_samples = get_frame_start(end_frame - self._lookahead_frames, self._sample_rate)
        cell_length = self._limiter.cell_length
        end_sample = _round_down(num_final_samples, cell_length) - cell_length  # the limiter looks one cell ahead
        return self._compute_output(end_frame, end_sample)

    def flush(self, samples: Tensor) -> Tensor:
        self._input.append(samples.to(self._frame_chips.device))
        num_remaining_samples = self._input.end - self._num_output_samples
        num_padding_frames = 2 * FRAMES_PER_WINDOW + BACKBONE_STRIDE + self._lookahead_frames
        end_frame = count_complete_frames(self._input.end, self._sample_rate) + num_padding_frames
        end_sample = math.ceil(self._input.end / self._limiter.cell_length) * self._limiter.cell_length
        return self._compute_output(end_frame, end_sample)[..., :num_remaining_samples]

    def is_clearly_readable(self, row_index: int) -> bool:
        return self._screen is not None and self._screen.has_passed(row_index)

    def _get_context_start_frame(self) -> int:
        """Return the first frame that the next output depends on, aligned to the network's stride."""
        next_frame = count_complete_frames(self._num_output_samples - self._limiter.cell_length, self._sample_rate)
        start_frame = _round_down(next_frame - self._network.backbone.context_frames, BACKBONE_STRIDE)
        return max(start_frame, -BACKBONE_STRIDE)

    def _compute_output(self, end_frame: int, end_sample: int) -> Tensor:
        """Return the output that is still due before `end_sample`, computed from the frames before `end_frame`."""
        buffered_input = self._input.read()
        start_sample = self._num_output_samples
        if end_sample <= start_sample:
            return buffered_input[..., :0]

        start_frame = self._get_context_start_frame()
        stft = STFT(self._sample_rate, start_frame, end_frame, buffered_input.device)
        audio = stft.select_samples(buffered_input, self._input.start)
        spectrum = stft.forward(audio.flatten(0, 1).float()).unflatten(0, audio.shape[:2])
        mel_power = compute_mel_power(compute_bin_power(spectrum)).mean(1)
        period_positions = torch.arange(start_frame, end_frame, device=audio.device) % PERIOD_FRAMES
        gains_db = self._strength * self._network(mel_power, self._frame_chips.index_select(1, period_positions))
        perturbation_spectrum = compute_gain_perturbation(spectrum, gains_db[:, None])
        perturbation = stft.inverse(perturbation_spectrum.flatten(0, 1)).view(audio.shape)

        cell_length = self._limiter.cell_length
        span = slice(start_sample - cell_length - stft.start_sample, end_sample + cell_length - stft.start_sample)
        watermarked = self._limiter.add_perturbation(audio[..., span], perturbation[..., span].to(audio.dtype))
        self._screen_frames(mel_power, gains_db, start_frame, end_frame)

        self._num_output_samples = end_sample
        self._input.discard_before(get_frame_start(self._get_context_start_frame(), self._sample_rate))
        return quantize_with_dither(watermarked, self._quantization_step, start_sample)

    def _screen_frames(self, mel_power: Tensor, gains_db: Tensor, start_frame: int, end_frame: int) -> None:
        """Give the screen the new frames whose gains are final, discounted by what the limiter removed."""
        if self._screen is None:
            return
        num_final_frames = end_frame - self._lookahead_frames
        new_frames = slice(self._num_screened_frames - start_frame, num_final_frames - start_frame)
        gains_db = gains_db[:, new_frames]
        discount = self._limiter.limiting_error + MASKING_ERROR_WEIGHT * self._limiter.masking_error
        if isinstance(discount, Tensor):
            gains_db = gains_db * (1 - discount).clamp(min=0)
        self._screen.add_frames(mel_power[:, new_frames], gains_db)
        self._num_screened_frames = num_final_frames


def embed_chips(network: EmbedderNetwork, audio: Tensor, sample_rate: int, chips: Tensor, strength: float) -> Tensor:
    """Embed any (PERIOD_SLOTS, NUM_CHIP_BANDS) chips in a complete float clip of shape (num_channels, num_samples)."""
    return WaveformEmbedder(network, chips[None], sample_rate, strength).flush(audio[None])[0]


def _round_down(value: int, multiple: int) -> int:
    return value // multiple * multiple
