"""The result of splitting a file, and the check of the bytes that lie outside its parts."""

import re
from dataclasses import dataclass
from typing import BinaryIO

from latentmark.media import id3
from latentmark.media.binary import MAX_FILLER_SIZE, Splice, find_match

# Bytes that hold one of these are audio in another container, or in one whose header was destroyed.
CONTAINER_PATTERN = re.compile(rb"RIFF|RF64|FORM|fLaC|OggS|ftyp|moov|moof|mdat|\x1f\x43\xb6\x75")


@dataclass(frozen=True)
class Part:
    """A complete media file within a file.

    Attributes:
        splice: Its bytes.
        duration_seconds: Its duration, where FFmpeg would only estimate that from the bitrate.
        format_name: The demuxer, or "demuxer:decoder", where FFmpeg's probe cannot be relied on.
    """

    splice: Splice
    duration_seconds: float | None = None
    format_name: str | None = None


def skip_tags_and_zeros(file: BinaryIO, offset: int) -> int:
    """Return the offset after any sequence of tags and zero padding."""
    while (next_offset := id3.skip_zeros(file, id3.skip_tags(file, offset))) > offset:
        offset = next_offset
    return offset


def is_junk(file: BinaryIO, start: int, end: int) -> bool:
    """Test that unidentified bytes next to a complete part are too few to matter and hold no container."""
    return end - start <= MAX_FILLER_SIZE and find_match(file, CONTAINER_PATTERN, start, end) == end
