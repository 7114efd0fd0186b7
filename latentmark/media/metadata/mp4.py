"""Copies the metadata boxes of MP4, M4A and QuickTime files: tags, covers, Nero chapters, XMP and user data.

The movie box holds the file offsets of all samples. So that none has to change, FFmpeg is given a placeholder tag
of the size of the source's boxes, and they are then written over it.
"""

import io
from typing import BinaryIO

from latentmark.media.binary import get_file_size, read_at
from latentmark.media.framing.mp4 import HEADER_SIZE, Box, iterate_boxes
from latentmark.media.metadata.splice import write_at

METADATA_BOX_TYPES = (b"udta", b"meta", b"uuid")
C2PA_UUID = bytes.fromhex("d8fec3d61b0e483c92975828877ec481")
GAPLESS_TAG_NAME = b"name\0\0\0\0iTunSMPB"
VERSION_AND_FLAGS_SIZE = 4


def has_fast_start(file: BinaryIO) -> bool:
    """Return whether the movie box precedes the samples, so that playback can begin during a download."""
    boxes = iterate_boxes(file, 0, get_file_size(file))
    return next((box.type for box in boxes if box.type in (b"moov", b"mdat")), None) == b"moov"


def add_placeholder_tag(tags: dict[str, str], source: BinaryIO) -> dict[str, str]:
    """Return tags with a comment that makes FFmpeg write a user data box large enough for copy_mp4_boxes."""
    other_tags = {key: value for key, value in tags.items() if key.lower() != "comment"}  # FFmpeg's keys ignore case
    return other_tags | {"comment": " " * (len(_read_movie_metadata(source)) + HEADER_SIZE)}


def copy_mp4_boxes(source: BinaryIO, output: BinaryIO) -> None:
    """Replace the user data of output, which was written with add_placeholder_tag, by the metadata of source."""
    placeholder = next(box for box in _list_movie_boxes(output) if box.type == b"udta")
    metadata = _read_movie_metadata(source)
    free_size = placeholder.end - placeholder.offset - len(metadata)
    write_at(output, placeholder.offset, metadata + _create_free_box(free_size))

    source_size = get_file_size(source)
    for box in iterate_boxes(source, 0, source_size):
        is_signature = read_at(source, box.payload_offset, len(C2PA_UUID)) == C2PA_UUID
        if box.type in METADATA_BOX_TYPES and box.end <= source_size and not is_signature:
            write_at(output, get_file_size(output), _read_box(source, box))


def _list_movie_boxes(file: BinaryIO) -> list[Box]:
    """Return the children of the first movie box."""
    for box in iterate_boxes(file, 0, get_file_size(file)):
        if box.type == b"moov":
            return [child for child in iterate_boxes(file, box.payload_offset, box.end) if child.end <= box.end]
    return []


def _read_movie_metadata(file: BinaryIO) -> bytes:
    data = b"".join(_read_box(file, box) for box in _list_movie_boxes(file) if box.type in METADATA_BOX_TYPES)
    return _remove_gapless_tag(data, 0, len(data))


def _remove_gapless_tag(data: bytes, start: int, end: int) -> bytes:
    """Remove iTunes' record of the old encoder's delay and padding from the boxes between start and end.

    Returns:
        Those boxes, with the sizes of the tag's parents reduced.
    """
    if GAPLESS_TAG_NAME not in data[start:end]:
        return data[start:end]
    pieces = []
    offset = start
    for box in iterate_boxes(io.BytesIO(data), start, end):
        offset = box.end
        if box.type in (b"udta", b"meta", b"ilst"):
            has_version = box.type == b"meta" and data.startswith(bytes(VERSION_AND_FLAGS_SIZE), box.payload_offset)
            children_offset = box.payload_offset + (VERSION_AND_FLAGS_SIZE if has_version else 0)
            payload = data[box.payload_offset : children_offset] + _remove_gapless_tag(data, children_offset, box.end)
            pieces.append(_create_box(box.type, payload))
        elif box.type != b"----" or GAPLESS_TAG_NAME not in data[box.offset : box.end]:
            pieces.append(data[box.offset : box.end])
    return b"".join(pieces) + data[offset:end]


def _read_box(file: BinaryIO, box: Box) -> bytes:
    """Return box with an explicit size, since its own may mean "to the end of the parent"."""
    return _create_box(box.type, read_at(file, box.payload_offset, box.end - box.payload_offset))


def _create_box(box_type: bytes, payload: bytes) -> bytes:
    return (HEADER_SIZE + len(payload)).to_bytes(4, "big") + box_type + payload


def _create_free_box(size: int) -> bytes:
    return _create_box(b"free", bytes(size - HEADER_SIZE))
