"""A differentiable approximation of the perceptual model of PESQ (ITU-T P.862).

Powers are on a scale where 1 is about the threshold of hearing.
"""

from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from latentmark.losses.stft import STFTResolution, compute_stft_power

BIN_HZ = 31.25  # a window of 32 ms
NUM_BINS = 256
MIN_FREQUENCY_HZ = 90
BANDS_PER_BARK = 2.6

LEVEL_ALIGNMENT_BANDS = slice(6, 36)
ALIGNED_FRAME_POWER = 1e10  # chosen so that the result tracks PESQ
FILTER_POWER_OFFSET = 1e3
FILTER_GAIN_RANGE = (0.01, 100)
FRAME_POWER_OFFSET = 5e3
FRAME_GAIN_RANGE = (3e-4, 5)
FRAME_GAIN_SMOOTHING = 0.2  # the weight of the previous frame's gain

LOUDNESS_EXPONENT = 0.23  # Zwicker's law
LOUDNESS_SCALE = 0.187
DEAD_ZONE_FRACTION = 0.25

ASYMMETRY_POWER_OFFSET = 50
ASYMMETRY_EXPONENT = 1.2
MIN_ASYMMETRY = 3
MAX_ASYMMETRY = 12
ASYMMETRY_GATE_SLOPE = 4

QUIET_FRAME_POWER_OFFSET = 1e5
QUIET_FRAME_REFERENCE_POWER = 1e7
QUIET_FRAME_EXPONENT = -0.04
MAX_FRAME_DISTURBANCE = 45
SYLLABLE_FRAMES = 20
SYMMETRIC_WEIGHT = 0.1
ASYMMETRIC_WEIGHT = 0.0309


class BarkBands(NamedTuple):
    filterbank: Tensor  # (num_bands, NUM_BINS), rectangular
    widths: Tensor  # (num_bands, 1), in Bark
    hearing_thresholds: Tensor  # (num_bands, 1)


def compute_pesq_disturbance(reference: Tensor, watermarked: Tensor, sample_rate: int) -> Tensor:
    """Approximate what PESQ subtracts from its maximum raw score of 4.5.

    Args:
        reference: Shape (batch_size, num_samples).
        watermarked: The same shape.
        sample_rate: Of both, in Hz.

    Returns:
        Shape (batch_size,).
    """
    bands = _get_bark_bands(watermarked.device)
    reference_power, watermarked_power = _compensate_gains(
        _compute_aligned_bark_power(reference, sample_rate), _compute_aligned_bark_power(watermarked, sample_rate)
    )
    reference_loudness = _compute_loudness(reference_power, bands.hearing_thresholds)
    watermarked_loudness = _compute_loudness(watermarked_power, bands.hearing_thresholds)
    loudness_difference = (watermarked_loudness - reference_loudness).abs()
    dead_zone = DEAD_ZONE_FRACTION * reference_loudness.minimum(watermarked_loudness)
    disturbance = bands.widths * (loudness_difference - dead_zone).relu()

    # Added sound is more audible than removed sound. A sigmoid replaces PESQ's hard threshold at MIN_ASYMMETRY.
    power_ratio = (watermarked_power + ASYMMETRY_POWER_OFFSET) / (reference_power + ASYMMETRY_POWER_OFFSET)
    asymmetry = power_ratio**ASYMMETRY_EXPONENT
    added_disturbance = disturbance * asymmetry.clamp(max=MAX_ASYMMETRY)
    added_disturbance = added_disturbance * (ASYMMETRY_GATE_SLOPE * (asymmetry / MIN_ASYMMETRY).log()).sigmoid()

    frame_power = reference_power.sum(1) + QUIET_FRAME_POWER_OFFSET
    frame_weights = (frame_power / QUIET_FRAME_REFERENCE_POWER) ** QUIET_FRAME_EXPONENT
    frame_disturbance = (bands.widths.sum() * disturbance.square().sum(1) + 1e-9).sqrt()
    symmetric_disturbance = _aggregate_frames(frame_weights * frame_disturbance)
    asymmetric_disturbance = _aggregate_frames(frame_weights * added_disturbance.sum(1))
    return SYMMETRIC_WEIGHT * symmetric_disturbance + ASYMMETRIC_WEIGHT * asymmetric_disturbance


