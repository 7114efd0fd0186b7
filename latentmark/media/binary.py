"""Random access to the bytes of a seekable file, in bounded memory."""

import bisect
import io
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import BinaryIO, Literal

from latentmark.errors import LatentmarkError

READ_SIZE = 2**20
MAX_PATTERN_SIZE = 64  # the longest match that iterate_matches finds across two reads
MAX_FILLER_SIZE = 2**16
FILLER_PATTERN = re.compile(rb"[\t\n\r -~]*\0*|\xff{4,}")

# Byte ranges of a file and literal bytes, whose concatenation is the content of a SplicedFile.
Splice = Sequence[range | bytes]


def get_file_size(file: BinaryIO) -> int:
    return file.seek(0, os.SEEK_END)


def read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    """Read size bytes at offset, or fewer if the file ends first."""
    file.seek(offset)
    return file.read(size)


def read_integer(file: BinaryIO, offset: int, size: int, byte_order: Literal["little", "big"]) -> int:
    """Read an unsigned integer of size bytes at offset."""
    return int.from_bytes(read_at(file, offset, size), byte_order)


def iterate_bytes(file: BinaryIO, start: int, end: int) -> Iterator[bytes]:
    """Yield the bytes from start to end, READ_SIZE at a time."""
    for offset in range(start, end, READ_SIZE):
        yield read_at(file, offset, min(READ_SIZE, end - offset))


def iterate_matches(file: BinaryIO, pattern: re.Pattern[bytes], start: int, end: int) -> Iterator[int]:
    """Yield the offset of each match of pattern that begins between start and end."""
    for offset in range(start, end, READ_SIZE):
        search_size = min(READ_SIZE, end - offset)
        for match in pattern.finditer(read_at(file, offset, search_size + MAX_PATTERN_SIZE)):
            if match.start() < search_size:
                yield offset + match.start()


def find_match(file: BinaryIO, pattern: re.Pattern[bytes], start: int, end: int) -> int:
    """Return the offset of the first match of pattern from start on, or end if none begins before end."""
    return next(iterate_matches(file, pattern, start, end), end)


def is_filler(file: BinaryIO, start: int, end: int) -> bool:
    """Test for what programs append to a complete file: padding, or text such as a line break."""
    return end - start <= MAX_FILLER_SIZE and FILLER_PATTERN.fullmatch(read_at(file, start, end - start)) is not None


def create_truncation_error(structure_name: str, expected_end: int, actual_end: int) -> LatentmarkError:
    return LatentmarkError(
        f"the file is truncated: its {structure_name} should end at byte {expected_end}, but stops at byte {actual_end}"
    )


def create_damage_error(structure_name: str, offset: int) -> LatentmarkError:
    return LatentmarkError(f"the file is truncated or damaged: there is no valid {structure_name} at byte {offset}")


class SplicedFile(io.RawIOBase):
    """A read-only view of a splice. It has its own position, so several views can share one file."""

    def __init__(self, file: BinaryIO, splice: Splice) -> None:
        self.name = file.name  # FFmpeg uses the extension to break ties between formats
        self._file = file
        self._splice = splice
        self._boundaries = [0, *itertools.accumulate(map(len, splice))]
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._boundaries[-1]}[whence]
        self._position = max(origin + offset, 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        """Read up to size bytes. As with any raw file, fewer than size does not mean the end."""
        index = bisect.bisect_right(self._boundaries, self._position) - 1
        if index == len(self._splice):
            return b""
        start = self._position - self._boundaries[index]
        piece = self._splice[index][start : start + size if size >= 0 else None]
        data = read_at(self._file, piece.start, len(piece)) if isinstance(piece, range) else piece
        self._position += len(data)
        return data
