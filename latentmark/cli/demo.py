"""`latentmark demo` and `latentmark space`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from latentmark.app import launch
from latentmark.app.space import build_space, upload_space
from latentmark.cli.output import print_line
from latentmark.errors import LatentmarkError


def run_demo(
    host: Annotated[str | None, typer.Option(help="The address to listen on. Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(help="Default: the first free port from 7860.")] = None,
) -> None:
    """Start the browser demo."""
    launch(host, port)


def run_space(
    space_id: Annotated[
        str | None, typer.Argument(metavar="[OWNER/NAME]", help="The Space to create or update.")
    ] = None,
    output_directory: Annotated[
        Path | None, typer.Option("--out", help="Keep the Space's files in this new directory.")
    ] = None,
    hardware: Annotated[
        str | None, typer.Option(help="Hardware of a new Space, such as zero-a10g for ZeroGPU.")
    ] = None,
    private: Annotated[bool, typer.Option("--private", help="Make a new Space private.")] = False,
) -> None:
    """Fit the codec heads, build a Hugging Face Space of the demo, and upload it."""
    if not space_id and not output_directory:
        raise LatentmarkError("pass a Space's name to upload it, or --out to only build it")
    with TemporaryDirectory() as temporary_directory:
        directory = output_directory or Path(temporary_directory)
        build_space(directory, print_line)
        location = upload_space(directory, space_id, hardware, private=private) if space_id else directory
        print_line(f"The Space is at {location}")