@cache
def _get_bark_bands(device: torch.device) -> BarkBands:
    frequencies = BIN_HZ * torch.arange(NUM_BINS)
    barks = 13 * (0.00076 * frequencies).atan() + 3.5 * (frequencies / 7500).square().atan()  # Zwicker and Terhardt
    band_indices = (BANDS_PER_BARK * barks).floor()
    filterbank = (band_indices == band_indices[frequencies > MIN_FREQUENCY_HZ].unique()[:, None]).float()
    widths = filterbank @ torch.gradient(barks)[0]
    centers = filterbank @ frequencies / filterbank.sum(1)
    hearing_thresholds = 0.3 + (600 / centers[:, None]) ** 4  # rises by 12 dB per octave below 600 Hz
    return BarkBands(filterbank.to(device), widths[:, None].to(device), hearing_thresholds.to(device))


def _compute_aligned_bark_power(audio: Tensor, sample_rate: int) -> Tensor:
    """Return a Bark spectrogram at the standard listening level, of shape (batch_size, num_bands, num_frames)."""
    window_length = round(sample_rate / BIN_HZ)
    num_bins = min(window_length // 2, NUM_BINS)
    bin_power = compute_stft_power(audio, STFTResolution(window_length, window_length // 2))[:, :num_bins]
    power = _get_bark_bands(audio.device).filterbank[:, :num_bins] @ bin_power
    return ALIGNED_FRAME_POWER * power / power[:, LEVEL_ALIGNMENT_BANDS].sum(1, keepdim=True).mean(2, keepdim=True)


def _compensate_gains(reference_power: Tensor, watermarked_power: Tensor) -> tuple[Tensor, Tensor]:
    """Remove a time-invariant filter and a slowly varying gain from the difference between two Bark spectrograms."""
    watermarked_spectrum = watermarked_power.mean(2, keepdim=True) + FILTER_POWER_OFFSET
    reference_spectrum = reference_power.mean(2, keepdim=True) + FILTER_POWER_OFFSET
    reference_power = reference_power * (watermarked_spectrum / reference_spectrum).clamp(*FILTER_GAIN_RANGE)

    reference_envelope = reference_power.sum(1, keepdim=True) + FRAME_POWER_OFFSET
    watermarked_envelope = watermarked_power.sum(1, keepdim=True) + FRAME_POWER_OFFSET
    frame_gains = reference_envelope / watermarked_envelope
    previous_gains = F.pad(frame_gains, (1, -1), value=1.0)
    frame_gains = torch.lerp(frame_gains, previous_gains, FRAME_GAIN_SMOOTHING).clamp(*FRAME_GAIN_RANGE)
    return reference_power, watermarked_power * frame_gains


def _compute_loudness(power: Tensor, hearing_thresholds: Tensor) -> Tensor:
    threshold_loudness = (2 * hearing_thresholds) ** LOUDNESS_EXPONENT
    return LOUDNESS_SCALE * ((hearing_thresholds + power) ** LOUDNESS_EXPONENT - threshold_loudness).relu()


def _aggregate_frames(frame_disturbance: Tensor) -> Tensor:
    """Reduce (batch_size, num_frames) to (batch_size,): the L6 norm within each syllable, then the L2 norm."""
    saturated = MAX_FRAME_DISTURBANCE * (frame_disturbance / MAX_FRAME_DISTURBANCE).tanh()
    stride = SYLLABLE_FRAMES // 2
    syllable_means = F.avg_pool1d(saturated[:, None] ** 6, SYLLABLE_FRAMES, stride, padding=stride)[:, 0]
    return (syllable_means + 1e-12).pow(2 / 6).mean(1).sqrt()
