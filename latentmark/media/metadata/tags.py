"""Copies the ID3, APE and Lyrics3 tags that precede and follow a file's audio."""

import re
from collections.abc import Iterable
from typing import BinaryIO

from latentmark.media import id3
from latentmark.media.binary import get_file_size, read_at
from latentmark.media.metadata.splice import replace_range

UNSYNCHRONIZATION_FLAG = 0x80
EXTENDED_HEADER_FLAG = 0x40
FRAME_ID_PATTERN = re.compile(rb"[A-Z0-9]{3,4}")
# Seek tables, the audio's size and encryption, and signatures. ID3v2.2 has identifiers of three characters.
STALE_FRAME_IDS = frozenset(b"ASPI MLLT MLL SEEK TSIZ TSI AENC CRA SIGN".split())
# Frames that are stale if their description has this text: iTunes' gapless information, and a C2PA signature.
STALE_DESCRIPTIONS = {b"COMM": b"iTunSMPB", b"COM": b"iTunSMPB", b"TXXX": b"iTunSMPB", b"GEOB": b"c2pa"}
MAX_DESCRIPTION_SIZE = 48
CHAPTER_TIMES_SIZE = 8
UNUSED_CHAPTER_OFFSETS = b"\xff" * 8


def copy_surrounding_tags(source: BinaryIO, output: BinaryIO) -> None:
    """Replace the tags at both ends of output by those of source."""
    output_size = get_file_size(output)
    # The only tag that FFmpeg appends is an APE tag, to WavPack.
    has_ape_tag = id3.APE_PATTERN.match(read_at(output, max(output_size - id3.APE_HEADER_SIZE, 0), id3.APE_HEADER_SIZE))
    audio_end = id3.find_trailing_tags(output)[0].offset if has_ape_tag else output_size
    replace_range(output, audio_end, output_size, read_tags(source, id3.find_trailing_tags(source)))
    replace_range(output, 0, id3.skip_tags(output, 0), read_tags(source, id3.find_leading_tags(source)))


def read_tags(file: BinaryIO, tags: Iterable[id3.TagBlock]) -> bytes:
    """Return the concatenated tags, without their stale ID3v2 frames."""
    return b"".join(remove_stale_frames(read_at(file, tag.offset, tag.size)) for tag in tags)


def remove_stale_frames(tag: bytes) -> bytes:
    """Return an ID3v2 tag without the frames that new audio makes false. Any other tag is returned unchanged."""
    if not id3.ID3V2_PATTERN.match(tag):
        return tag
    version = tag[3]
    flags = tag[5]
    body = tag[id3.ID3V2_HEADER_SIZE :][: _decode_synchsafe(tag[6 : id3.ID3V2_HEADER_SIZE])]
    if version < 4 and flags & UNSYNCHRONIZATION_FLAG:  # before version 4, frame sizes exclude the inserted zeros
        body = body.replace(b"\xff\x00", b"\xff")
        flags &= ~UNSYNCHRONIZATION_FLAG
    if version > 2 and flags & EXTENDED_HEADER_FLAG:  # it holds a checksum of the frames
        extended_header_size = _decode_synchsafe(body[:4]) + (4 if version == 3 else 0)
        body = body[extended_header_size:]

    new_body = _filter_frames(body, version)
    if new_body == body:
        return tag
    flags &= ~(EXTENDED_HEADER_FLAG | id3.ID3V2_FOOTER_FLAG)
    return tag[:5] + bytes([flags]) + _encode_synchsafe(len(new_body)) + new_body


def _filter_frames(body: bytes, version: int) -> bytes:
    """Return body without its stale frames. Padding, and anything after a malformed frame, is kept."""
    id_size = 3 if version == 2 else 4
    header_size = 6 if version == 2 else 10
    frames = []
    offset = 0
    while FRAME_ID_PATTERN.fullmatch(frame_id := body[offset : offset + id_size]):
        size_field = body[offset + id_size : offset + 2 * id_size]
        payload_size = _decode_synchsafe(size_field) if version == 4 else int.from_bytes(size_field, "big")
        header = body[offset : offset + header_size]
        payload = body[offset + header_size : offset + header_size + payload_size]
        offset += header_size + payload_size
        if frame_id == b"CHAP" and header.endswith(b"\0"):  # with a format flag, the payload is transformed
            payload = _clear_chapter_offsets(payload)
        if not _is_stale_frame(frame_id, payload):
            frames.append(header + payload)
    return b"".join(frames) + body[offset:]


def _is_stale_frame(frame_id: bytes, payload: bytes) -> bool:
    if frame_id in STALE_DESCRIPTIONS:
        description = payload[:MAX_DESCRIPTION_SIZE].replace(b"\0", b"")  # the same in UTF-16
        return STALE_DESCRIPTIONS[frame_id] in description
    return frame_id in STALE_FRAME_IDS


def _clear_chapter_offsets(payload: bytes) -> bytes:
    """Mark a CHAP frame's byte offsets as unused, so that players seek to its times."""
    start = payload.find(b"\0") + 1 + CHAPTER_TIMES_SIZE
    end = start + len(UNUSED_CHAPTER_OFFSETS)
    if end > len(payload):
        return payload
    return payload[:start] + UNUSED_CHAPTER_OFFSETS + payload[end:]


def _decode_synchsafe(field: bytes) -> int:
    """Decode a big-endian integer with 7 bits in each byte."""
    return sum(byte << (7 * index) for index, byte in enumerate(reversed(field)))


def _encode_synchsafe(value: int) -> bytes:
    return bytes(value >> shift & 0x7F for shift in (21, 14, 7, 0))
