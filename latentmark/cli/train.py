"""`latentmark train`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from latentmark.cli import options
from latentmark.cli.output import print_line
from latentmark.codecs import CODECS
from latentmark.errors import LatentmarkError
from latentmark.training.augmentation import CODEC_CYCLE
from latentmark.training.inputs import RecipeInputs
from latentmark.training.neumark import QualityReference
from latentmark.training.recipe import RecipeConfig
from latentmark.training.registry import DEFAULT_METHOD, TRAINING_METHODS, get_training_method

DEFAULT_RUNS_DIRECTORY = Path("runs")


def format_method_list() -> str:
    return ", ".join(f"{method.name} ({method.description})" for method in TRAINING_METHODS.values())


def create_method_option(flag: str, description: str, minimum: int | None = None) -> Any:
    """Return an option whose help names the methods that take it."""
    method_names = [method.name for method in TRAINING_METHODS.values() if flag in method.options]
    return typer.Option(flag, min=minimum, help=f"{description} For {' and '.join(method_names)} only.")


def run_train(
    data_directories: Annotated[
        list[Path], typer.Option("--data", help="A directory of speech. Repeat it to add more, or to weight one.")
    ],
    method_name: Annotated[
        str, typer.Argument(metavar="METHOD", help=f"One of {format_method_list()}.")
    ] = DEFAULT_METHOD,
    output_directory: Annotated[
        Path | None, typer.Option("--out", help="The run's directory. A run in it is resumed. Default: runs/METHOD.")
    ] = None,
    num_steps: Annotated[
        int | None, typer.Option("--steps", min=1, help="Total number of optimizer steps. Default: the preset's.")
    ] = None,
    music_directories: Annotated[
        list[Path] | None, create_method_option("--music", "A directory of music, which has its own constraints.")
    ] = None,
    initial_checkpoint: Annotated[
        Path | None, create_method_option("--init", "A checkpoint directory with the initial weights.")
    ] = None,
    codec_name: Annotated[
        str | None, create_method_option("--codec", f"The codec: {', '.join(CODECS)}. Default: the paper's.")
    ] = None,
    codec_source: Annotated[
        str | None,
        typer.Option(
            "--codec-weights",
            help="A directory or Hub id with the codec's weights, which for waveform are Mimi's. "
            "Default: LATENTMARK_<CODEC> if it is set, or the publisher's.",
        ),
    ] = None,
    preset_name: Annotated[
        str | None,
        create_method_option("--preset", "Hyperparameter preset: paper (default), or small for CPU training."),
    ] = None,
    batch_size: Annotated[int | None, create_method_option("--batch", "Global batch size.", minimum=1)] = None,
    quality_reference: Annotated[
        QualityReference | None,
        create_method_option("--reference", "The target of the quality losses. Default: reconstruction."),
    ] = None,
    no_cycle: Annotated[bool, create_method_option("--no-cycle", "Omit the codec cycle from the distortions.")] = False,
    seed: options.SeedOption = 0,
    bf16: options.Bf16Option = False,
) -> None:
    """Train a watermarking model, or resume a run."""
    method = get_training_method(method_name)
    method_options = {
        "--music": music_directories,
        "--init": initial_checkpoint,
        "--codec": codec_name,
        "--preset": preset_name,
        "--batch": batch_size,
        "--reference": quality_reference,
        "--no-cycle": no_cycle,
    }
    for flag, value in method_options.items():
        if value and flag not in method.options:
            hint = "; a directory or Hub id goes in --codec-weights" if flag == "--codec" else ""
            raise LatentmarkError(f"{method.name} does not take {flag}{hint}")
    config = override_config(method.get_preset(preset_name), batch_size, quality_reference, no_cycle=no_cycle)
    inputs = RecipeInputs(
        data_directories,
        codec_name or method.default_codec_name,
        codec_source,
        music_directories or (),
        initial_checkpoint,
    )

    from latentmark.training.trainer import RunConfig, run_training  # needs the `train` extra

    output_directory = output_directory or DEFAULT_RUNS_DIRECTORY / method.name
    run_config = RunConfig(output_directory, num_steps or config.default_num_steps, seed, bf16=bf16)
    run_training(method, config, inputs, run_config)
    print_line(f"Saved in {output_directory}")


def override_config(
    config: Any, batch_size: int | None, quality_reference: QualityReference | None, *, no_cycle: bool
) -> RecipeConfig:
    """Apply the options that were given to a preset, which must have the corresponding fields."""
    if batch_size:
        config = replace(config, batch_size=batch_size)
    if quality_reference:
        config = replace(config, quality_reference=quality_reference)
    if no_cycle:
        weights = {name: weight for name, weight in config.distortion_weights.items() if name != CODEC_CYCLE}
        config = replace(config, distortion_weights=weights)
    return config
