"""Edits a file in place, so that no second copy needs disk space."""

from typing import BinaryIO

from latentmark.media.binary import get_file_size, read_at

MOVE_BUFFER_SIZE = 2**20


def write_at(file: BinaryIO, offset: int, data: bytes) -> None:
    file.seek(offset)
    file.write(data)


def replace_range(file: BinaryIO, start: int, end: int, data: bytes) -> None:
    """Replace the bytes from start up to end by data, and move the rest of file to fit."""
    file_size = get_file_size(file)
    shift = len(data) - (end - start)
    if shift != 0:
        offsets = range(end, file_size, MOVE_BUFFER_SIZE)
        # In this order no byte is overwritten before it has moved.
        for offset in reversed(offsets) if shift > 0 else offsets:
            write_at(file, offset + shift, read_at(file, offset, min(MOVE_BUFFER_SIZE, file_size - offset)))
    write_at(file, start, data)
    file.truncate(file_size + shift)
