"""The files of a training run: its identity, its latest state and its logs."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from latentmark.checkpoint import CONFIG_FILENAME
from latentmark.errors import LatentmarkError, require_extra
from latentmark.training.replay_buffer import ReplayBuffer
from latentmark.utils.filesystem import write_bytes_atomically

with require_extra("train"):
    from accelerate import Accelerator
    from torch.utils.tensorboard import SummaryWriter

IDENTITY_FILENAME = "run.json"
LOG_FILENAME = "log.jsonl"
TENSORBOARD_DIRECTORY_NAME = "tensorboard"
STATE_PREFIX = "state-"
PARTIAL_STATE_NAME = "saving"

LogRecord = dict[str, float]  # the metrics of one step


class RunDirectory:
    """Saves and restores the objects that `accelerator` has prepared, and this process's `replay_buffers`.

    Args:
        path: The run's output directory.
        identity: The JSON values that distinguish this run from any other.
    """

    def __init__(
        self, path: Path, identity: dict[str, Any], accelerator: Accelerator, replay_buffers: Sequence[ReplayBuffer]
    ) -> None:
        self._path = path
        self._identity_json = json.dumps(identity, indent=2) + "\n"
        self._accelerator = accelerator
        self._replay_buffers = replay_buffers
        self._replay_filename = f"replay-{accelerator.process_index}.pt"

    @property
    def has_saved_state(self) -> bool:
        return bool(self._list_states())

    def initialize(self) -> None:
        """Write a new run's identity. This fails before any training if the directory is unwritable or in use."""
        if (self._path / CONFIG_FILENAME).exists():
            raise LatentmarkError(f"{self._path} contains a checkpoint and no run to resume; choose another --out")
        if self._accelerator.is_main_process:
            write_bytes_atomically(self._path / IDENTITY_FILENAME, self._identity_json.encode())

    def load_state(self) -> int:
        """Restore the latest state, and return its number of completed steps.

        Raises:
            LatentmarkError: The saved run has another identity, or it is damaged.
        """
        state_directory = max(self._list_states())
        try:
            self._validate_identity()
            self._accelerator.load_state(str(state_directory))
            saved_examples = torch.load(state_directory / self._replay_filename)
            for replay_buffer, examples in zip(self._replay_buffers, saved_examples, strict=True):
                replay_buffer.examples = examples
            return int(state_directory.name.removeprefix(STATE_PREFIX))
        except (RuntimeError, ValueError, OSError) as error:
            raise LatentmarkError(f"the run in {self._path} is damaged: {error}") from error

    def save_state(self, global_step: int, log_records: Sequence[LogRecord]) -> None:
        """Replace the saved state, and log the steps that end at `global_step`. Every process must call this.

        The state is renamed only when it is complete, so an interruption at any point leaves a usable one.
        """
        partial_directory = self._path / PARTIAL_STATE_NAME
        self._accelerator.save_state(str(partial_directory), safe_serialization=False)
        torch.save([buffer.examples for buffer in self._replay_buffers], partial_directory / self._replay_filename)
        self._accelerator.wait_for_everyone()
        if self._accelerator.is_main_process:
            previous_states = self._list_states()
            partial_directory.rename(self._path / f"{STATE_PREFIX}{global_step:09d}")
            for state_directory in previous_states:
                shutil.rmtree(state_directory)
            self._append_logs(global_step - len(log_records) + 1, log_records)
        self._accelerator.wait_for_everyone()

    def _list_states(self) -> list[Path]:
        return list(self._path.glob(f"{STATE_PREFIX}*"))

    def _validate_identity(self) -> None:
        saved_identity = json.loads((self._path / IDENTITY_FILENAME).read_bytes())
        identity = json.loads(self._identity_json)  # tuples become lists, as in the saved one
        mismatched_keys = [key for key, value in identity.items() if saved_identity.get(key) != value]
        if mismatched_keys:
            difference = "method" if "method" in mismatched_keys else ", ".join(mismatched_keys)
            raise LatentmarkError(f"{self._path} contains a run that differs in its {difference}; choose another --out")

    def _append_logs(self, first_step: int, log_records: Sequence[LogRecord]) -> None:
        with (
            (self._path / LOG_FILENAME).open("a", encoding="utf-8") as log_file,
            SummaryWriter(self._path / TENSORBOARD_DIRECTORY_NAME) as summary_writer,
        ):
            for global_step, record in enumerate(log_records, first_step):
                log_file.write(json.dumps({"step": global_step, **record}) + "\n")
                for name, value in record.items():
                    summary_writer.add_scalar(name, value, global_step)
