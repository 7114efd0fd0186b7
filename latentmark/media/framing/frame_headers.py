"""Parses the frame headers of MPEG audio (MP3, MP2), ADTS AAC and AC-3."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

FRAME_PREFIX_SIZE = 56  # covers the header, the side information and the counts of a Xing or VBRI header
SYNC_PATTERN = re.compile(rb"\xff(?=[\xe0-\xff])|\x0b\x77")  # MPEG audio and ADTS, or AC-3

MPEG_HEADER_SIZE = 4
MPEG_CRC_SIZE = 2
MPEG1_SAMPLE_RATES = (44100, 48000, 32000)
SAMPLE_RATE_DIVISORS = {0b11: 1, 0b10: 2, 0b00: 4}  # by version: MPEG-1, MPEG-2, MPEG-2.5
BITRATES_KBPS = {  # by (is_mpeg1, layer), for the bitrate indices 1 to 14
    (True, 1): (32, 64, 96, 128, 160, 192, 224, 256, 288, 320, 352, 384, 416, 448),
    (True, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 1): (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    (False, 2): (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
    (False, 3): (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}
SIDE_INFO_SIZES = {(True, True): 17, (True, False): 32, (False, True): 9, (False, False): 17}  # (is_mpeg1, is_mono)
XING_HAS_FRAME_COUNT = 1
XING_HAS_BYTE_COUNT = 2
VBRI_OFFSET = 36

ADTS_HEADER_SIZE = 7
ADTS_SAMPLES_PER_BLOCK = 1024
ADTS_SAMPLE_RATES = (96000, 88200, 64000, 48000, 44100, 32000, 24000, 22050, 16000, 12000, 11025, 8000, 7350)

AC3_HEADER_SIZE = 6
AC3_MAX_BITSTREAM_ID = 10  # larger ones are E-AC-3
AC3_SAMPLES_PER_BLOCK = 256
AC3_SAMPLES_PER_FRAME = 1536
AC3_SAMPLE_RATES = (48000, 44100, 32000)
AC3_BITRATES_KBPS = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 448, 512, 576, 640)
EAC3_BLOCK_COUNTS = (1, 2, 3, 6)


class FrameHeader(NamedTuple):
    """The header of a frame.

    Attributes:
        size: The number of bytes in the frame.
        side_info_size: The size of the side information of MPEG layer III, or 0 for another codec.
    """

    size: int
    duration_seconds: float
    side_info_size: int = 0


class StreamLength(NamedTuple):
    """What a Xing, Info or VBRI frame declares about the stream that it begins. A count of 0 is unknown."""

    num_frames: int
    num_bytes: int


HeaderParser = Callable[[bytes], FrameHeader | None]


def parse_mpeg_header(frame: bytes) -> FrameHeader | None:
    """Return the header at the start of frame (ISO/IEC 11172-3), or None if it is invalid."""
    return decode_mpeg_header(frame[:MPEG_HEADER_SIZE])


@functools.lru_cache(maxsize=1024)  # a stream has few distinct headers
def decode_mpeg_header(header: bytes) -> FrameHeader | None:
    if len(header) < MPEG_HEADER_SIZE or header[0] != 0xFF or header[1] < 0xE0:
        return None
    version = header[1] >> 3 & 0b11
    layer = 4 - (header[1] >> 1 & 0b11)
    bitrate_index = header[2] >> 4
    sample_rate_index = header[2] >> 2 & 0b11
    num_padding_slots = header[2] >> 1 & 1
    is_mono = header[3] >> 6 == 0b11
    if version not in SAMPLE_RATE_DIVISORS or layer > 3 or not 1 <= bitrate_index <= 14 or sample_rate_index > 2:
        return None

    is_mpeg1 = version == 0b11
    sample_rate = MPEG1_SAMPLE_RATES[sample_rate_index] // SAMPLE_RATE_DIVISORS[version]
    bitrate = 1000 * BITRATES_KBPS[is_mpeg1, layer][bitrate_index - 1]
    num_samples = {1: 384, 2: 1152, 3: 1152 if is_mpeg1 else 576}[layer]
    slot_size = 4 if layer == 1 else 1
    num_slots = num_samples * bitrate // (8 * slot_size * sample_rate) + num_padding_slots
    side_info_size = SIDE_INFO_SIZES[is_mpeg1, is_mono] if layer == 3 else 0
    return FrameHeader(num_slots * slot_size, num_samples / sample_rate, side_info_size)


def parse_adts_header(frame: bytes) -> FrameHeader | None:
    """Return the header at the start of frame (ISO/IEC 13818-7), or None if it is invalid."""
    if len(frame) < ADTS_HEADER_SIZE or frame[0] != 0xFF or frame[1] & 0xF6 != 0xF0:
        return None
    sample_rate_index = frame[2] >> 2 & 0xF
    size = int.from_bytes(frame[3:6], "big") >> 5 & 0x1FFF
    num_blocks = (frame[6] & 0b11) + 1
    if sample_rate_index >= len(ADTS_SAMPLE_RATES) or size < ADTS_HEADER_SIZE:
        return None
    return FrameHeader(size, num_blocks * ADTS_SAMPLES_PER_BLOCK / ADTS_SAMPLE_RATES[sample_rate_index])


def parse_ac3_header(frame: bytes) -> FrameHeader | None:
    """Return the header of the AC-3 or E-AC-3 frame at the start of frame (ATSC A/52), or None if it is invalid."""
    if len(frame) < AC3_HEADER_SIZE or not frame.startswith(b"\x0b\x77") or frame[4] >> 6 >= len(AC3_SAMPLE_RATES):
        return None
    sample_rate = AC3_SAMPLE_RATES[frame[4] >> 6]
    if frame[5] >> 3 > AC3_MAX_BITSTREAM_ID:
        num_words = (int.from_bytes(frame[2:4], "big") & 0x7FF) + 1
        extends_previous_frame = frame[2] >> 6 == 1 or frame[2] >> 3 & 0b111 > 0  # a dependent or further substream
        num_blocks = 0 if extends_previous_frame else EAC3_BLOCK_COUNTS[frame[4] >> 4 & 0b11]
        return FrameHeader(2 * num_words, num_blocks * AC3_SAMPLES_PER_BLOCK / sample_rate)
    bitrate_index, is_padded = divmod(frame[4] & 0x3F, 2)
    if bitrate_index >= len(AC3_BITRATES_KBPS):
        return None
    num_words, remainder = divmod(1000 * AC3_BITRATES_KBPS[bitrate_index] * AC3_SAMPLES_PER_FRAME, 16 * sample_rate)
    if remainder and is_padded:
        num_words += 1
    return FrameHeader(2 * num_words, AC3_SAMPLES_PER_FRAME / sample_rate)


def parse_stream_length(frame: bytes, header: FrameHeader) -> StreamLength | None:
    """Return the counts in a Xing, Info or VBRI frame, or None if frame is audio."""
    if not header.side_info_size:
        return None
    xing_offset = MPEG_HEADER_SIZE + header.side_info_size
    if frame.startswith((b"Xing\0\0\0", b"Info\0\0\0"), xing_offset):
        flags, num_frames, num_bytes = (int.from_bytes(frame[xing_offset + i :][:4], "big") for i in (4, 8, 12))
        if not flags & XING_HAS_FRAME_COUNT:
            return StreamLength(0, 0)
        return StreamLength(num_frames, num_bytes if flags & XING_HAS_BYTE_COUNT else 0)
    if frame.startswith(b"VBRI\0\1", VBRI_OFFSET):
        num_bytes, num_frames = (int.from_bytes(frame[VBRI_OFFSET + i :][:4], "big") for i in (10, 14))
        return StreamLength(num_frames, num_bytes)
    return None


def uses_bit_reservoir(frame: bytes, header: FrameHeader) -> bool:
    """Test whether frame needs bytes of earlier frames, which the first frame of a stream never does."""
    has_crc = not frame[1] & 1
    side_info_offset = MPEG_HEADER_SIZE + (MPEG_CRC_SIZE if has_crc else 0)
    return header.side_info_size > 0 and frame[side_info_offset : side_info_offset + 1] != b"\0"
