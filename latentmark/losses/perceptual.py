"""Distortion measures that work at any sample rate. Each returns one value per clip, of shape (batch_size,).

`reference_power` and `watermarked_power` are outputs of `compute_power_spectrogram`, of shape
(batch_size, num_frames, NUM_BINS).
"""

import torch.nn.functional as F
from torch import Tensor

from latentmark.audio.stft import BIN_HZ, NUM_BINS, compute_mel_power
from latentmark.losses.nsim import compute_local_moments, get_gammatone_filterbank
from latentmark.losses.pesq import LOUDNESS_EXPONENT

NSIM_POOLING_FRAMES = 5
NSIM_POOLING_STRIDE = 2
NSIM_RELATIVE_FLOOR = 3e-5  # 45 dB below the frame's loudest band
NSIM_STABILITY_CONSTANT = 0.05
NSIM_SILENCE_POWER_RATIO = 1e-4  # 40 dB below the loudest frame
NSIM_SILENT_FRAME_WEIGHT = 0.2

MODULATION_WINDOW_FRAMES = 15
# A cell's weight is 1 + STATIONARITY_WEIGHT / (the local variance of its level + STATIONARITY_VARIANCE_FLOOR).
STATIONARITY_WEIGHT = 8
STATIONARITY_VARIANCE_FLOOR = 0.5

OUTLIER_LOUDNESS_RATIO = 1.2  # about 3 dB
OUTLIER_INCREASE_WEIGHT = 2


def compute_noise_ratio(reference: Tensor, watermarked: Tensor) -> Tensor:
    """Compute the perturbation-to-signal power ratio of audio of shape (batch_size, num_samples)."""
    return (watermarked - reference).square().sum(1) / (reference.square().sum(1) + 1e-12)


def compute_spectrogram_nsim_loss(reference_power: Tensor, watermarked_power: Tensor) -> Tensor:
    """Compute 1 minus the local correlation of gammatone spectrograms in dB, after ViSQOL's NSIM.

    Its scale differs from that of `compute_nsim_loss`, so a limit for one does not apply to the other.
    """
    reference_power, watermarked_power = _normalize_to_peak(reference_power, watermarked_power)
    filterbank = get_gammatone_filterbank(NUM_BINS, BIN_HZ).to(reference_power.device)

    def pool_frames(values: Tensor) -> Tensor:
        return _compute_moving_average(values, NSIM_POOLING_FRAMES, NSIM_POOLING_STRIDE)

    reference_bands = pool_frames(reference_power @ filterbank)
    watermarked_bands = pool_frames(watermarked_power @ filterbank)
    floor = NSIM_RELATIVE_FLOOR * reference_bands.amax(2, keepdim=True) + 1e-9
    reference_db = 10 * (reference_bands + floor).log10()
    watermarked_db = 10 * (watermarked_bands + floor).log10()
    reference_variance, watermarked_variance, covariance = (
        moment + NSIM_STABILITY_CONSTANT for moment in compute_local_moments(reference_db, watermarked_db)
    )
    similarity = covariance / (reference_variance * watermarked_variance).sqrt()
    is_active = reference_power.sum(2, keepdim=True) > NSIM_SILENCE_POWER_RATIO
    activity = pool_frames(is_active.float())[:, 1:-1]
    return _compute_weighted_mean(1 - similarity, activity + NSIM_SILENT_FRAME_WEIGHT)


def compute_modulation_loss(reference_power: Tensor, watermarked_power: Tensor) -> Tensor:
    """Compute the mean squared gain in dB, weighted by loudness and by stationarity, where modulation is audible."""
    reference_power, watermarked_power = _normalize_to_peak(reference_power, watermarked_power)
    reference_mel = compute_mel_power(reference_power) + 1e-8
    watermarked_mel = compute_mel_power(watermarked_power) + 1e-8
    levels_db = 10 * reference_mel.log10()
    levels_db = levels_db - levels_db.mean(1, keepdim=True)
    local_mean_square = _compute_moving_average(levels_db.square(), MODULATION_WINDOW_FRAMES)
    local_mean = _compute_moving_average(levels_db, MODULATION_WINDOW_FRAMES)
    local_variance = (local_mean_square - local_mean.square()).clamp(min=0)
    stationarity = 1 + STATIONARITY_WEIGHT / (local_variance + STATIONARITY_VARIANCE_FLOOR)

    margin = MODULATION_WINDOW_FRAMES // 2
    gains_db = (10 * (watermarked_mel / reference_mel).log10())[:, margin:-margin]
    loudness = reference_mel[:, margin:-margin] ** LOUDNESS_EXPONENT
    return _compute_weighted_mean(gains_db.square() * stationarity, loudness)


def compute_loudness_outlier_loss(reference_power: Tensor, watermarked_power: Tensor) -> Tensor:
    """Compute the change of loudness beyond OUTLIER_LOUDNESS_RATIO, as an L2 norm over bands and L3 over frames.

    As in PESQ, an increase counts more than a decrease.
    """
    reference_mel = compute_mel_power(reference_power)
    watermarked_mel = compute_mel_power(watermarked_power)
    mean_power = reference_mel.mean((1, 2), keepdim=True)
    reference_loudness = (reference_mel / mean_power + 1e-5) ** LOUDNESS_EXPONENT
    watermarked_loudness = (watermarked_mel / mean_power + 1e-5) ** LOUDNESS_EXPONENT
    increase = F.relu(watermarked_loudness - OUTLIER_LOUDNESS_RATIO * reference_loudness)
    decrease = F.relu(reference_loudness - OUTLIER_LOUDNESS_RATIO * watermarked_loudness)
    excess = OUTLIER_INCREASE_WEIGHT * increase + decrease
    return (excess.square().mean(2) + 1e-12).pow(3 / 2).mean(1) ** (1 / 3)


def _normalize_to_peak(reference_power: Tensor, watermarked_power: Tensor) -> tuple[Tensor, Tensor]:
    """Scale both spectrograms so that the reference's loudest frame has a power of 1."""
    peak_power = reference_power.sum(2, keepdim=True).amax(1, keepdim=True) + 1e-20
    return reference_power / peak_power, watermarked_power / peak_power


def _compute_moving_average(values: Tensor, window_frames: int, stride: int = 1) -> Tensor:
    """Average (batch_size, num_frames, num_bands) values over complete windows of frames."""
    return F.avg_pool1d(values.mT, window_frames, stride).mT


def _compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    weights = weights.expand_as(values)
    return (values * weights).sum((1, 2)) / (weights.sum((1, 2)) + 1e-6)
