"""The options that several commands share."""

import os
from pathlib import Path
from typing import Annotated

import typer

from latentmark.backends.registry import requires_key
from latentmark.errors import LatentmarkError
from latentmark.keys import PUBLIC_KEY, read_key_file

KEY_VARIABLE = "LATENTMARK_KEY"

PublicKeyOption = Annotated[bool, typer.Option("--public-key", help="Use the published key, which anyone has.")]
ModelOption = Annotated[
    str, typer.Option("--backend", "--model", help="A backend's name, a checkpoint directory or a Hub id.")
]
CodecSourceOption = Annotated[
    str | None, typer.Option("--codec", help="A directory or Hub id with the weights of the backend's codec.")
]
Bf16Option = Annotated[bool, typer.Option("--bf16", help="Use bfloat16 mixed precision.")]
BitsOption = Annotated[int | None, typer.Option("--bits", help="Message size: 16 (default), 32 or 64.")]
StrengthOption = Annotated[float | None, typer.Option("--strength", help="Watermark scale, up to 4. Default: 1.")]
DeviceOption = Annotated[
    str | None, typer.Option("--device", help="A PyTorch device, such as cpu or cuda:1. Default: CUDA if available.")
]
FalsePositiveRateOption = Annotated[
    float | None,
    typer.Option(
        "--false-positive-rate",
        help="Maximum probability of a detection in unwatermarked audio. Default: 1e-6, or 0.01 for keyless models.",
    ),
]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace existing outputs.")]
JsonLinesOption = Annotated[bool, typer.Option("--json", help="Print one line of JSON for each file.")]
SeedOption = Annotated[int, typer.Option("--seed", min=0, help="Random seed.")]


def resolve_key(key_file: Path | None, use_public_key: bool, model: str) -> str | bytes | None:
    """Return the key that the options select. A keyless model ignores LATENTMARK_KEY, which other commands may need."""
    if key_file and use_public_key:
        raise LatentmarkError("pass --key-file or --public-key, not both")
    if key_file:
        return read_key_file(key_file)
    if use_public_key:
        return PUBLIC_KEY
    if not requires_key(model):
        return None
    if key := os.environ.get(KEY_VARIABLE):
        return key
    raise LatentmarkError(
        f"the key is missing: pass --key-file, set {KEY_VARIABLE}, or pass --public-key. "
        "`latentmark keygen` generates one"
    )


def resolve_source(argument: str) -> Path:
    """Convert a source argument to a path. `-` is standard input."""
    return Path("/dev/stdin" if argument == "-" else argument)
