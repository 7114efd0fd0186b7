"""A buffer of recent codec outputs, which cost far more to compute than to train on."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn


class ReplayBuffer(nn.Module):
    """Keeps the last `capacity` examples on the CPU. An example is a tuple of tensors.

    Each process has its own examples, so they are not in the state dict. It is a module so that the trainer can find
    it, and save the examples separately.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity
        self.examples: list[tuple[Tensor, ...]] = []

    def add_batch(self, *tensors: Tensor) -> None:
        """Append the examples of a batch. Every tensor has the shape (batch_size, ...)."""
        for example in zip(*(tensor.detach().cpu() for tensor in tensors), strict=True):
            self.examples.append(tuple(tensor.clone() for tensor in example))  # a view would keep the whole batch
        del self.examples[: -self.capacity]

    def sample_batch(self, rng: np.random.Generator, batch_size: int, device: torch.device) -> list[Tensor]:
        """Sample without replacement, unless there are fewer than `batch_size` examples."""
        indices = rng.choice(len(self.examples), batch_size, replace=batch_size > len(self.examples))
        examples = [self.examples[index] for index in indices]
        return [torch.stack(tensors).to(device) for tensors in zip(*examples, strict=True)]


def concatenate_batches(*batches: Sequence[Tensor]) -> list[Tensor]:
    """Concatenate the corresponding tensors of several batches along the batch dimension."""
    return [torch.cat(tensors) for tensors in zip(*batches, strict=True)]
