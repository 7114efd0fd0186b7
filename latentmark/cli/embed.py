"""`latentmark embed`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from latentmark.backends.registry import DEFAULT_BACKEND
from latentmark.cli import options
from latentmark.cli.output import print_line, print_skipped, process_files
from latentmark.formatting import format_message
from latentmark.media.paths import map_output_paths
from latentmark.media.progress import ProgressCallback
from latentmark.validation import parse_message
from latentmark.watermarker import Watermarker


def run_embed(
    sources: Annotated[list[str], typer.Argument(metavar="IN...", help="Files or directories; - is standard input.")],
    target: Annotated[str, typer.Argument(metavar="OUT", help="A file, or a directory for several files.")],
    message_text: Annotated[str, typer.Option("--message", help="An integer: decimal, or hexadecimal as in 0xBEEF.")],
    key_file: Annotated[Path | None, typer.Option(help="A file with the key. Default: LATENTMARK_KEY.")] = None,
    use_public_key: options.PublicKeyOption = False,
    bits: options.BitsOption = None,
    strength: options.StrengthOption = None,
    bitrate: Annotated[
        float | None, typer.Option(help="Bitrate of a lossy output, in kbps. Default: follows the source.")
    ] = None,
    model: options.ModelOption = DEFAULT_BACKEND,
    codec: options.CodecSourceOption = None,
    device: options.DeviceOption = None,
    overwrite: options.OverwriteOption = False,
    as_json: options.JsonLinesOption = False,
) -> None:
    """Embed a watermark in files. Each output is verified, and written only if its message is detected."""
    key = options.resolve_key(key_file, use_public_key, model)
    path_pairs = map_output_paths([options.resolve_source(source) for source in sources], target, print_skipped)
    watermarker = Watermarker.from_pretrained(model, key=key, bits=bits, strength=strength, codec=codec, device=device)
    message = parse_message(message_text, watermarker.bits)
    watermarker.load_embedder()  # a codec that cannot be loaded is one error, and not one for each file

    def embed_one_file(index: int, progress: ProgressCallback) -> None:
        source, output = path_pairs[index]
        watermarker.embed_file(
            source, output, message=message, overwrite=overwrite, verify=True, bitrate=bitrate, progress=progress
        )
        if as_json:
            fields = {"file": str(source), "target": str(output), "message": message, "bits": watermarker.bits}
            print_line(json.dumps(fields))
        else:
            print_line(f"{output}: marked with {format_message(message, watermarker.bits)}")

    process_files([source for source, _ in path_pairs], embed_one_file, as_json=as_json)
