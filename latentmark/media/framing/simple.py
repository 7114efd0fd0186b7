"""Splits the formats in which a long signature marks the start of each concatenated file, and checks their sizes."""

import itertools
import re
from typing import BinaryIO

from latentmark.media import id3
from latentmark.media.binary import (
    create_damage_error,
    create_truncation_error,
    get_file_size,
    iterate_matches,
    read_at,
    read_integer,
)
from latentmark.media.framing.parts import Part, is_junk, skip_tags_and_zeros
from latentmark.media.riff import CHUNK_ID_PATTERN, is_placeholder_size

FLAC_SIGNATURE = re.compile(rb"fLaC[\x00\x80]\0\0\x22")
AU_SIGNATURE = re.compile(rb"\.snd\0\0.{6}\0\0\0[\x01-\x1b]", re.DOTALL)
AMR_SIGNATURE = re.compile(rb"#!AMR(?:-WB)?\n")
ASF_SIGNATURE = re.compile(re.escape(bytes.fromhex("3026B2758E66CF11A6D900AA0062CE6C")))
AVI_SIGNATURE = re.compile(rb"RIFF....AVI LIST", re.DOTALL)
FLV_SIGNATURE = re.compile(rb"FLV\x01[\x01\x04\x05]\0\0\0\x09")

ASF_GUID_SIZE = 16
AVI_CHUNK_HEADER_SIZE = 8
AVI_LIST_HEADER_SIZE = 12
FLV_HEADER_SIZE = 13
FLV_TAG_HEADER_SIZE = 11
FLV_TAG_FOOTER_SIZE = 4
FLV_TAG_TYPES = (b"\x08", b"\x09", b"\x12")  # audio, video, script
TRANSPORT_SYNC_BYTE = b"G"
TRANSPORT_PACKET_LAYOUTS = ((188, 0), (192, 4), (204, 0))  # the size of a packet, and the offset of its sync byte
NUM_TRANSPORT_PACKETS_PER_READ = 4096


def split_at_signature(file: BinaryIO, signature: re.Pattern[bytes]) -> list[range]:
    """Return the byte ranges that each begin with signature."""
    file_size = get_file_size(file)
    offsets = iterate_matches(file, signature, id3.skip_tags(file, 0), file_size)
    return [range(start, end) for start, end in itertools.pairwise([*offsets, file_size])]


def split_flac(file: BinaryIO) -> list[Part]:
    """The first part keeps a leading ID3 tag, which FFmpeg reads. The decoder verifies the frames."""
    first_range, *other_ranges = split_at_signature(file, FLAC_SIGNATURE)
    return [Part([byte_range]) for byte_range in (range(first_range.stop), *other_ranges)]


def split_amr(file: BinaryIO) -> list[Part]:
    return [Part([byte_range]) for byte_range in split_at_signature(file, AMR_SIGNATURE)]


def split_au(file: BinaryIO) -> list[Part]:
    """FFmpeg ignores the size in an AU header, so it would accept a truncated file and decode a trailing tag."""
    parts = []
    for byte_range in split_at_signature(file, AU_SIGNATURE):
        audio_offset = byte_range.start + read_integer(file, byte_range.start + 4, 4, "big")
        audio_size = read_integer(file, byte_range.start + 8, 4, "big")
        end = audio_offset + audio_size
        if end > byte_range.stop and not is_placeholder_size(audio_size, byte_range.stop - audio_offset):
            raise create_truncation_error("audio", end, byte_range.stop)
        has_trailer = audio_size > 0 and end < byte_range.stop and skip_tags_and_zeros(file, end) == byte_range.stop
        parts.append(Part([range(byte_range.start, end) if has_trailer else byte_range]))
    return parts


def split_asf(file: BinaryIO) -> list[Part]:
    """Check the size of the data object, which follows the header object."""
    byte_ranges = split_at_signature(file, ASF_SIGNATURE)
    for byte_range in byte_ranges:
        end = byte_range.start
        for object_name in ("ASF header", "ASF data"):
            end += read_integer(file, end + ASF_GUID_SIZE, 8, "little")
            if end > byte_range.stop:
                raise create_truncation_error(object_name, end, byte_range.stop)
    return [Part([byte_range]) for byte_range in byte_ranges]


def split_avi(file: BinaryIO) -> list[Part]:
    """Check every chunk. AVI has no timestamps, so nothing else shows that FFmpeg skipped a damaged one."""
    byte_ranges = split_at_signature(file, AVI_SIGNATURE)
    for byte_range in byte_ranges:
        offset = byte_range.start
        declared_end = offset
        while offset < byte_range.stop and CHUNK_ID_PATTERN.match(chunk_id := read_at(file, offset, 4)):
            size = read_integer(file, offset + 4, 4, "little")
            end = offset + AVI_CHUNK_HEADER_SIZE + size
            is_list = chunk_id in (b"RIFF", b"LIST")
            if not (is_list and is_placeholder_size(size, len(byte_range))):
                declared_end = max(declared_end, end)
            offset = offset + AVI_LIST_HEADER_SIZE if is_list else end + size % 2
            if offset >= declared_end:
                offset = id3.skip_tags(file, offset)
        if declared_end > byte_range.stop:
            raise create_truncation_error("AVI chunk", declared_end, byte_range.stop)
        if offset < declared_end or not is_junk(file, min(offset, byte_range.stop), byte_range.stop):
            raise create_damage_error("AVI chunk", offset)
    return [Part([byte_range]) for byte_range in byte_ranges]


def split_flv(file: BinaryIO) -> list[Part]:
    """Check that the tags, which are FLV's packets, follow each other to the end."""
    byte_ranges = split_at_signature(file, FLV_SIGNATURE)
    for byte_range in byte_ranges:
        offset = byte_range.start + FLV_HEADER_SIZE
        while offset < byte_range.stop and read_at(file, offset, 1) in FLV_TAG_TYPES:
            offset += FLV_TAG_HEADER_SIZE + read_integer(file, offset + 1, 3, "big") + FLV_TAG_FOOTER_SIZE
        if offset > byte_range.stop:
            raise create_truncation_error("last FLV tag", offset, byte_range.stop)
        if offset < byte_range.stop:
            raise create_damage_error("FLV tag", offset)
    return [Part([byte_range]) for byte_range in byte_ranges]


def check_transport_stream(file: BinaryIO) -> None:
    """Check that an MPEG transport stream consists of complete packets, each with its sync byte."""
    file_size = get_file_size(file)
    valid_ends = []
    for packet_size, sync_offset in TRANSPORT_PACKET_LAYOUTS:
        offset = id3.skip_tags(file, 0)
        num_packets = NUM_TRANSPORT_PACKETS_PER_READ
        while num_packets == NUM_TRANSPORT_PACKETS_PER_READ:
            sync_bytes = read_at(file, offset, num_packets * packet_size)[sync_offset::packet_size]
            num_packets = len(sync_bytes) - len(sync_bytes.lstrip(TRANSPORT_SYNC_BYTE))
            offset += num_packets * packet_size
        if offset == file_size:
            return
        valid_ends.append(offset)
    raise create_damage_error("transport packet", min(max(valid_ends), file_size))
