import pytest
import torch

from latentmark.training.constraints import MULTIPLIER_LEARNING_RATE, LagrangeMultiplier


@pytest.mark.parametrize(("constraint_ratio", "expected_violation"), [(0.5, -0.5), (1, 0), (1.5, 0.5), (100, 2)])
def test_update_follows_clipped_violation(constraint_ratio, expected_violation):
    multiplier = LagrangeMultiplier(0.0, min_log_value=-1.0, max_log_value=1.0, max_violation=2.0)
    multiplier.update(torch.tensor(float(constraint_ratio)))
    assert multiplier.log_value.item() == pytest.approx(MULTIPLIER_LEARNING_RATE * expected_violation)


def test_each_multiplier_stops_at_its_bound():
    upper_bounds = torch.tensor([1.0, 1.0, 2.0])
    multipliers = LagrangeMultiplier([0.0] * 3, min_log_value=-1.0, max_log_value=upper_bounds, max_violation=2.0)
    for _ in range(100):
        multipliers.update(torch.tensor([0.0, 3.0, 3.0]))
    assert multipliers.log_value.tolist() == [-1, 1, 2]


def test_dual_ascent_converges_to_the_limit():
    # Minimizing -x + multiplier * x**2 / limit gives x = limit / (2 * multiplier). The constraint is x**2 <= limit.
    limit = 0.25
    multiplier = LagrangeMultiplier(-3.0, min_log_value=-9.0, max_log_value=3.0, max_violation=2.0)
    for _ in range(300):
        distortion = (limit / (2 * multiplier.value)) ** 2
        multiplier.update(distortion / limit)
    assert distortion.item() == pytest.approx(limit, rel=1e-3)
