"""Inequality constraints on distortion, enforced by dual ascent."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

MULTIPLIER_LEARNING_RATE = 0.03


class LagrangeMultiplier(nn.Module):
    """The multiplier of a constraint `value <= limit`, or a vector of them, parameterized by its logarithm.

    Args:
        initial_log_value: A number, or one for each constraint.
        min_log_value: The lower bound of `log_value`.
        max_log_value: The upper bound of `log_value`: a number, or a tensor with one for each constraint.
        max_violation: The largest relative violation, `value / limit - 1`, that one update responds to.
    """

    log_value: Tensor
    max_log_value: Tensor

    def __init__(
        self,
        initial_log_value: float | Sequence[float],
        *,
        min_log_value: float,
        max_log_value: float | Tensor,
        max_violation: float,
    ) -> None:
        super().__init__()
        self.min_log_value = min_log_value
        self.max_violation = max_violation
        self.register_buffer("log_value", torch.tensor(initial_log_value))
        self.register_buffer("max_log_value", torch.as_tensor(max_log_value), persistent=False)

    @property
    def value(self) -> Tensor:
        return self.log_value.exp()

    def update(self, constraint_ratio: Tensor) -> None:
        """Take one dual ascent step. `constraint_ratio` is `value / limit`, with the shape of `log_value`."""
        violation = (constraint_ratio.detach() - 1).clamp(max=self.max_violation)
        self.log_value.add_(MULTIPLIER_LEARNING_RATE * violation)
        self.log_value.clamp_(min=self.min_log_value).clamp_(max=self.max_log_value)
