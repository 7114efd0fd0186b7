"""Locates the tag blocks that surround MPEG audio, and sometimes other formats: ID3, APE and Lyrics3."""

import re
from collections import deque
from dataclasses import dataclass
from typing import BinaryIO, Literal

from latentmark.media.binary import find_match, get_file_size, iterate_matches, read_at

ID3V1_SIZE = 128
ID3V1_EXTENSION_SIZE = 227
ID3V2_HEADER_SIZE = 10
ID3V2_FOOTER_FLAG = 0x10
APE_HEADER_SIZE = 32  # the footer has the same layout
APE_IS_HEADER_FLAG = 1 << 29
LYRICS3_END_SIZE = 9
MAX_TRAILING_TAG_SIZE = 2**24
MAX_TRAILER_CANDIDATES = 256  # each is parsed to the end of the file, so their number must be bounded

ID3V2_PATTERN = re.compile(rb"ID3[\x02-\x04]\x00.[\x00-\x7f]{4}", re.DOTALL)
APE_PATTERN = re.compile(rb"APETAGEX")
APE_ITEM_PATTERN = re.compile(rb"...\x00[\x00-\x07]\x00{3}[ -~]{2}", re.DOTALL)  # value size, flags, key
LYRICS3_END_PATTERN = re.compile(rb"LYRICS(?:END|200)")
TAG_PATTERN = re.compile(rb"ID3|TAG|APETAGEX|LYRICSBEGIN")
NONZERO_PATTERN = re.compile(rb"[^\x00]")


@dataclass(frozen=True)
class TagBlock:
    """The location of a tag, with its header and footer."""

    kind: Literal["id3v1", "id3v2", "ape", "lyrics3"]
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


def find_leading_tags(file: BinaryIO, start: int = 0) -> list[TagBlock]:
    """Return the consecutive tags at start. The last one ends beyond the file if it is truncated."""
    tags = []
    while tag := parse_tag(file, start):
        tags.append(tag)
        start = tag.end
    return tags


def find_trailing_tags(file: BinaryIO) -> list[TagBlock]:
    """Return, in file order, the tags after the audio. Zero padding may separate or follow them."""
    file_size = get_file_size(file)
    for offset in find_trailer_candidates(file, TAG_PATTERN, skip_tags(file, 0), file_size):
        tags = []
        while tag := parse_tag(file, offset):
            tags.append(tag)
            offset = tag.end if parse_tag(file, tag.end) else skip_zeros(file, tag.end)
        if tags and offset == file_size:
            return tags
    return []


def find_trailer_candidates(file: BinaryIO, pattern: re.Pattern[bytes], start: int, end: int) -> list[int]:
    """Return the offsets near end at which trailing metadata may begin, judging by the matches of pattern."""
    matches = iterate_matches(file, pattern, max(start, end - MAX_TRAILING_TAG_SIZE), end)
    return [max(find_tag_start(file, offset), start) for offset in deque(matches, MAX_TRAILER_CANDIDATES)]


def skip_tags(file: BinaryIO, start: int) -> int:
    """Return the offset after the consecutive tags at start."""
    tags = find_leading_tags(file, start)
    return tags[-1].end if tags else start


def skip_zeros(file: BinaryIO, start: int) -> int:
    """Return the offset after the zero bytes at start."""
    if read_at(file, start, 1) != b"\0":
        return start
    return find_match(file, NONZERO_PATTERN, start, get_file_size(file))


def find_tag_start(file: BinaryIO, match_offset: int) -> int:
    """Return the offset of the tag in which TAG_PATTERN matched. An APE tag may have only a footer."""
    header = read_at(file, match_offset, APE_HEADER_SIZE)
    if APE_PATTERN.match(header) and not int.from_bytes(header[20:24], "little") & APE_IS_HEADER_FLAG:
        return max(match_offset + APE_HEADER_SIZE - int.from_bytes(header[12:16], "little"), 0)
    return match_offset


def parse_tag(file: BinaryIO, offset: int) -> TagBlock | None:
    """Return the tag that begins at offset, if any."""
    header = read_at(file, offset, APE_HEADER_SIZE)
    if ID3V2_PATTERN.match(header):
        body_size = 0
        for byte in header[6:ID3V2_HEADER_SIZE]:  # a synchsafe integer, with 7 bits in each byte
            body_size = body_size << 7 | byte
        footer_size = ID3V2_HEADER_SIZE if header[5] & ID3V2_FOOTER_FLAG else 0
        return TagBlock("id3v2", offset, ID3V2_HEADER_SIZE + body_size + footer_size)
    if header.startswith(b"TAG"):
        is_extended = header.startswith(b"TAG+") and read_at(file, offset + ID3V1_EXTENSION_SIZE, 3) == b"TAG"
        return TagBlock("id3v1", offset, ID3V1_SIZE + (ID3V1_EXTENSION_SIZE if is_extended else 0))
    if APE_PATTERN.match(header):
        is_header = int.from_bytes(header[20:24], "little") & APE_IS_HEADER_FLAG
        return TagBlock("ape", offset, APE_HEADER_SIZE + (int.from_bytes(header[12:16], "little") if is_header else 0))

    search_end = min(offset + MAX_TRAILING_TAG_SIZE, get_file_size(file))
    if header.startswith(b"LYRICSBEGIN"):
        marker_offset = find_match(file, LYRICS3_END_PATTERN, offset, search_end)
        if marker_offset < search_end:
            return TagBlock("lyrics3", offset, marker_offset + LYRICS3_END_SIZE - offset)
    if APE_ITEM_PATTERN.match(header):
        footer_offset = find_match(file, APE_PATTERN, offset, search_end)
        if find_tag_start(file, footer_offset) == offset:
            return TagBlock("ape", offset, footer_offset + APE_HEADER_SIZE - offset)
    return None
