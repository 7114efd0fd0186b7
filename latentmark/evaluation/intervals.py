"""Point estimates with 95% confidence intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from latentmark.errors import require_extra

NUM_BOOTSTRAP_RESAMPLES = 1000


@dataclass(frozen=True)
class Estimate:
    """A value with the limits of its confidence interval, from `count` observations. The fields are JSON keys."""

    value: float
    low: float
    high: float
    count: int

    def format(self, scale: float = 1.0, decimals: int = 1) -> str:
        """Return text such as `90.0 (79.9-95.3)`, with each number multiplied by `scale`."""
        value, low, high = (f"{scale * number:.{decimals}f}" for number in (self.value, self.low, self.high))
        return f"{value} ({low}-{high})"

    def format_percent(self) -> str:
        return self.format(scale=100)


def import_scipy_stats() -> ModuleType:
    """Import SciPy on demand: the command line imports this module, and must start without the `bench` extra."""
    with require_extra("bench"):
        from scipy import stats
    return stats


def estimate_proportion(outcomes: Sequence[bool]) -> Estimate:
    """Return the fraction of true outcomes with its Wilson interval, whose width is not zero at 0 or 1."""
    result = import_scipy_stats().binomtest(int(sum(outcomes)), len(outcomes))
    interval = result.proportion_ci(method="wilson")
    return Estimate(float(result.statistic), float(interval.low), float(interval.high), len(outcomes))


def estimate_mean(values: Sequence[float]) -> Estimate:
    """Return the mean with a percentile bootstrap interval. The resampling has a fixed seed."""
    mean = float(np.mean(values))
    if len(values) == 1:  # SciPy rejects one observation, whose resamples are all equal
        return Estimate(mean, mean, mean, 1)
    result = import_scipy_stats().bootstrap(
        (values,), np.mean, n_resamples=NUM_BOOTSTRAP_RESAMPLES, method="percentile", rng=np.random.default_rng(0)
    )
    return Estimate(mean, float(result.confidence_interval.low), float(result.confidence_interval.high), len(values))
