"""`latentmark keygen`."""

from pathlib import Path
from typing import Annotated

import typer

from latentmark.cli.output import print_line
from latentmark.keys import generate_key, write_key_file


def run_keygen(
    output_path: Annotated[
        Path | None, typer.Option("--out", help="Write the key to this new file, readable only by its owner.")
    ] = None,
) -> None:
    """Generate a secret key."""
    if output_path:
        write_key_file(output_path, generate_key())
    else:
        print_line(generate_key())
