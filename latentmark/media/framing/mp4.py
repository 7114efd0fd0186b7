"""Splits concatenated MP4, M4A or QuickTime files, and verifies their top-level boxes (ISO/IEC 14496-12)."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from latentmark.media import id3
from latentmark.media.binary import create_damage_error, create_truncation_error, get_file_size, read_at
from latentmark.media.framing.parts import Part, is_junk, skip_tags_and_zeros

SIGNATURE = re.compile(rb"....(?:ftyp|moov|mdat|wide)", re.DOTALL)
HEADER_SIZE = 8
LARGE_HEADER_SIZE = 16
SIZE_UNTIL_END = 0
SIZE_IS_64_BIT = 1
BOX_TYPE_PATTERN = re.compile(rb"[ -~\xa9]{4}")
MEDIA_BOX_TYPES = (b"ftyp", b"moov", b"moof", b"mdat")


@dataclass(frozen=True)
class Box:
    """The location of a box. Its end is as declared, and may lie beyond the file."""

    type: bytes
    offset: int
    payload_offset: int
    end: int


def iterate_boxes(file: BinaryIO, start: int, end: int) -> Iterator[Box]:
    """Yield the consecutive boxes from start, until end or an invalid header."""
    offset = start
    while offset + HEADER_SIZE <= end:
        header = read_at(file, offset, LARGE_HEADER_SIZE)
        size = int.from_bytes(header[:4], "big")
        header_size = HEADER_SIZE
        if size == SIZE_IS_64_BIT:
            size = int.from_bytes(header[HEADER_SIZE:], "big")
            header_size = LARGE_HEADER_SIZE
        elif size == SIZE_UNTIL_END:
            size = end - offset
        if size < header_size or not BOX_TYPE_PATTERN.match(header, 4):
            return
        yield Box(header[4:HEADER_SIZE], offset, offset + header_size, offset + size)
        offset += size


def split_mp4(file: BinaryIO) -> list[Part]:
    """Return a part for each movie. Sample offsets are relative to the start of their own movie."""
    file_size = get_file_size(file)
    end = id3.skip_tags(file, 0)
    starts = [end]
    is_fragmented = False
    has_movie_box = False
    expects_media_data = False
    for box in iterate_boxes(file, starts[0], file_size):
        if box.end > file_size:
            if box.type in MEDIA_BOX_TYPES:
                raise create_truncation_error(f"'{box.type.decode()}' box", box.end, file_size)
            break
        if box.type == b"ftyp" and has_movie_box:
            starts.append(box.offset)
            has_movie_box = False
        has_movie_box |= box.type == b"moov"
        is_fragmented |= box.type == b"moof"
        if box.type in (b"moof", b"mdat"):
            expects_media_data = box.type == b"moof"
        end = box.end

    # An index shows whether samples are missing. Fragments have none, so other bytes may be the rest of a fragment.
    junk_offset = min(skip_tags_and_zeros(file, end), file_size)
    has_valid_trailer = junk_offset == file_size if is_fragmented else is_junk(file, junk_offset, file_size)
    if expects_media_data or not has_valid_trailer:
        raise create_damage_error("MP4 box", end)
    return [Part([range(start, stop)]) for start, stop in zip(starts, [*starts[1:], file_size], strict=True)]
