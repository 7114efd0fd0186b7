"""Replaces the comment header of an Ogg Vorbis, Opus or FLAC stream, which holds its tags, pictures and chapters."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import BinaryIO

from latentmark.media.framing.ogg import (
    CAPTURE_PATTERN,
    CHECKSUM_FIELD,
    FIRST_PAGE_FLAG,
    PAGE_HEADER,
    Page,
    compute_page_checksum,
    iterate_pages,
)
from latentmark.media.metadata import flac
from latentmark.media.metadata.splice import replace_range, write_at

MAX_SEGMENT_SIZE = 255
MAX_SEGMENTS_PER_PAGE = 255
CONTINUED_PACKET_FLAG = 1
NO_PACKET_ENDS = -1  # the granule position of a page on which no packet ends
SEQUENCE_NUMBER_FIELD = slice(18, 22)

VORBIS = b"\x01vorbis"
OPUS = b"OpusHead"
FLAC = b"\x7fFLAC"
SPEEX = b"Speex   "
# By the signature of each codec's first packet: what precedes the comments in its second packet.
COMMENT_PREFIXES = {VORBIS: b"\x03vorbis", OPUS: b"OpusTags", FLAC: b"\x04\0\0\0", SPEEX: b""}
NUM_HEADER_PACKETS = {VORBIS: 3, OPUS: 2, SPEEX: 2}
VORBIS_FRAMING_BIT = b"\x01"
OPUS_INPUT_SAMPLE_RATE_FIELD = slice(12, 16)
FLAC_NUM_HEADERS_FIELD = slice(7, 9)
# The tags that FFmpeg renames when it reads Vorbis comments.
VORBIS_COMMENT_KEYS = {"album_artist": "ALBUMARTIST", "track": "TRACKNUMBER", "disc": "DISCNUMBER"}


@dataclass
class StreamHeaders:
    """The header packets of an audio stream, and the pages that hold them."""

    codec: bytes
    packets: list[bytes]
    pages: list[Page]


def copy_ogg_comments(source: BinaryIO, output: BinaryIO) -> None:
    """Replace the comments of the audio stream of output by those of source, whose codec may be another."""
    source_headers = _read_headers(source)
    headers = _read_headers(output)
    assert headers is not None
    if source_headers is None:
        return
    if source_headers.codec != headers.codec:
        headers.packets[1] = _create_comment_packet(headers.codec, _extract_comments(source_headers))
    elif headers.codec == FLAC:
        blocks = flac.set_last_block_flags(flac.remove_stale_blocks(source_headers.packets[1:]))
        first_packet = _replace_field(headers.packets[0], FLAC_NUM_HEADERS_FIELD, len(blocks).to_bytes(2, "big"))
        headers.packets = [first_packet, *blocks]
    else:
        headers.packets[1] = source_headers.packets[1]
    if source_headers.codec == headers.codec == OPUS:  # libsndfile and opusdec decode at this rate
        input_sample_rate = source_headers.packets[0][OPUS_INPUT_SAMPLE_RATE_FIELD]
        headers.packets[0] = _replace_field(headers.packets[0], OPUS_INPUT_SAMPLE_RATE_FIELD, input_sample_rate)
    _write_headers(output, headers)


def write_ogg_comments(output: BinaryIO, tags: Mapping[str, str]) -> None:
    """Replace the comments of the audio stream of output by tags, whose keys are FFmpeg's."""
    headers = _read_headers(output)
    assert headers is not None
    old_comments = _extract_comments(headers)
    vendor = old_comments[: _skip_string(old_comments, 0)]
    fields = [f"{VORBIS_COMMENT_KEYS.get(key.lower(), key.upper())}={value}".encode() for key, value in tags.items()]
    strings = b"".join(len(field).to_bytes(4, "little") + field for field in fields)
    headers.packets[1] = _create_comment_packet(headers.codec, vendor + len(fields).to_bytes(4, "little") + strings)
    _write_headers(output, headers)


def _read_headers(file: BinaryIO) -> StreamHeaders | None:
    """Return the headers of the first audio stream, or None if its codec is unknown."""
    for first_page in takewhile(lambda page: page.flags & FIRST_PAGE_FLAG, iterate_pages(file)):
        for codec in COMMENT_PREFIXES:
            if first_page.data.startswith(codec, first_page.body_offset):
                return _read_stream_headers(file, codec, first_page.serial_number)
    return None


