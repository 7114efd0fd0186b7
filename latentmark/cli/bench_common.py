"""What the `bench` commands share: options, model loading and the report file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from latentmark.backends.registry import requires_key
from latentmark.evaluation.adapters import KEY_BYTES, LatentmarkAdapter, WatermarkAdapter
from latentmark.evaluation.baselines import BASELINES
from latentmark.evaluation.report import Report
from latentmark.utils.filesystem import translate_write_errors, write_atomically
from latentmark.utils.torch_context import resolve_device
from latentmark.watermarker import Watermarker

AttacksOption = Annotated[
    list[str] | None, typer.Option("--attack", help="An attack chain, as in `latentmark attack`. Repeatable.")
]
MaxClipsOption = Annotated[int | None, typer.Option("--clips", min=1, help="Maximum number of clips. Default: all.")]
JsonPathOption = Annotated[Path | None, typer.Option("--json", help="Also write the results to this JSON file.")]
SpeechDirectoryOption = Annotated[
    Path, typer.Option("--data", help="A directory of speech. One clip of 3 s is sampled from each file.")
]
NumTrialsOption = Annotated[int, typer.Option("--trials", min=1, help="Number of trials.")]

# The key of each command parameter in the JSON file's "settings", where it differs from the parameter's name.
SETTINGS_KEYS = {
    "clips_per_file": "each",
    "codec_source": "codec",
    "data_directories": "data",
    "data_directory": "data",
    "durations": "seconds",
    "false_positive_rate": "rate",
    "is_music": "music",
    "json_path": "json",
    "max_clips": "clips",
    "max_controls": "controls",
    "max_quality_clips": "judged",
    "num_codebooks": "codebooks",
    "num_splices": "edits",
    "num_trials": "trials",
    "num_victims": "victims",
    "recognizer_source": "recogniser",
    "skip_baselines": "alone",
}


def get_settings(context: typer.Context) -> dict[str, Any]:
    """Return the value of each of the command's options, by its key in the JSON file."""
    return {SETTINGS_KEYS.get(name, name): value for name, value in context.params.items()}


@contextmanager
def open_report_output(context: typer.Context, json_path: Path | None) -> Iterator[Callable[[Report], None]]:
    """Yield a function that prints a report and writes it to `json_path`.

    An unwritable path raises on entry, before the benchmark runs. The file is replaced only if the block succeeds.
    """
    with write_atomically(json_path, overwrite=True) if json_path else nullcontext() as partial_path:

        def write_report(report: Report) -> None:
            typer.echo(report.to_markdown())
            if json_path and partial_path:
                content = report.to_json(get_settings(context)) + "\n"
                with translate_write_errors(json_path):
                    partial_path.write_text(content, encoding="utf-8")

        yield write_report


def load_watermarker(model: str, rng: np.random.Generator, **load_options: Any) -> Watermarker:
    """Load `model` with a key drawn from `rng`, or with none if it is keyless."""
    key = rng.bytes(KEY_BYTES) if requires_key(model) else None
    return Watermarker.from_pretrained(model, key=key, **load_options)


def load_adapter(
    model: str,
    rng: np.random.Generator,
    device: str | None,
    false_positive_rate: float | None = None,
    **load_options: Any,
) -> WatermarkAdapter:
    """Load a baseline or a latentmark model. Only the latter uses `false_positive_rate` and `load_options`."""
    if model in BASELINES:
        return BASELINES[model](resolve_device(device))
    return LatentmarkAdapter(load_watermarker(model, rng, device=device, **load_options), false_positive_rate)
