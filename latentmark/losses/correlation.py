"""The detector's test statistic, in differentiable form."""

from torch import Tensor


def compute_normalized_correlation(soft_chips: Tensor, chips: Tensor) -> Tensor:
    """Compute the z-score of the correlation between estimated and embedded chips.

    Args:
        soft_chips: Shape (batch_size, num_slots, num_bands). The chip estimator's output.
        chips: The same shape, with values of -1 and 1.

    Returns:
        Shape (batch_size,).
    """
    return (soft_chips * chips).sum((1, 2)) / (soft_chips.square().sum((1, 2)) + 1e-8).sqrt()
