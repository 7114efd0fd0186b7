"""`latentmark fit`."""

from pathlib import Path
from typing import Annotated

import typer

from latentmark.backends.registry import create_head_store
from latentmark.cli import options
from latentmark.cli.output import print_line
from latentmark.fitting.trainer import HeadTrainingConfig
from latentmark.utils.torch_context import resolve_device


def run_fit(
    backend: Annotated[str, typer.Argument(help="One of the backends below.")],
    data_directories: Annotated[
        list[Path] | None, typer.Option("--data", help="A directory of speech to fit on. Repeatable.")
    ] = None,
    output_directory: Annotated[
        Path | None, typer.Option("--out", help="Save a checkpoint in this directory instead of the cache.")
    ] = None,
    num_steps: Annotated[
        int | None,
        typer.Option("--steps", min=1, help="Optimizer steps in each of up to 3 rounds. Default: 250, or 150 s."),
    ] = None,
    codec: options.CodecSourceOption = None,
    device: options.DeviceOption = None,
    seed: options.SeedOption = 0,
    bf16: options.Bf16Option = False,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Fit a codec backend's head ahead of its first use. An existing head is replaced only with --overwrite."""
    config = HeadTrainingConfig(tuple(data_directories or ()), num_steps, seed, bf16)
    store = create_head_store(backend, codec, resolve_device(device))
    print_line(f"The head is in {store.prepare(config, output_directory, overwrite=overwrite)}")
