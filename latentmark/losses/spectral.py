"""The spectral losses of DeltaMark and NeuMark.

Each takes `reference` and `watermarked` audio of shape (batch_size, num_samples), and returns a scalar.
"""

from collections.abc import Mapping, Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from latentmark.audio.stft import compute_band_weights
from latentmark.losses.stft import STFTResolution, compute_stft_power

NUM_MEL_LOSS_BANDS = 80
MEL_MAGNITUDE_FLOOR = 1e-5

NUM_LOUDNESS_BANDS = 4
LOUDNESS_RESOLUTION = STFTResolution(512, 256)
LOUDNESS_POWER_FLOOR = 1e-7
K_WEIGHTING_SHELF_HZ = 1682
K_WEIGHTING_SHELF_POWER_GAIN = 2.5
K_WEIGHTING_HIGHPASS_HZ = 38

MASKER_KERNEL_SIZE = (5, 3)  # bins, frames
MASKER_RELATIVE_FLOOR = 1e-4


def compute_mel_loss(
    reference: Tensor, watermarked: Tensor, sample_rate: int, resolution_weights: Mapping[STFTResolution, float]
) -> Tensor:
    """Compute the L1 distance between log-mel spectrograms, as a weighted sum over STFT resolutions."""
    losses = []
    for resolution, weight in resolution_weights.items():
        watermarked_log_mel = _compute_log_mel_magnitude(watermarked, sample_rate, resolution)
        reference_log_mel = _compute_log_mel_magnitude(reference, sample_rate, resolution)
        losses.append(weight * F.l1_loss(watermarked_log_mel, reference_log_mel))
    return torch.stack(losses).sum()


def compute_loudness_loss(reference: Tensor, watermarked: Tensor, sample_rate: int) -> Tensor:
    """Compute AudioSeal's time-frequency loudness loss: a soft maximum of the perturbation-to-signal ratio, in dB.

    The ratio is taken in cells of one mel band by 0.5 s. Loudness is K-weighted, as in ITU-R BS.1770.
    """
    fft_size = LOUDNESS_RESOLUTION.window_length
    frequencies = torch.fft.rfftfreq(fft_size, 1 / sample_rate, device=watermarked.device)
    shelf_ratio = (frequencies / K_WEIGHTING_SHELF_HZ) ** 4
    shelf_gains = (1 + K_WEIGHTING_SHELF_POWER_GAIN * shelf_ratio) / (1 + shelf_ratio)
    highpass_gains = (frequencies**2 / (frequencies**2 + K_WEIGHTING_HIGHPASS_HZ**2)) ** 2
    filterbank = _get_mel_filterbank(fft_size, sample_rate, NUM_LOUDNESS_BANDS, watermarked.device)
    filterbank = filterbank * shelf_gains * highpass_gains
    frames_per_cell = sample_rate // LOUDNESS_RESOLUTION.hop_length // 2
    cell_stride = frames_per_cell // 2

    def compute_cell_power(audio: Tensor) -> Tensor:
        band_power = filterbank @ compute_stft_power(audio, LOUDNESS_RESOLUTION)
        return F.avg_pool1d(band_power, frames_per_cell, cell_stride, padding=cell_stride) + LOUDNESS_POWER_FLOOR

    ratios = compute_cell_power(watermarked - reference) / compute_cell_power(reference)
    ratios_db = 10 * ratios.log10().flatten(1)
    return (ratios_db.softmax(1) * ratios_db).sum(1).mean()


def compute_masked_stft_loss(reference: Tensor, watermarked: Tensor, resolutions: Sequence[STFTResolution]) -> Tensor:
    """Compute the perturbation's mean magnitude relative to the reference's local magnitude, which masks it."""
    padding = (MASKER_KERNEL_SIZE[0] // 2, MASKER_KERNEL_SIZE[1] // 2)
    losses = []
    for resolution in resolutions:
        masker_power = F.avg_pool2d(compute_stft_power(reference, resolution), MASKER_KERNEL_SIZE, 1, padding)
        masker_power = masker_power + MASKER_RELATIVE_FLOOR * masker_power.mean((1, 2), keepdim=True)
        perturbation_power = compute_stft_power(watermarked - reference, resolution)
        losses.append((perturbation_power / masker_power).sqrt().mean())
    return torch.stack(losses).mean()


def _compute_log_mel_magnitude(audio: Tensor, sample_rate: int, resolution: STFTResolution) -> Tensor:
    filterbank = _get_mel_filterbank(resolution.window_length, sample_rate, NUM_MEL_LOSS_BANDS, audio.device)
    return (filterbank @ compute_stft_power(audio, resolution).sqrt() + MEL_MAGNITUDE_FLOOR).log()


@cache
def _get_mel_filterbank(fft_size: int, sample_rate: int, num_bands: int, device: torch.device) -> Tensor:
    """Return triangular filters up to 8 kHz, of shape (num_bands, num_bins)."""
    return compute_band_weights(torch.fft.rfftfreq(fft_size, 1 / sample_rate), num_bands).T.to(device)
