"""Splits concatenated Matroska or WebM files, and verifies the elements that hold the packets (RFC 9559).

FFmpeg skips from a damaged element to the next cluster, which looks the same as a true gap in the timestamps.
"""

import re
import zlib
from dataclasses import dataclass
from typing import BinaryIO

from latentmark.errors import LatentmarkError
from latentmark.media.binary import create_damage_error, create_truncation_error, get_file_size, iterate_bytes, read_at
from latentmark.media.framing.parts import Part, is_junk, skip_tags_and_zeros

EBML_ID = bytes.fromhex("1A45DFA3")
SIGNATURE = re.compile(EBML_ID)
SEGMENT_ID = bytes.fromhex("18538067")
CLUSTER_ID = bytes.fromhex("1F43B675")
BLOCK_GROUP_ID = bytes.fromhex("A0")
BLOCK_IDS = frozenset({bytes.fromhex("A1"), bytes.fromhex("A3")})
CRC_HEADER = bytes.fromhex("BF84")  # the identifier of CRC-32, and its size of 4
CRC_ELEMENT_SIZE = 6
MAX_HEADER_SIZE = 12
PARENT_IDS = frozenset({SEGMENT_ID, CLUSTER_ID, BLOCK_GROUP_ID})
OTHER_CHILD_IDS = frozenset(
    bytes.fromhex(element_id)
    for element_id in (
        *"EC BF".split(),  # of any parent
        *"114D9B74 1549A966 1654AE6B 1C53BB6B 1941A469 1043A770 1254C367".split(),  # of a segment
        *"E7 5854 A7 AB AF".split(),  # of a cluster
        *"A2 75A1 9B FA FB FD A4 75A2 8E C8".split(),  # of a block group
    )
)
KNOWN_IDS = frozenset({EBML_ID}) | PARENT_IDS | BLOCK_IDS | OTHER_CHILD_IDS


@dataclass
class Element:
    """An EBML element.

    Attributes:
        end: None if the size is unknown, as in a live stream.
    """

    id: bytes
    payload_offset: int
    end: int | None


def split_matroska(file: BinaryIO) -> list[Part]:
    """Return a part for each EBML document."""
    file_size = get_file_size(file)
    parts = []
    offset = skip_tags_and_zeros(file, 0)
    while read_at(file, offset, len(EBML_ID)) == EBML_ID:
        end = find_document_end(file, offset, file_size)
        parts.append(Part([range(offset, end)]))
        offset = skip_tags_and_zeros(file, end)
    if offset > file_size or not is_junk(file, offset, file_size):
        raise create_damage_error("Matroska element", offset)
    return parts


def find_document_end(file: BinaryIO, start: int, file_size: int) -> int:
    """Verify the elements of the document at start, and return its end."""
    offset = start
    segment_end = None
    while offset != (segment_end or file_size):
        element = parse_element(file, offset)
        if element is None or (element.end is None and element.id not in PARENT_IDS):
            raise create_damage_error("Matroska element", offset)
        if element.id == EBML_ID and offset > start and segment_end is None:
            break
        if element.end is not None and element.end > (segment_end or file_size):
            raise create_truncation_error("Matroska element", element.end, segment_end or file_size)

        if element.id == SEGMENT_ID:
            segment_end = element.end
        elif element.id == CLUSTER_ID:
            check_cluster_checksum(file, element)
        elif element.id in BLOCK_IDS and read_at(file, element.payload_offset, 1) == b"\0":  # its track number
            raise create_damage_error("Matroska block", offset)
        offset = element.payload_offset if element.id in PARENT_IDS or element.end is None else element.end
    return offset


def parse_element(file: BinaryIO, offset: int) -> Element | None:
    """Return the element at offset, or None if its header is invalid or its identifier is not in KNOWN_IDS."""
    header = read_at(file, offset, MAX_HEADER_SIZE)
    id_length = get_integer_length(header)
    size_length = get_integer_length(header[id_length:])
    header_length = id_length + size_length
    if header[:id_length] not in KNOWN_IDS or size_length > 8 or header_length > len(header):
        return None
    unknown_size = (1 << 7 * size_length) - 1
    size = int.from_bytes(header[id_length:header_length], "big") & unknown_size
    payload_offset = offset + header_length
    return Element(header[:id_length], payload_offset, None if size == unknown_size else payload_offset + size)


def get_integer_length(data: bytes) -> int:
    """Return the length of the variable-length integer that begins data: its leading zero bits, plus 1."""
    return 9 - int.from_bytes(data[:1], "big").bit_length()


def check_cluster_checksum(file: BinaryIO, cluster: Element) -> None:
    """Verify the cluster's optional CRC-32 element, which FFmpeg ignores."""
    crc_element = read_at(file, cluster.payload_offset, CRC_ELEMENT_SIZE)
    if cluster.end is None or not crc_element.startswith(CRC_HEADER):
        return
    checksum = 0
    for data in iterate_bytes(file, cluster.payload_offset + CRC_ELEMENT_SIZE, cluster.end):
        checksum = zlib.crc32(data, checksum)
    if checksum != int.from_bytes(crc_element[len(CRC_HEADER) :], "little"):
        raise LatentmarkError(
            f"the file is damaged: the Matroska cluster at byte {cluster.payload_offset} has a wrong checksum"
        )
