"""A differentiable approximation of NSIM, the neurogram similarity index on which ViSQOL is based."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from latentmark.losses.stft import STFTResolution, compute_stft_power

SAMPLE_RATE = 16_000
WINDOW_LENGTH = 1280  # 80 ms
RESOLUTION = STFTResolution(WINDOW_LENGTH, WINDOW_LENGTH // 4, center=False)
STABILITY_CONSTANT = 4.5e-4

NUM_BANDS = 21
LOWEST_CENTER_HZ = 50
HIGHEST_EDGE_HZ = 8000
ERB_CORNER_HZ = 229  # the ERB-rate scale is logarithmic in frequency + ERB_CORNER_HZ
MIN_BANDWIDTH_HZ = 25.2
BANDWIDTH_SLOPE = 0.11
GAMMATONE_ORDER = 4.0

# The taps of a separable 3 x 3 Gaussian window.
CENTER_TAP = 0.79
SIDE_TAP = 0.105


def compute_nsim_loss(reference: Tensor, watermarked: Tensor) -> Tensor:
    """Approximate 1 - NSIM, from the local correlation of gammatone spectrograms.

    Args:
        reference: Shape (batch_size, num_samples), at 16 kHz.
        watermarked: The same shape.

    Returns:
        Shape (batch_size,).
    """
    filterbank = get_gammatone_filterbank(WINDOW_LENGTH // 2 + 1, SAMPLE_RATE / WINDOW_LENGTH)
    filterbank = filterbank.to(reference.device) * 2 / WINDOW_LENGTH**2

    def compute_levels(audio: Tensor) -> Tensor:
        return 5 * (compute_stft_power(audio, RESOLUTION, floor=0).mT @ filterbank + 1e-9).log10()

    reference_levels = compute_levels(reference)
    watermarked_levels = compute_levels(watermarked)
    # Subtracting the mean level limits the cancellation error of the variances.
    mean_level = reference_levels.mean((1, 2), keepdim=True)
    reference_variance, watermarked_variance, covariance = compute_local_moments(
        F.pad(reference_levels - mean_level, (1, 1), "replicate"),
        F.pad(watermarked_levels - mean_level, (1, 1), "replicate"),
    )
    std_product = (reference_variance.relu() * watermarked_variance.relu() + 1e-8).sqrt()
    similarity = (covariance + STABILITY_CONSTANT) / (std_product + STABILITY_CONSTANT)
    return 1 - similarity.mean((1, 2))


def compute_local_moments(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the variance of x, the variance of y and their covariance, in a sliding 3 x 3 Gaussian window.

    The inputs have shape (batch_size, num_frames, num_bands), and the outputs have 2 fewer frames and bands.
    """
    x_mean = _compute_local_mean(x)
    y_mean = _compute_local_mean(y)
    x_variance = _compute_local_mean(x * x) - x_mean**2
    y_variance = _compute_local_mean(y * y) - y_mean**2
    covariance = _compute_local_mean(x * y) - x_mean * y_mean
    return x_variance, y_variance, covariance


@cache
@torch.inference_mode(False)
def get_gammatone_filterbank(num_bins: int, bin_hz: float) -> Tensor:
    """Return power responses of shape (num_bins, NUM_BANDS). Their wide skirts model masking between bands."""
    frequencies = torch.arange(num_bins, dtype=torch.float32) * bin_hz
    frequency_ratio = (HIGHEST_EDGE_HZ + ERB_CORNER_HZ) / (LOWEST_CENTER_HZ + ERB_CORNER_HZ)
    positions = torch.arange(NUM_BANDS, dtype=torch.float32) / NUM_BANDS
    centers = ERB_CORNER_HZ * ((1 + LOWEST_CENTER_HZ / ERB_CORNER_HZ) * frequency_ratio**positions - 1)
    bandwidths = MIN_BANDWIDTH_HZ + BANDWIDTH_SLOPE * centers
    return (1 + ((frequencies[:, None] - centers) / bandwidths) ** 2) ** -GAMMATONE_ORDER


def _compute_local_mean(values: Tensor) -> Tensor:
    values = CENTER_TAP * values[:, 1:-1] + SIDE_TAP * (values[:, 2:] + values[:, :-2])
    return CENTER_TAP * values[..., 1:-1] + SIDE_TAP * (values[..., 2:] + values[..., :-2])
