"""Progress bars for the benchmarks."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def track_progress(items: Iterable[T], description: str) -> Iterable[T]:
    """Iterate over `items` with a transient progress bar, which is shown only if standard error is a terminal."""
    return tqdm(items, description, disable=None, leave=False)
