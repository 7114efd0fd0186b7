"""The training loop of every recipe. It runs on one device or several, and resumes exactly."""

from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from tqdm import tqdm

from latentmark.errors import LatentmarkError, require_extra
from latentmark.training.inputs import RecipeInputs
from latentmark.training.recipe import DeviceContext, Metrics, Recipe, RecipeConfig
from latentmark.training.registry import TrainingMethod
from latentmark.training.replay_buffer import ReplayBuffer
from latentmark.training.run_directory import LogRecord, RunDirectory

with require_extra("train"):
    from accelerate import Accelerator, DistributedDataParallelKwargs
    from accelerate.utils import broadcast

MAX_GRADIENT_NORM = 1.0  # of each parameter group
LOGGED_SIGNIFICANT_DIGITS = 4


class RandomStream(IntEnum):
    """The phases of a run, each of which has independent random numbers."""

    START = 0
    STEP = 1
    VALIDATION = 2
    EXPORT = 3


@dataclass(frozen=True)
class RunConfig:
    """The options that every method shares.

    Attributes:
        output_directory: Receives the state, the logs and the final checkpoint.
        num_steps: The total, including any steps of a run that is resumed.
        seed: Seeds the initial weights and the random draws.
        save_interval: The number of steps between validations, each of which is followed by a save.
        bf16: Whether to use bfloat16 mixed precision.
    """

    output_directory: Path
    num_steps: int
    seed: int = 0
    save_interval: int = 250
    bf16: bool = False


def run_training(method: TrainingMethod, config: RecipeConfig, inputs: RecipeInputs, run_config: RunConfig) -> None:
    """Train a method and write its checkpoint, resuming any run in `run_config.output_directory`.

    Raises:
        LatentmarkError: The directory contains a different run, an input cannot be loaded, or the loss is not finite.
    """
    # Recipes synchronize their buffers in on_validation_end.
    ddp_options = DistributedDataParallelKwargs(broadcast_buffers=False)
    accelerator = Accelerator(mixed_precision="no", cpu=not torch.cuda.is_available(), kwargs_handlers=[ddp_options])
    device_context = DeviceContext(accelerator.device, accelerator.num_processes, run_config.bf16)
    with torch.random.fork_rng():
        torch.manual_seed(run_config.seed)
        recipe = method.recipe_class(config, inputs, device_context).to(accelerator.device)
        Trainer(accelerator, method.name, recipe, run_config).train()


class Trainer:
    """Holds a recipe's optimizers and schedulers. Constructing it starts a new run or restores the saved one."""

    def __init__(self, accelerator: Accelerator, method_name: str, recipe: Recipe, run_config: RunConfig) -> None:
        self._accelerator = accelerator
        self._recipe = recipe
        self._run_config = run_config
        identity = {"method": method_name, "seed": run_config.seed, "num_processes": accelerator.num_processes}
        replay_buffers = [module for module in recipe.modules() if isinstance(module, ReplayBuffer)]
        self._run_directory = RunDirectory(
            run_config.output_directory, identity | recipe.identity, accelerator, replay_buffers
        )

        is_resumed = self._run_directory.has_saved_state
        if not is_resumed:
            self._run_directory.initialize()
            with torch.no_grad():
                recipe.on_train_start(self._create_rng(RandomStream.START))
                broadcast(list(recipe.buffers()))  # every process uses the main process's statistics
        optimizers = recipe.create_optimizers()
        self._parallel_recipe, *self._optimizers = accelerator.prepare(recipe, *optimizers)
        self._global_step = self._run_directory.load_state() if is_resumed else 0

        # The schedulers are rebuilt instead of saved, because num_steps may differ when a run is resumed.
        schedule = partial(recipe.compute_learning_rate_factor, num_steps=run_config.num_steps)
        self._schedulers = [LambdaLR(optimizer, schedule, last_epoch=self._global_step - 1) for optimizer in optimizers]

    def train(self) -> None:
        """Take the remaining steps, and export the checkpoint."""
        num_steps = self._run_config.num_steps
        is_main_process = self._accelerator.is_main_process
        log_records: list[LogRecord] = []
        with tqdm(desc="training", total=num_steps, initial=self._global_step, disable=not is_main_process) as bar:
            while self._global_step < num_steps and not self._recipe.should_stop:
                log_records.append(self._run_step())
                bar.set_postfix(log_records[-1], refresh=False)
                bar.update()
                if self._global_step % self._run_config.save_interval == 0 or self._global_step == num_steps:
                    log_records[-1] |= self._run_validation()
                    self._run_directory.save_state(self._global_step, log_records)
                    log_records = []
                for scheduler in self._schedulers:  # after validation, which can change the recipe's schedule
                    scheduler.step()

        rng = self._create_rng(RandomStream.EXPORT)
        self._accelerator.end_training()  # before the export, as calibration can outlast the process group's timeout
        if is_main_process:
            self._recipe.export_checkpoint(self._run_config.output_directory, rng)

    def _create_rng(self, stream: RandomStream, global_step: int = 0) -> np.random.Generator:
        """The generator does not depend on earlier draws, which makes a resumed run exact."""
        return np.random.default_rng([self._run_config.seed, stream, global_step, self._accelerator.process_index])

    def _run_step(self) -> LogRecord:
        rng = self._create_rng(RandomStream.STEP, self._global_step)
        loss, metrics = self._parallel_recipe(rng, self._global_step / self._run_config.num_steps)
        if not loss.isfinite():
            raise LatentmarkError(f"the loss at step {self._global_step + 1} is {loss.item()}")
        self._accelerator.backward(loss)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                nn.utils.clip_grad_norm_(group["params"], MAX_GRADIENT_NORM)
            optimizer.step()
            optimizer.zero_grad()
        self._global_step += 1
        return _to_log_record(metrics)

    @torch.no_grad()
    def _run_validation(self) -> LogRecord:
        local_metrics = self._recipe.compute_validation_metrics(self._create_rng(RandomStream.VALIDATION))
        metrics = self._accelerator.reduce(local_metrics, "mean")
        self._recipe.on_validation_end(metrics)
        return _to_log_record({f"validation/{name}": value for name, value in metrics.items()})


def _to_log_record(metrics: Metrics) -> LogRecord:
    return {name: float(f"{value.item():.{LOGGED_SIGNIFICANT_DIGITS}g}") for name, value in metrics.items()}
