"""`latentmark attack`."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from latentmark.attacks import ATTACKS, AttackChain, AttackContext
from latentmark.cli import options
from latentmark.cli.output import print_line
from latentmark.errors import LatentmarkError
from latentmark.media.level import compute_normalization_gain, measure_peak
from latentmark.media.reader import open_audio_file
from latentmark.media.writer import AudioFileWriter
from latentmark.utils.filesystem import write_atomically

MAX_INPUT_SECONDS = 600  # an attack holds the whole file in memory
MAX_OUTPUT_SECONDS = 2 * MAX_INPUT_SECONDS


def print_attacks(requested: bool) -> None:
    """The callback of --list."""
    if not requested:
        return
    for name, attack in sorted(ATTACKS.items()):
        defaults = ",".join(f"{label}={setting.default}" for label, setting in attack.settings.items())
        usage = f"{name}:{defaults}" if defaults else name
        print_line(f"{usage:<36}{attack.summary}")
    raise typer.Exit


def run_attack(
    source: Annotated[str, typer.Argument(metavar="IN")],
    target: Annotated[Path, typer.Argument(metavar="OUT")],
    chain_text: Annotated[str, typer.Argument(metavar="NAME", help="Such as mp3, noise:10 or reverb+mimi:8,times=2.")],
    original_path: Annotated[
        Path | None, typer.Option("--original", help="The unwatermarked file, for the attack `replace`.")
    ] = None,
    seed: options.SeedOption = 0,
    overwrite: options.OverwriteOption = False,
    list_attacks: Annotated[
        bool, typer.Option("--list", help="List the attacks and their defaults.", callback=print_attacks, is_eager=True)
    ] = False,
) -> None:
    """Apply an attack, or a chain of attacks, to a file."""
    chain = AttackChain(chain_text)
    original = None
    if original_path:
        with open_audio_file(original_path) as reader:
            original = reader.read_excerpt(0, MAX_INPUT_SECONDS)
    with (
        write_atomically(target, overwrite=overwrite) as partial_path,
        open_audio_file(options.resolve_source(source)) as reader,
    ):
        writer = AudioFileWriter(reader, target)
        audio = reader.read_excerpt(0, MAX_INPUT_SECONDS + 1)
        if audio.shape[1] > MAX_INPUT_SECONDS * reader.sample_rate:
            raise LatentmarkError(f"an attack takes at most {MAX_INPUT_SECONDS // 60} minutes of audio")
        if writer.needs_scaling(audio):
            audio = audio * compute_normalization_gain(measure_peak(audio))
        attacked = chain(
            audio, AttackContext(reader.sample_rate, np.random.default_rng(seed), original, MAX_OUTPUT_SECONDS)
        )
        writer.write(partial_path, [attacked])
