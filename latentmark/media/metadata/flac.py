"""Copies FLAC metadata blocks: Vorbis comments, pictures, cue sheets, application data and padding."""

from collections.abc import Iterable
from typing import BinaryIO

from latentmark.media import id3
from latentmark.media.binary import read_at
from latentmark.media.metadata.splice import replace_range
from latentmark.media.metadata.tags import copy_surrounding_tags

SIGNATURE = b"fLaC"
BLOCK_HEADER_SIZE = 4
LAST_BLOCK_FLAG = 0x80
# STREAMINFO has the old samples' checksum, and SEEKTABLE the old frames' offsets.
STALE_BLOCK_TYPES = (0, 3)


def copy_flac_blocks(source: BinaryIO, output: BinaryIO) -> None:
    """Replace the metadata blocks of output, except STREAMINFO, by those of source."""
    output_blocks = _read_blocks(output)
    stream_info = output_blocks[0]
    blocks = set_last_block_flags([stream_info, *remove_stale_blocks(_read_blocks(source))])
    blocks_end = len(SIGNATURE) + sum(map(len, output_blocks))
    replace_range(output, len(SIGNATURE), blocks_end, b"".join(blocks))
    copy_surrounding_tags(source, output)


def remove_stale_blocks(blocks: Iterable[bytes]) -> list[bytes]:
    return [block for block in blocks if block[0] & ~LAST_BLOCK_FLAG not in STALE_BLOCK_TYPES]


def set_last_block_flags(blocks: list[bytes]) -> list[bytes]:
    """Return blocks with the last-block flag set in the last one only."""
    return [
        bytes([block[0] & ~LAST_BLOCK_FLAG | (LAST_BLOCK_FLAG if index == len(blocks) - 1 else 0)]) + block[1:]
        for index, block in enumerate(blocks)
    ]


def _read_blocks(file: BinaryIO) -> list[bytes]:
    """Return the metadata blocks with their headers. A stream of bare frames has none."""
    offset = id3.skip_tags(file, 0)
    if read_at(file, offset, len(SIGNATURE)) != SIGNATURE:
        return []
    offset += len(SIGNATURE)
    blocks = []
    while header := read_at(file, offset, BLOCK_HEADER_SIZE):
        block_size = BLOCK_HEADER_SIZE + int.from_bytes(header[1:], "big")
        blocks.append(read_at(file, offset, block_size))
        offset += block_size
        if header[0] & LAST_BLOCK_FLAG:
            break
    return blocks
