import math

import numpy as np
import pytest

from latentmark.mark.significance import QUANTIZATION_LEVELS, bound_suffix_log_p_values


def compute_bound_and_exact_log_p_values(soft_chips, signs):
    """Return both for each row of signs. The exact distribution comes from convolving the terms one by one."""
    soft_chips = np.abs(soft_chips) / np.linalg.norm(soft_chips)
    magnitudes = np.rint(soft_chips * QUANTIZATION_LEVELS).astype(int)
    probabilities = np.ones(1)
    for magnitude in magnitudes:
        probabilities = (np.pad(probabilities, (0, magnitude)) + np.pad(probabilities, (magnitude, 0))) / 2
    exact_p_values = probabilities[::-1].cumsum()[::-1][(signs > 0) @ magnitudes]
    return bound_suffix_log_p_values((soft_chips * signs)[:, None], 1)[:, 0], np.log(exact_p_values)


@pytest.mark.parametrize("num_chips", [1, 2, 3, 8, 40, 960])
@pytest.mark.parametrize("exponent", [0, 1, 2, 6])
def test_bound_holds_for_equal_and_heavy_tailed_magnitudes(num_chips, exponent):
    rng = np.random.default_rng([num_chips, exponent])
    signs = np.where(rng.random((200, num_chips)) < np.linspace(0, 1, 200)[:, None], 1, -1)
    bound, exact = compute_bound_and_exact_log_p_values(rng.standard_normal(num_chips) ** exponent, signs)
    assert (exact <= bound + 1e-9).all()


def test_bound_is_within_10_percent_near_detection_threshold():
    rng = np.random.default_rng(0)
    soft_chips = rng.laplace(size=960)
    bound, exact = compute_bound_and_exact_log_p_values(soft_chips, np.where(rng.random((50, 960)) < 0.65, 1, -1))
    assert exact.min() < -26 < exact.max()
    assert (bound - exact).max() < math.log(1.1)


def test_suffix_excludes_preceding_sections():
    products = np.random.default_rng(0).normal(0.2, 1, (4, 5, 192)) / 31
    expected = [bound_suffix_log_p_values(products[:, start:].reshape(4, 1, -1), 1)[:, 0] for start in range(3)]
    assert bound_suffix_log_p_values(products, 3) == pytest.approx(np.stack(expected, axis=1))
