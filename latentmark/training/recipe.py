"""The interface between a training method and the trainer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from latentmark.training.inputs import RecipeInputs, compute_data_fingerprint
from latentmark.utils.torch_context import autocast_bfloat16

WARMUP_STEPS = 30
DECAY_FRACTION = 0.6

Metrics = dict[str, Tensor]  # scalars, by the name under which they are logged


@dataclass(frozen=True)
class DeviceContext:
    """The device and the precision of one of `num_processes` data-parallel processes."""

    device: torch.device
    num_processes: int = 1
    bf16: bool = False

    def autocast(self) -> torch.autocast:
        """Return the context for the networks and the codec. Spectrograms and losses need float32."""
        return autocast_bfloat16(self.device, enabled=self.bf16)

    def get_local_batch_size(self, global_batch_size: int) -> int:
        return math.ceil(global_batch_size / self.num_processes)


@dataclass(frozen=True, kw_only=True)
class RecipeConfig:
    """A recipe's hyperparameters.

    Attributes:
        default_num_steps: The length of a run for which none is given.
        learning_rate: The peak of the schedule.
    """

    default_num_steps: int
    learning_rate: float


class Recipe(nn.Module, ABC):
    """The networks, losses and optimizers of one training method.

    For a run to resume exactly, every random draw in a step must come from the `rng` argument, and all state must be
    in the state dict or in a `ReplayBuffer`.

    Attributes:
        identity: The JSON values that must be equal for a saved run to be resumed. Subclasses add to it.
    """

    def __init__(self, config: RecipeConfig, inputs: RecipeInputs, device_context: DeviceContext) -> None:
        super().__init__()
        self.config = config
        self.device_context = device_context
        self.identity: dict[str, Any] = asdict(config) | {"data": compute_data_fingerprint(inputs.data_directories)}
        del self.identity["default_num_steps"]  # a run may be extended or ended early

    @abstractmethod
    def forward(self, rng: np.random.Generator, progress: float) -> tuple[Tensor, Metrics]:
        """Sample a batch, and return its scalar loss and metrics. `progress` is the fraction of steps completed."""

    @abstractmethod
    def create_optimizers(self) -> list[torch.optim.Optimizer]:
        """Return the optimizers, at their peak learning rates."""

    @abstractmethod
    def export_checkpoint(self, output_directory: Path, rng: np.random.Generator) -> None:
        """After the last step, write the checkpoint that `Watermarker.from_pretrained` loads."""

    def on_train_start(self, rng: np.random.Generator) -> None:
        """Initialize the buffers that depend on the data. It is not called when a run is resumed."""

    def compute_learning_rate_factor(self, global_step: int, num_steps: int) -> float:
        """Return a linear warmup, then 1, then a linear decay over the last DECAY_FRACTION of the steps."""
        warmup = (global_step + 1) / WARMUP_STEPS
        decay = (num_steps - global_step) / (DECAY_FRACTION * num_steps)
        return min(warmup, 1.0, decay)

    def compute_validation_metrics(self, rng: np.random.Generator) -> Metrics:
        """Called before each save. In a given process, `rng` has the same seed every time."""
        return {}

    def on_validation_end(self, metrics: Metrics) -> None:
        """Receive the validation metrics, averaged over the processes. This is where buffers are synchronized."""

    @property
    def should_stop(self) -> bool:
        """Whether the early stopping criterion is met."""
        return False


def exclude_parameters(parameters: Iterable[nn.Parameter], excluded: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    """Return `parameters` without those in `excluded`, compared by identity."""
    excluded_ids = {id(parameter) for parameter in excluded}
    return [parameter for parameter in parameters if id(parameter) not in excluded_ids]
