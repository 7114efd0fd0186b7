"""Locates the chunks of WAV (RIFF, RIFX, RF64), Wave64, AIFF and CAF files, with the true size of their audio.

A form is one header and its chunks. A file has several forms when complete files were concatenated.

A program that writes to a pipe cannot seek back to fill in the size of the audio chunk, so that size is trusted only
if what follows it is metadata, another form or the end of the file.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import BinaryIO, Literal

from latentmark.errors import LatentmarkError
from latentmark.media import id3
from latentmark.media.binary import (
    MAX_FILLER_SIZE,
    create_damage_error,
    create_truncation_error,
    find_match,
    get_file_size,
    is_filler,
    read_at,
    read_integer,
)

MAX_FORM_HEADER_SIZE = 40
MAX_CHUNKS_PER_FORM = 10_000
MIN_ROUND_PLACEHOLDER = 10**7
# Writers subtract their header from a round number, or round it down to a multiple of the frame size.
PLACEHOLDER_TOLERANCE = 128
# SoX, GStreamer and others stay a little under the largest signed or unsigned 32-bit integer.
INTEGER_LIMIT_PLACEHOLDERS = (range(0x7EFF0000, 0x80010000), range(0xFEFF0000, 0x100010000))
MIN_OVERSTATEMENT_RATIO = 16  # of the declared size to the available size, for a placeholder that is not round
SECONDS_PER_HOUR = 3600

# Text, except for AIFF's copyright chunk and Wave64's marker and summary chunks.
CHUNK_ID_PATTERN = re.compile(rb"[0-9A-Za-z_][ -~]{3}|\(c\) |\x56\x62\xf7\xab|\xbc\x94\x5f\x92")
# The chunks that programs write after the audio. They are searched for only if the size of the audio is wrong.
TRAILING_CHUNK_PATTERN = re.compile(
    rb"LIST|list|id3 |ID3 |cue |smpl|inst|acid|bext|iXML|axml|cart|levl|PEAK|JUNK|junk|PAD |_PMX|C2PA|fact"
    rb"|NAME|AUTH|ANNO|COMT|MARK|INST|APPL|info|pakt|free"
)
OTHER_FORMAT_PATTERN = re.compile(rb"fLaC|OggS|....ftyp|\x1a\x45\xdf\xa3", re.DOTALL)
TRAILER_PATTERN = re.compile(TRAILING_CHUNK_PATTERN.pattern + b"|" + id3.TAG_PATTERN.pattern)


@dataclass(frozen=True)
class Dialect:
    """The binary layout of one family of chunked files.

    Attributes:
        name: The name of FFmpeg's demuxer.
        signature: Matches the header of a form.
        form_header_size: The number of bytes before the first chunk.
        audio_chunk_id: The first four bytes of the audio chunk's identifier.
        byte_order: Of the size fields.
        id_size: The number of bytes in an identifier.
        size_field_size: The number of bytes in a size field.
        alignment: Chunks are padded to a multiple of this many bytes.
        size_includes_header: Whether a size field counts the identifier and itself.
    """

    name: str
    signature: re.Pattern[bytes]
    form_header_size: int
    audio_chunk_id: bytes
    byte_order: Literal["little", "big"]
    id_size: int = 4
    size_field_size: int = 4
    alignment: int = 2
    size_includes_header: bool = False

    @property
    def chunk_header_size(self) -> int:
        return self.id_size + self.size_field_size

    def decode_size(self, chunk_header: bytes) -> int:
        """Return the size of the payload that chunk_header declares."""
        size = int.from_bytes(chunk_header[self.id_size : self.chunk_header_size], self.byte_order)
        return max(size - self.chunk_header_size, 0) if self.size_includes_header else size

    def encode_size(self, payload_size: int) -> bytes:
        """Return the size field for payload_size, or all ones (unknown) if it does not fit."""
        size = payload_size + self.chunk_header_size if self.size_includes_header else payload_size
        return min(size, 256**self.size_field_size - 1).to_bytes(self.size_field_size, self.byte_order)


DIALECTS = (
    Dialect("wav", re.compile(rb"(?:RIFF|RF64|BW64)....WAVE", re.DOTALL), 12, b"data", "little"),
    Dialect("wav", re.compile(rb"RIFX....WAVE", re.DOTALL), 12, b"data", "big"),
    Dialect("aiff", re.compile(rb"FORM....AIF[FC]", re.DOTALL), 12, b"SSND", "big"),
    Dialect("caf", re.compile(rb"caff\0\x01\0\0desc"), 8, b"data", "big", size_field_size=8, alignment=1),
    Dialect(
        "w64",
        re.compile(rb"riff\x2e\x91\xcf\x11"),
        40,
        b"data",
        "little",
        id_size=16,
        size_field_size=8,
        alignment=8,
        size_includes_header=True,
    ),
)


@dataclass(frozen=True)
class Chunk:
    """The location of a chunk.

    Attributes:
        id: The first four bytes of its identifier.
        offset: The offset of its payload in the file. Its header is directly before that.
        size: The size of its payload, without padding. For audio it is the true size, whatever the header declares.
    """

    id: bytes
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


@dataclass(frozen=True)
class Form:
    """One of the complete files that were concatenated; usually the only one.

    Attributes:
        offset: The offset of its header.
        end: The offset of the next form, or the size of the file.
    """

    dialect: Dialect
    offset: int
    end: int
    chunks: list[Chunk]


def find_dialect(file: BinaryIO, offset: int) -> Dialect | None:
    """Return the dialect of the form that begins at offset, if any."""
    header = read_at(file, offset, MAX_FORM_HEADER_SIZE)
    return next((dialect for dialect in DIALECTS if dialect.signature.match(header)), None)


def iterate_forms(file: BinaryIO) -> Iterator[Form]:
    """Yield the forms of file, or nothing if it has another format.

    Raises:
        LatentmarkError: A form is truncated or damaged.
    """
    offset = id3.skip_tags(file, 0)
    while dialect := find_dialect(file, offset):
        form = FormParser(file, dialect, offset).parse_form()
        yield form
        offset = form.end


def is_placeholder_size(declared_size: int, available_size: int, bytes_per_second: int = 0) -> bool:
    """Tell a size that stands for "unknown" from the true size of a file that was later truncated."""
    if any(declared_size in sizes for sizes in INTEGER_LIMIT_PLACEHOLDERS):
        return True
    if declared_size >= MIN_OVERSTATEMENT_RATIO * available_size:
        is_integer_hours = bytes_per_second > 0 and declared_size % (bytes_per_second * SECONDS_PER_HOUR) == 0
        if is_integer_hours or declared_size >= INTEGER_LIMIT_PLACEHOLDERS[0].start:
            return True
    if declared_size < MIN_ROUND_PLACEHOLDER - PLACEHOLDER_TOLERANCE:
        return False
    # A round number has one significant digit, in decimal or in hexadecimal, or counts mebibytes in that way.
    for base, unit in ((10, 1), (16, 1), (10, 2**20)):
        while unit * base <= declared_size:
            unit *= base
        if min(declared_size % unit, -declared_size % unit) <= PLACEHOLDER_TOLERANCE:
            return True
    return False


class FormParser:
    """Parses the form that begins at offset."""

    def __init__(self, file: BinaryIO, dialect: Dialect, offset: int) -> None:
        self._file = file
        self._file_size = get_file_size(file)
        self._dialect = dialect
        self._offset = offset
        header = read_at(file, offset, MAX_FORM_HEADER_SIZE)
        self._declared_end = offset + dialect.chunk_header_size + dialect.decode_size(header)
        self._rf64_audio_size = None
        if header[12:16] == b"ds64":
            self._declared_end = offset + dialect.chunk_header_size + int.from_bytes(header[20:28], "little")
            self._rf64_audio_size = int.from_bytes(header[28:36], "little")

    def parse_form(self) -> Form:
        *leading_chunks, audio = self._parse_chunks_through_audio()
        trailer = self._parse_trailer(audio) if audio.end <= self._file_size else None
        if trailer is None:
            audio = replace(audio, size=self._find_audio_end(audio, leading_chunks) - audio.offset)
            trailer = self._parse_trailer(audio)
            assert trailer is not None
        trailing_chunks, form_end = trailer
        return Form(self._dialect, self._offset, form_end, [*leading_chunks, audio, *trailing_chunks])

    def _parse_chunks_through_audio(self) -> list[Chunk]:
        """Return the chunks up to and including the audio, with their declared sizes."""
        chunks: list[Chunk] = []
        offset = self._offset + self._dialect.form_header_size
        for _ in range(MAX_CHUNKS_PER_FORM):
            chunk = self._parse_chunk(offset)
            if chunk is None:
                raise LatentmarkError("the file is truncated or damaged: it ends before its audio chunk")
            if chunk.id == self._dialect.audio_chunk_id:
                return [*chunks, chunk if self._rf64_audio_size is None else replace(chunk, size=self._rf64_audio_size)]
            chunks.append(chunk)
            offset = self._skip_padding(chunk)
        raise create_damage_error("chunk", offset)

    def _parse_chunk(self, offset: int) -> Chunk | None:
        if offset + self._dialect.chunk_header_size > self._file_size:
            return None
        header = read_at(self._file, offset, self._dialect.chunk_header_size)
        return Chunk(header[:4], offset + len(header), self._dialect.decode_size(header))

    def _is_plausible(self, chunk: Chunk) -> bool:
        """Tell a chunk from other bytes that were parsed as one."""
        if chunk.id == self._dialect.audio_chunk_id:
            return True
        return chunk.end <= self._file_size and CHUNK_ID_PATTERN.match(chunk.id) is not None

    def _skip_padding(self, chunk: Chunk) -> int:
        """Return the offset of what follows chunk. Some programs omit the padding, and some do not zero it."""
        padded_end = min(chunk.end + -chunk.size % self._dialect.alignment, self._file_size)
        if chunk.end >= padded_end:
            return chunk.end
        next_chunk = self._parse_chunk(chunk.end)
        is_unpadded = (
            (next_chunk and self._is_plausible(next_chunk))
            or find_dialect(self._file, chunk.end)
            or id3.parse_tag(self._file, chunk.end)
        )
        return chunk.end if is_unpadded else padded_end

    def _parse_trailer(self, audio: Chunk) -> tuple[list[Chunk], int] | None:
        """Return the chunks after audio and the end of the form, or None if the bytes after audio are no metadata."""
        chunks: list[Chunk] = []
        offset = self._skip_padding(audio)
        for _ in range(MAX_CHUNKS_PER_FORM):
            if offset == self._file_size or find_dialect(self._file, offset):
                return chunks, offset
            chunk = self._parse_chunk(offset)
            tag = id3.parse_tag(self._file, offset)
            if chunk and self._is_plausible(chunk) and not (tag and tag.kind == "id3v1"):
                if chunk.end > self._file_size:
                    raise create_truncation_error("audio chunk", chunk.end, self._file_size)
                chunks.append(chunk)
                offset = self._skip_padding(chunk)
            elif tag and tag.end <= self._file_size:
                offset = tag.end
            else:
                break
        search_end = min(offset + MAX_FILLER_SIZE + 1, self._file_size)
        form_end = find_match(self._file, self._dialect.signature, offset, search_end)
        # After a placeholder such as 0 or 36, zeros are digital silence and not padding.
        if form_end - offset <= audio.size and is_filler(self._file, offset, form_end):
            return chunks, form_end
        return None

    def _find_audio_end(self, audio: Chunk, leading_chunks: list[Chunk]) -> int:
        """Return the true end of an audio chunk whose declared size is wrong."""
        form_end = find_match(self._file, self._dialect.signature, audio.offset, self._file_size)
        if audio.end > form_end:
            is_form_complete = self._declared_end == form_end
            bytes_per_second = self._read_bytes_per_second(leading_chunks)
            if not is_form_complete and not is_placeholder_size(audio.size, form_end - audio.offset, bytes_per_second):
                raise create_truncation_error("audio chunk", audio.end, form_end)
        else:
            self._check_audio_continues(self._skip_padding(audio))

        for end in id3.find_trailer_candidates(self._file, TRAILER_PATTERN, audio.offset, form_end):
            trailer = self._parse_trailer(replace(audio, size=end - audio.offset))
            if trailer is not None and trailer[1] == form_end:
                return end
        return form_end

    def _read_bytes_per_second(self, chunks: list[Chunk]) -> int:
        """Return the byte rate in a WAV file's format chunk, or 0 for another format."""
        for chunk in chunks:
            if chunk.id == b"fmt ":
                return read_integer(self._file, chunk.offset + 8, 4, self._dialect.byte_order)
        return 0

    def _check_audio_continues(self, offset: int) -> None:
        """Raise if the bytes at offset, the declared end of the audio, are recognizably not samples."""
        header = read_at(self._file, offset, MAX_FORM_HEADER_SIZE)
        if TRAILING_CHUNK_PATTERN.match(header) or id3.ID3V2_PATTERN.match(header):
            raise LatentmarkError(f"the file is truncated or damaged after the metadata that begins at byte {offset}")
        if OTHER_FORMAT_PATTERN.match(header):
            raise LatentmarkError(f"the file is a concatenation with a file of another format at byte {offset}")