def _read_stream_headers(file: BinaryIO, codec: bytes, serial_number: int) -> StreamHeaders | None:
    headers = StreamHeaders(codec, [], [])
    packet = bytearray()
    for page in iterate_pages(file):
        if page.serial_number != serial_number:
            continue
        headers.pages.append(page)
        offset = page.body_offset
        for segment_size in page.data[PAGE_HEADER.size : page.body_offset]:
            packet += page.data[offset : offset + segment_size]
            offset += segment_size
            if segment_size < MAX_SEGMENT_SIZE:
                headers.packets.append(bytes(packet))
                is_last_flac_block = codec == FLAC and packet[:1] >= bytes([flac.LAST_BLOCK_FLAG])
                if is_last_flac_block or len(headers.packets) == NUM_HEADER_PACKETS.get(codec):
                    return headers
                packet.clear()
    return None


def _extract_comments(headers: StreamHeaders) -> bytes:
    """Return the vendor string and the comments, without what the codec puts before and after them."""
    data = headers.packets[1][len(COMMENT_PREFIXES[headers.codec]) :]
    count_offset = _skip_string(data, 0)
    offset = count_offset + 4
    num_comments = int.from_bytes(data[count_offset:offset], "little")
    for _ in range(min(num_comments, len(data))):
        offset = _skip_string(data, offset)
    return data[:offset]


def _skip_string(data: bytes, offset: int) -> int:
    """Return the offset after the length-prefixed string at offset."""
    return offset + 4 + int.from_bytes(data[offset : offset + 4], "little")


def _create_comment_packet(codec: bytes, comments: bytes) -> bytes:
    if codec == FLAC:
        block_type = COMMENT_PREFIXES[FLAC][0] | flac.LAST_BLOCK_FLAG
        return bytes([block_type]) + len(comments).to_bytes(3, "big") + comments
    return COMMENT_PREFIXES[codec] + comments + (VORBIS_FRAMING_BIT if codec == VORBIS else b"")


def _write_headers(file: BinaryIO, headers: StreamHeaders) -> None:
    """Replace headers.pages, which the muxer ended with the last header packet, by pages of headers.packets."""
    first_page, *old_pages = headers.pages
    first_packet, *packets = headers.packets
    write_at(file, first_page.offset, _set_checksum(first_page.data[: first_page.body_offset] + first_packet))
    new_pages = list(_paginate(packets, first_page.serial_number, first_page.sequence_number + 1))
    if sequence_shift := len(new_pages) - len(old_pages):
        for page in iterate_pages(file):
            if page.serial_number == first_page.serial_number and page.offset >= old_pages[-1].end:
                sequence_number = (page.sequence_number + sequence_shift).to_bytes(4, "little")
                renumbered_page = _replace_field(page.data, SEQUENCE_NUMBER_FIELD, sequence_number)
                write_at(file, page.offset, _set_checksum(renumbered_page))
    replace_range(file, old_pages[0].offset, old_pages[-1].end, b"".join(new_pages))


def _paginate(packets: list[bytes], serial_number: int, first_sequence_number: int) -> Iterator[bytes]:
    """Yield the pages that hold header packets."""
    # A packet ends with a segment that is not full, and so may end with an empty one.
    segments = [
        packet[offset : offset + MAX_SEGMENT_SIZE]
        for packet in packets
        for offset in range(0, len(packet) + 1, MAX_SEGMENT_SIZE)
    ]
    flags = 0
    for sequence_number, start in enumerate(range(0, len(segments), MAX_SEGMENTS_PER_PAGE), first_sequence_number):
        page_segments = segments[start : start + MAX_SEGMENTS_PER_PAGE]
        segment_sizes = bytes(map(len, page_segments))
        granule_position = 0 if min(segment_sizes) < MAX_SEGMENT_SIZE else NO_PACKET_ENDS
        header = PAGE_HEADER.pack(
            CAPTURE_PATTERN, flags, granule_position, serial_number, sequence_number, 0, len(segment_sizes)
        )
        yield _set_checksum(header + segment_sizes + b"".join(page_segments))
        flags = CONTINUED_PACKET_FLAG if segment_sizes[-1] == MAX_SEGMENT_SIZE else 0


def _set_checksum(page: bytes) -> bytes:
    return _replace_field(page, CHECKSUM_FIELD, compute_page_checksum(page).to_bytes(4, "little"))


def _replace_field(data: bytes, field: slice, value: bytes) -> bytes:
    return data[: field.start] + value + data[field.stop :]
