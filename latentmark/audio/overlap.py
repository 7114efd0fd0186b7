"""Turns a sequence of blocks of any sizes into overlapping windows."""

from collections.abc import Iterator

import torch
from torch import Tensor


class OverlapBuffer:
    """The recent part of a signal that arrives in blocks, addressed by absolute index along the time axis `dim`.

    It keeps references to the blocks, and concatenates them only when it is read.

    Attributes:
        start: The index of the first element that is still buffered.
        end: The number of elements appended so far.
    """

    def __init__(self, dim: int = -1) -> None:
        self.start = 0
        self.end = 0
        self._dim = dim
        self._blocks: list[Tensor] = []

    def append(self, block: Tensor) -> None:
        self._blocks.append(block)
        self.end += block.shape[self._dim]

    def read(self, start: int | None = None, end: int | None = None) -> Tensor:
        """Return a view of the indices from `start` to `end - 1`, by default all that are buffered.

        At least one block, which may be empty, must have been appended.
        """
        if len(self._blocks) > 1:
            self._blocks = [torch.cat(self._blocks, self._dim)]
        start = self.start if start is None else start
        end = self.end if end is None else end
        return self._blocks[0].narrow(self._dim, start - self.start, end - start)

    def discard_before(self, index: int) -> None:
        """Release the elements before `index`. The rest is copied, since a view would keep its whole block alive."""
        index = max(index, self.start)
        self._blocks = [self.read(index).clone()]
        self.start = index

    def pop_windows(self, window_length: int, stride: int) -> Iterator[tuple[int, Tensor]]:
        """Yield (start index, window) for each window that has more of the signal after it, and advance by `stride`.

        The last window, of at most `window_length` elements, stays in the buffer, where `read()` returns it.
        """
        first_start = self.start
        while self.end - self.start > window_length:
            window_start = self.start
            window = self.read(window_start, window_start + window_length)
            self._blocks = [self.read(window_start + stride)]
            self.start += stride
            yield window_start, window
        if self.start > first_start:
            self.discard_before(self.start)
