"""What the commands print, their exit statuses, and the loop over many files."""

import json
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import typer
from tqdm import tqdm

from latentmark.errors import LatentmarkError
from latentmark.media.progress import ProgressCallback

EXIT_NOT_DETECTED = 1
EXIT_ERROR = 2
PROGRESS_FORMAT = "{l_bar}{bar}| {n:.1f}/{total_fmt} files [{elapsed}<{remaining}]"
PROGRESS_DELAY_SECONDS = 0.5


def escape_control_characters(text: object) -> str:
    """Escape what is not printable, so that a file name cannot forge a line of output."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(text))


def print_line(text: object) -> None:
    with tqdm.external_write_mode():
        typer.echo(escape_control_characters(text))


def print_error(error: object) -> None:
    typer.echo(f"error: {escape_control_characters(error)}", err=True)


def print_skipped(path: Path, reason: str) -> None:
    typer.echo(f"skipped {escape_control_characters(path)}: {reason}", err=True)


def process_files(
    files: Sequence[Path], process_file: Callable[[int, ProgressCallback], None], *, as_json: bool
) -> None:
    """Call `process_file(index, progress)` for each file, past any failure. Then list the failures, and exit if any."""
    errors = []

    def report_progress(num_files_done: int, fraction: float) -> None:
        progress_bar.update(num_files_done + fraction - progress_bar.n)

    with tqdm(
        total=len(files),
        bar_format=PROGRESS_FORMAT,
        disable=None,
        leave=False,
        delay=PROGRESS_DELAY_SECONDS,
        file=sys.stderr,
    ) as progress_bar:
        for index, file in enumerate(files):
            try:
                process_file(index, partial(report_progress, index))
            except LatentmarkError as error:
                errors.append(str(error))
                if as_json:
                    print_line(json.dumps({"file": str(file), "error": str(error)}))
            report_progress(index, 1)
    for message in errors:
        print_error(message)
    if errors:
        if len(files) > 1:
            print_error(f"{len(errors)} of {len(files)} files failed")
        raise typer.Exit(EXIT_ERROR)
