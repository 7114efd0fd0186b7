"""Cheap, differentiable approximations of what codecs and rooms do to a log-mel spectrogram.

Spectrograms have shape (batch_size, num_frames, num_bands), and hold natural logarithms of power.
"""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

EQUALIZER_STD = 0.6
EQUALIZER_KNOTS = 6
MAX_ENVELOPE_ERROR_STD = 0.7
ENVELOPE_TIME_KNOTS_RANGE = (30, 100)
ENVELOPE_BAND_KNOTS_RANGE = (12, 48)


def apply_random_equalizer(log_mel: Tensor, rng: np.random.Generator) -> Tensor:
    """Apply a random time-invariant filter to each row."""
    return log_mel + EQUALIZER_STD * _sample_smooth_noise(log_mel, rng, 1, EQUALIZER_KNOTS)


def perturb_spectral_envelope(log_mel: Tensor, rng: np.random.Generator) -> Tensor:
    """Add a time-varying envelope error, like a vocoder's, to each row with a probability of 0.5."""
    error_std = rng.uniform(-MAX_ENVELOPE_ERROR_STD, MAX_ENVELOPE_ERROR_STD, (len(log_mel), 1, 1)).clip(min=0)
    num_time_knots = int(rng.integers(*ENVELOPE_TIME_KNOTS_RANGE))
    num_band_knots = int(rng.integers(*ENVELOPE_BAND_KNOTS_RANGE))
    return log_mel + log_mel.new_tensor(error_std) * _sample_smooth_noise(log_mel, rng, num_time_knots, num_band_knots)


def _sample_smooth_noise(log_mel: Tensor, rng: np.random.Generator, num_time_knots: int, num_band_knots: int) -> Tensor:
    """Interpolate a grid of standard normal values to the shape of `log_mel`."""
    knots = log_mel.new_tensor(rng.standard_normal((len(log_mel), 1, num_time_knots, num_band_knots)))
    return F.interpolate(knots, log_mel.shape[1:], mode="bilinear")[:, 0]
