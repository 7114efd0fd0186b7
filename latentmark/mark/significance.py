"""Significance tests on correlations: the false-positive bound, and the reliability of a decoded message.

Under the null hypothesis the audio is independent of the key, so a correlation with the key's chips is
a Rademacher sum: known magnitudes with random signs. docs/how-it-works.md derives the bound on its tail.
"""

import math

import numpy as np
import torch

from latentmark.mark.code import NUM_SYMBOLS

MAX_MESSAGE_ERROR_PROBABILITY = 1e-4
# Stricter, because a runner-up has not had to outscore the true message, and every window has one.
MAX_RUNNER_UP_ERROR_PROBABILITY = 1e-12

QUANTIZATION_LEVELS = 256  # unit-norm soft chips are rounded to integer multiples of 1 / QUANTIZATION_LEVELS
_MAGNITUDES = np.arange(QUANTIZATION_LEVELS + 1.0)

# The bound averages over 2 * QUANTIZATION_LEVELS frequencies on the unit circle. The summand is even, so only
# those in [0, pi] are evaluated, and the interior ones count twice.
_HALF_FREQUENCIES = np.pi * (np.arange(QUANTIZATION_LEVELS + 1) / (2 * QUANTIZATION_LEVELS))
_QUADRATURE_WEIGHTS = np.r_[1, np.full(QUANTIZATION_LEVELS - 1, 2), 1] / (2 * QUANTIZATION_LEVELS)
_SQUARED_SINES = np.sin(_MAGNITUDES[:, None] * _HALF_FREQUENCIES) ** 2  # shape (magnitude, frequency)
_MAX_DECAY = 100  # avoids underflow in exp; the clipping can only loosen the bound


def bound_suffix_log_p_values(products: np.ndarray, num_suffixes: int) -> np.ndarray:
    """Bound the p-value of the correlation over each suffix of the sections, for a single hypothesis.

    Args:
        products: Shape (num_candidates, num_sections, chips_per_section). Soft chips times each
            candidate's chips. The norm of each candidate's products is at most 1.
        num_suffixes: How many suffixes to test. Suffix i is the sections from i on, so suffix 0 is all.

    Returns:
        Shape (num_candidates, num_suffixes). The log of an upper bound on the probability that random
        signs correlate at least as well.
    """
    num_candidates, num_sections, _ = products.shape
    quantized = np.rint(products * QUANTIZATION_LEVELS).astype(np.intp)
    magnitudes = np.abs(quantized)

    # One bincount gives the histogram of magnitudes in every section of every candidate.
    num_bins = int(magnitudes.max()) + 1
    num_histograms = num_candidates * num_sections
    bin_indices = magnitudes + num_bins * np.arange(num_histograms).reshape(num_candidates, num_sections, 1)
    histograms = np.bincount(bin_indices.ravel(), minlength=num_histograms * num_bins)

    suffix_histograms = _sum_suffixes(histograms.reshape(num_candidates, num_sections, num_bins))[:, :num_suffixes]
    suffix_sums = _sum_suffixes(quantized.sum(axis=2))[:, :num_suffixes]
    log_p_values = _bound_rademacher_log_tail(suffix_histograms.reshape(-1, num_bins), suffix_sums.ravel())
    return log_p_values.reshape(num_candidates, num_suffixes)


def compute_critical_z(false_positive_rate: float, log_bonferroni_factors: np.ndarray) -> np.ndarray:
    """Compute the z-scores that are significant after Bonferroni correction, if z is standard normal.

    The normal approximation only sets pruning thresholds. No p-value depends on it.
    """
    corrected_rates = false_positive_rate * np.exp(-log_bonferroni_factors)
    return -torch.special.ndtri(torch.from_numpy(corrected_rates)).numpy()


def check_reliability(suffix_log_p_values: np.ndarray, is_runner_up: np.ndarray) -> np.ndarray:
    """Test whether every byte of each decoded message is reliable.

    If a byte is wrong, all chips from its section on are independent of the audio. So each suffix
    that starts at a data section must be significant by itself, corrected for the number of wrong
    suffixes. A strong pilot or first byte is no evidence for the later bytes.

    Args:
        suffix_log_p_values: Shape (num_messages, num_bytes). Column i is the suffix that starts at byte i.
        is_runner_up: Shape (num_messages,). Whether another message scored higher in the same window.

    Returns:
        Shape (num_messages,), boolean.
    """
    num_bytes = suffix_log_p_values.shape[1]
    log_suffix_counts = math.log(NUM_SYMBOLS) * np.arange(num_bytes, 0, -1)
    max_error_probabilities = np.where(is_runner_up, MAX_RUNNER_UP_ERROR_PROBABILITY, MAX_MESSAGE_ERROR_PROBABILITY)
    return (suffix_log_p_values + log_suffix_counts <= np.log(max_error_probabilities)[:, None]).all(axis=1)


def _sum_suffixes(values: np.ndarray) -> np.ndarray:
    """Return the reverse cumulative sum along axis 1."""
    return values[:, ::-1].cumsum(axis=1)[:, ::-1]


def _bound_rademacher_log_tail(histograms: np.ndarray, observed_sums: np.ndarray) -> np.ndarray:
    """Bound the log probability that integer terms with random signs sum to at least observed_sums.

    The result is the Chernoff bound times a correction factor of at most 1. It holds for any positive
    exponential tilt, so the tilt need not be optimal.

    Args:
        histograms: Shape (num_sums, num_bins). Column k counts the terms of magnitude k.
        observed_sums: Shape (num_sums,).

    Returns:
        Shape (num_sums,).
    """
    magnitudes = _MAGNITUDES[: histograms.shape[1]]
    magnitude_totals = histograms * magnitudes
    target_means = np.maximum(observed_sums, 1)

    # The optimal tilt moves the sum's mean to the observed value. Start from the Gaussian solution, and take one
    # fixed-point step. Adding 1 keeps the denominators positive if every term is 0.
    variances = (magnitude_totals * magnitudes).sum(axis=1)
    tilts = target_means / (variances + 1)
    tilted_means = (magnitude_totals * np.tanh(tilts[:, None] * magnitudes)).sum(axis=1)
    tilts *= target_means / (tilted_means + 1)

    tilted_magnitudes = tilts[:, None] * magnitudes
    log_cosh = np.logaddexp(tilted_magnitudes, -tilted_magnitudes) - math.log(2)
    log_chernoff_bounds = (histograms * log_cosh).sum(axis=1) - tilts * observed_sums

    # The correction is the tilted mean of exp(-tilt * overshoot), as a Fourier sum: a bound on the modulus of the
    # characteristic function, times the modulus of a geometric series.
    # The product uses torch, because NumPy's BLAS threads would compete with torch's for the CPU cores.
    sech_squared_counts = torch.from_numpy(histograms * np.exp(-2 * log_cosh))
    decays = (sech_squared_counts @ torch.from_numpy(_SQUARED_SINES[: len(magnitudes)])).numpy()
    characteristic_bounds = np.exp(-0.5 * decays.clip(max=_MAX_DECAY))
    series_ratios = np.exp(-2 * tilts)[:, None]
    series_denominators = np.sqrt((1 - series_ratios) ** 2 + 4 * series_ratios * _SQUARED_SINES[1])
    corrections = (_QUADRATURE_WEIGHTS * characteristic_bounds / series_denominators).sum(axis=1)
    return log_chernoff_bounds + np.log(corrections.clip(max=1))
