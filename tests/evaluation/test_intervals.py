import numpy as np
import pytest

from latentmark.evaluation.intervals import Estimate, estimate_mean, estimate_proportion


@pytest.mark.parametrize(
    ("num_true", "num_false", "expected"), [(20, 0, (1, 0.8389, 1)), (5, 5, (0.5, 0.2366, 0.7634))]
)
def test_proportion_has_wilson_interval(num_true, num_false, expected):
    estimate = estimate_proportion([True] * num_true + [False] * num_false)
    assert (estimate.value, estimate.low, estimate.high) == pytest.approx(expected, abs=1e-4)


def test_mean_interval_matches_normal_approximation():
    values = np.random.default_rng(0).normal(3, 2, 400)
    estimate = estimate_mean(values.tolist())
    half_width = 1.96 * values.std() / np.sqrt(len(values))
    expected = (values.mean() - half_width, values.mean() + half_width)
    assert (estimate.low, estimate.high) == pytest.approx(expected, abs=0.15 * half_width)


@pytest.mark.parametrize("count", [1, 5])
def test_mean_of_constant_values_has_zero_width_interval(count):
    assert estimate_mean([2.0] * count) == Estimate(2.0, 2.0, 2.0, count)


def test_format_percent_scales_value_and_limits():
    assert Estimate(0.9, 0.799, 0.953, 60).format_percent() == "90.0 (79.9-95.3)"
