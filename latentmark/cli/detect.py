"""`latentmark detect`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from latentmark.backends.registry import DEFAULT_BACKEND
from latentmark.cli import options
from latentmark.cli.output import EXIT_NOT_DETECTED, print_line, print_skipped, process_files
from latentmark.formatting import format_detection, format_payload
from latentmark.media.paths import find_media_files
from latentmark.media.progress import ProgressCallback
from latentmark.watermarker import Watermarker


def run_detect(
    sources: Annotated[list[str], typer.Argument(metavar="FILE...", help="Files or directories; - is standard input.")],
    key_files: Annotated[
        list[Path] | None,
        typer.Option("--key-file", help="A file with the key; repeat it to try several. Default: LATENTMARK_KEY."),
    ] = None,
    use_public_key: options.PublicKeyOption = False,
    false_positive_rate: options.FalsePositiveRateOption = None,
    model: options.ModelOption = DEFAULT_BACKEND,
    codec: options.CodecSourceOption = None,
    device: options.DeviceOption = None,
    as_json: options.JsonLinesOption = False,
) -> None:
    """Detect watermarks. The exit status is 0 if every file has one, 1 if any has none, and 2 on an error."""
    # Each file is read once, since it may be a pipe.
    keys = {str(path): options.resolve_key(path, use_public_key, model) or b"" for path in key_files or []}
    first_key = next(iter(keys.values())) if keys else options.resolve_key(None, use_public_key, model)
    named_keys = keys if len(keys) > 1 else None
    watermarker = Watermarker.from_pretrained(model, key=first_key, codec=codec, device=device)
    files = [file for source in sources for file in find_media_files(options.resolve_source(source), print_skipped)]
    undetected_files = []

    def detect_one_file(index: int, progress: ProgressCallback) -> None:
        file = files[index]
        detection = watermarker.detect_file(
            file, false_positive_rate=false_positive_rate, keys=named_keys, progress=progress
        )
        if not detection.detected:
            undetected_files.append(file)
        if as_json:
            print_line(json.dumps({"file": str(file), **asdict(detection)}))
            return
        print_line(f"{file}: {format_detection(detection)}")
        for segment in detection.segments:
            print_line(f"  {segment.start:.2f}-{segment.end:.2f} s: {format_payload(segment)}")

    process_files(files, detect_one_file, as_json=as_json)
    if undetected_files:
        raise typer.Exit(EXIT_NOT_DETECTED)
