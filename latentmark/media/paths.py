"""Finds the media files under directories, and maps them to output paths."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from latentmark.errors import LatentmarkError
from latentmark.media.formats import MEDIA_EXTENSIONS, get_writable_extension
from latentmark.media.reader import open_container
from latentmark.utils.filesystem import PARTIAL_PREFIX, is_directory

SkipCallback = Callable[[Path, str], object]


def find_media_files(
    path: Path, on_skip: SkipCallback | None = None, excluded_directory: Path | None = None
) -> list[Path]:
    """Return the media files under the directory `path` in sorted order, or `[path]` if it is not a directory.

    Symbolic links are followed. A file counts if it has a media extension, or if its content is audio.

    Args:
        path: A file or a directory.
        on_skip: Called with each entry that is left out, and the reason.
        excluded_directory: A subdirectory not to search.

    Raises:
        LatentmarkError: The directory contains no media file.
    """
    if not is_directory(path):
        return [path]
    excluded_directories = {_resolve(excluded_directory)} if excluded_directory else set()
    files = list(_walk_directory(path, on_skip or (lambda path, reason: None), excluded_directories))
    if not files:
        raise LatentmarkError(f"{path} contains no audio files")
    return files


def map_output_paths(
    sources: Sequence[Path], target: str, on_skip: SkipCallback | None = None
) -> list[tuple[Path, Path]]:
    """Return (source file, output file) pairs. `target` is a file for one source file, and otherwise a directory.

    An output keeps the name of its source. Where that format cannot be written, a lossless extension is appended.
    """
    output_path = Path(target)
    is_directory_target = is_directory(output_path) or target.endswith(("/", os.sep))
    if len(sources) == 1 and not is_directory(sources[0]) and not is_directory_target:
        return [(sources[0], output_path)]
    looks_like_file = output_path.suffix.lower() in MEDIA_EXTENSIONS and not is_directory_target
    if looks_like_file or (os.path.lexists(output_path) and not is_directory(output_path)):
        raise LatentmarkError(f"{output_path} must be a directory, since there are several files to write")

    pairs: dict[Path, tuple[Path, Path]] = {}
    for source in sources:
        # An output directory inside the source directory contains results, not further input.
        for file in find_media_files(source, on_skip, excluded_directory=output_path):
            output = output_path / (file.name if file == source else file.relative_to(source))
            if (extension := get_writable_extension(output.suffix)) != output.suffix:
                output = output.with_name(output.name + extension)
            # Resolved paths also match a file that is reached twice through links, which is then written once.
            earlier_file, _ = pairs.setdefault(_resolve(output), (file, output))
            if _resolve(earlier_file) != _resolve(file):
                raise LatentmarkError(f"{earlier_file} and {file} would both be written to {output}")
    return list(pairs.values())


def _walk_directory(directory: Path, on_skip: SkipCallback, excluded_directories: set[Path]) -> Iterator[Path]:
    """`excluded_directories` also accumulates the ancestors, so that a link to one of them is not a cycle."""
    try:
        entries = sorted(directory.iterdir())
    except OSError:
        yield directory  # opening it fails with the cause, as for any unreadable file, and the batch continues
        return
    excluded_directories = excluded_directories | {_resolve(directory)}
    for entry in entries:
        if entry.name.startswith(PARTIAL_PREFIX):
            continue
        if entry.name.startswith("."):
            on_skip(entry, "hidden")
        elif is_directory(entry):
            if _resolve(entry) in excluded_directories:
                on_skip(entry, "the output directory, or a link to a parent directory")
            else:
                yield from _walk_directory(entry, on_skip, excluded_directories)
        elif os.path.exists(entry) and not os.path.isfile(entry):  # noqa: PTH110, PTH113  (Path raises on EACCES)
            on_skip(entry, "not a regular file")
        elif entry.suffix.lower() in MEDIA_EXTENSIONS or _contains_audio(entry):
            yield entry
        else:
            on_skip(entry, "not audio in a known format")


def _contains_audio(path: Path) -> bool:
    try:
        with open_container(path) as container:
            return any(stream.codec_context and stream.rate for stream in container.streams.audio)
    except LatentmarkError:
        return False


def _resolve(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a link cycle
