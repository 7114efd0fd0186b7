"""Splits MP3, MP2, ADTS AAC and AC-3 files into streams of frames, without their tags and padding."""

from dataclasses import dataclass
from typing import BinaryIO

from latentmark.errors import LatentmarkError
from latentmark.media import id3
from latentmark.media.binary import (
    create_damage_error,
    create_truncation_error,
    get_file_size,
    is_filler,
    iterate_matches,
    read_at,
)
from latentmark.media.framing.frame_headers import (
    FRAME_PREFIX_SIZE,
    SYNC_PATTERN,
    FrameHeader,
    HeaderParser,
    StreamLength,
    parse_stream_length,
    uses_bit_reservoir,
)
from latentmark.media.framing.parts import Part, is_junk

NUM_FRAMES_TO_SYNCHRONIZE = 3


@dataclass
class FrameStream:
    """The frames that one run of an encoder wrote."""

    declared_length: StreamLength | None
    byte_ranges: list[range]
    num_frames: int = 0
    num_bytes: int = 0
    duration_seconds: float = 0.0

    def add_frame(self, offset: int, header: FrameHeader) -> None:
        is_contiguous = self.byte_ranges and self.byte_ranges[-1].stop == offset
        start = self.byte_ranges.pop().start if is_contiguous else offset
        self.byte_ranges.append(range(start, offset + header.size))
        is_length_frame = self.declared_length is not None and self.num_bytes == 0
        self.num_bytes += header.size
        if not is_length_frame:
            self.num_frames += 1
            self.duration_seconds += header.duration_seconds

    @property
    def num_declared_frames(self) -> int:
        return self.declared_length.num_frames if self.declared_length else 0

    @property
    def is_complete(self) -> bool:
        """Whether the stream is known to have all its frames. Some encoders count the Xing frame among them."""
        if not self.declared_length or not self.declared_length.num_frames:
            return False
        num_missing_frames = self.declared_length.num_frames - self.num_frames
        return num_missing_frames <= 0 or (num_missing_frames == 1 and self.num_bytes == self.declared_length.num_bytes)


class FrameScanner:
    """Follows the frames of a file from its first byte to its last."""

    def __init__(self, file: BinaryIO, parse_header: HeaderParser) -> None:
        self._file = file
        self._file_size = get_file_size(file)
        self._parse_header = parse_header
        self._streams: list[FrameStream] = []

    def split_streams(self) -> list[Part]:
        """Return a part for each stream that declares its length, and for the frames between those.

        Each such stream has its own encoder delay and padding, which FFmpeg trims only at the ends of a file.
        """
        offset = 0
        while offset < self._file_size:
            frame = read_at(self._file, offset, FRAME_PREFIX_SIZE)
            if header := self._parse_header(frame):
                self._add_frame(offset, frame, header)
                offset += header.size
            else:
                offset = self._skip_to_frame(offset)
        if offset > self._file_size:
            raise create_truncation_error("last frame or tag", offset, self._file_size)

        for stream in self._streams:
            if stream.num_declared_frames and not stream.is_complete:
                raise LatentmarkError(
                    f"the file is truncated or damaged: it has {stream.num_frames} of the "
                    f"{stream.num_declared_frames} frames that its header declares"
                )
        return [Part(stream.byte_ranges, stream.duration_seconds) for stream in self._streams if stream.num_frames]

    def _add_frame(self, offset: int, frame: bytes, header: FrameHeader) -> None:
        declared_length = parse_stream_length(frame, header)
        if (
            declared_length is not None
            or not self._streams
            or (self._streams[-1].is_complete and not uses_bit_reservoir(frame, header))
        ):
            self._streams.append(FrameStream(declared_length, []))
        self._streams[-1].add_frame(offset, header)

    def _skip_to_frame(self, start: int) -> int:
        """Return the offset of the next frame or tag, or the end of the file. Raise if audio may be lost before it."""
        tags_end = id3.skip_tags(self._file, start)
        if tags_end > start:
            return tags_end
        padding_end = id3.skip_zeros(self._file, start)
        if padding_end == self._file_size or id3.parse_tag(self._file, padding_end):
            return padding_end

        # Other bytes are harmless only outside the streams, and a stream's ends are certain only if it declares them.
        offset = self._find_frame(padding_end)
        frame = read_at(self._file, offset, FRAME_PREFIX_SIZE)
        header = self._parse_header(frame)
        is_between_streams = not self._streams or self._streams[-1].is_complete
        if header is None:  # the end of the file
            is_harmless = is_between_streams or is_filler(self._file, padding_end, offset)
        elif offset == padding_end and is_between_streams:
            is_harmless = not uses_bit_reservoir(frame, header)
        else:
            starts_stream = parse_stream_length(frame, header) is not None
            is_harmless = starts_stream and (is_between_streams or offset == padding_end)
        if not is_harmless or not is_junk(self._file, padding_end, offset):
            raise create_damage_error("audio frame", start)
        return offset

    def _find_frame(self, start: int) -> int:
        """Return the offset of the next run of frames, or the end of the file. A single header can be chance."""
        for candidate in iterate_matches(self._file, SYNC_PATTERN, start, self._file_size):
            offset = candidate
            for _ in range(NUM_FRAMES_TO_SYNCHRONIZE):
                header = self._parse_header(read_at(self._file, offset, FRAME_PREFIX_SIZE))
                if header is None:
                    break
                offset += header.size
            if header is not None or offset == self._file_size:
                return candidate
        return self._file_size
