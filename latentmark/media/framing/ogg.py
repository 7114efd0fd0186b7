"""Splits a chained Ogg file into its links, and verifies each page (RFC 3533)."""

import re
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from latentmark.errors import LatentmarkError
from latentmark.media.binary import create_damage_error, create_truncation_error, get_file_size, read_at
from latentmark.media.framing.parts import Part, is_junk, skip_tags_and_zeros

CAPTURE_PATTERN = b"OggS\0"
SIGNATURE = re.compile(CAPTURE_PATTERN)
# Capture pattern and version, flags, granule position, serial number, sequence number, checksum, segment count.
PAGE_HEADER = struct.Struct("<5sBqIIIB")
CHECKSUM_FIELD = slice(22, 26)
FIRST_PAGE_FLAG = 2
LAST_PAGE_FLAG = 4
BIT_REVERSAL_TABLE = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


@dataclass(frozen=True)
class Page:
    """An Ogg page whose checksum is correct.

    Attributes:
        data: The complete page, with its header.
        body_offset: The offset in data after the header and the segment table.
    """

    offset: int
    flags: int
    granule_position: int
    serial_number: int
    sequence_number: int
    data: bytes
    body_offset: int

    @property
    def end(self) -> int:
        return self.offset + len(self.data)


def compute_page_checksum(page: bytes) -> int:
    """Compute the CRC of a page, ignoring its checksum field. Ogg's CRC is zlib's with the bits reversed."""
    message = page[: CHECKSUM_FIELD.start] + bytes(4) + page[CHECKSUM_FIELD.stop :]
    reversed_checksum = zlib.crc32(message.translate(BIT_REVERSAL_TABLE), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int.from_bytes(reversed_checksum.to_bytes(4, "little").translate(BIT_REVERSAL_TABLE), "big")


def iterate_pages(file: BinaryIO) -> Iterator[Page]:
    """Yield the pages of file, skipping tags and zero padding, until something else or the end follows."""
    offset = skip_tags_and_zeros(file, 0)
    while (header := read_at(file, offset, PAGE_HEADER.size)).startswith(CAPTURE_PATTERN):
        if len(header) < PAGE_HEADER.size:
            raise create_truncation_error("last Ogg page", offset + PAGE_HEADER.size, offset + len(header))
        _, flags, granule_position, serial_number, sequence_number, checksum, num_segments = PAGE_HEADER.unpack(header)
        body_offset = PAGE_HEADER.size + num_segments
        page_size = body_offset + sum(file.read(num_segments))
        data = read_at(file, offset, page_size)
        if len(data) < page_size:
            raise create_truncation_error("last Ogg page", offset + page_size, offset + len(data))
        if compute_page_checksum(data) != checksum:
            raise LatentmarkError(f"the file is damaged: the Ogg page at byte {offset} has a wrong checksum")
        yield Page(offset, flags, granule_position, serial_number, sequence_number, data, body_offset)
        offset += page_size
        if read_at(file, offset, len(CAPTURE_PATTERN)) != CAPTURE_PATTERN:
            offset = skip_tags_and_zeros(file, offset)


class Link:
    """The logical streams that play together. A chained file has several links, one after another."""

    def __init__(self, offset: int) -> None:
        self.byte_range = range(offset, offset)
        self.has_data_pages = False
        self._last_pages: dict[int, Page] = {}
        self._opus_serial_numbers: set[int] = set()

    def add_page(self, page: Page) -> None:
        if page.offset != self.byte_range.stop:
            raise create_damage_error("Ogg page", self.byte_range.stop)
        if page.flags & FIRST_PAGE_FLAG:
            if page.data.startswith(b"OpusHead", page.body_offset):
                self._opus_serial_numbers.add(page.serial_number)
        else:
            self.has_data_pages = True
            previous = self._last_pages.get(page.serial_number)
            # A capture of a live stream skips from the header pages, whose granule position is 0, to the present.
            if previous is None or (previous.granule_position and page.sequence_number > previous.sequence_number + 1):
                raise LatentmarkError(f"the file is damaged: an Ogg page is missing before byte {page.offset}")
        self._last_pages[page.serial_number] = page
        self.byte_range = range(self.byte_range.start, page.end)

    @property
    def unterminated_serial_numbers(self) -> set[int]:
        return {number for number, page in self._last_pages.items() if not page.flags & LAST_PAGE_FLAG}

    def check_terminated(self) -> None:
        """Raise if a stream has no last page. Opus is exempt, because live encoders often do not flag theirs."""
        if self.unterminated_serial_numbers - self._opus_serial_numbers:
            raise LatentmarkError(
                f"the file is truncated: its Ogg stream has no last page at byte {self.byte_range.stop}"
            )


def split_ogg(file: BinaryIO) -> list[Part]:
    """Return a part for each link of the chain."""
    links: list[Link] = []
    for page in iterate_pages(file):
        if not links or (page.flags & FIRST_PAGE_FLAG and links[-1].has_data_pages):
            links.append(Link(page.offset))
        links[-1].add_page(page)
    for link in links:
        link.check_terminated()

    file_size = get_file_size(file)
    end = links[-1].byte_range.stop
    if links[-1].unterminated_serial_numbers:
        has_valid_trailer = end == file_size
    else:
        trailer_offset = skip_tags_and_zeros(file, end)
        has_valid_trailer = trailer_offset <= file_size and is_junk(file, trailer_offset, file_size)
    if not has_valid_trailer:
        raise create_damage_error("Ogg page", end)
    return [Part([link.byte_range]) for link in links]
