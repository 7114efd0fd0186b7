"""Splits WAV, Wave64, AIFF and CAF files into parts whose headers are correct."""

from typing import BinaryIO

from latentmark.errors import LatentmarkError
from latentmark.media.binary import Splice, read_at, read_integer
from latentmark.media.framing.parts import Part
from latentmark.media.riff import Chunk, Form, iterate_forms

MAX_AIFF_SIZE = 2**32 - 1
AIFF_FRAME_COUNT_FIELD = slice(2, 6)  # in the COMM chunk
# These repeat the size of the audio, and are wrong whenever its chunk's header is.
REDUNDANT_CHUNK_IDS = (b"ds64", b"fact")
BITS_PER_SAMPLE_OFFSET = 14  # in the format chunk


def split_chunked(file: BinaryIO) -> list[Part]:
    """Return a part for each form that has audio, or for the first if none has."""
    forms = list(iterate_forms(file))
    nonempty_forms = [form for form in forms if any(chunk.size for chunk in get_audio_chunks(form))]
    return [
        Part(rebuild_form(file, form), format_name=get_format_name(file, form)) for form in nonempty_forms or forms[:1]
    ]


def get_audio_chunks(form: Form) -> list[Chunk]:
    return [chunk for chunk in form.chunks if chunk.id == form.dialect.audio_chunk_id]


def get_format_name(file: BinaryIO, form: Form) -> str:
    """Return Part.format_name. FFmpeg reads RIFX as little-endian, which can be overridden only for 16 bits."""
    for chunk in form.chunks:
        if chunk.id == b"fmt " and form.dialect.byte_order == "big":
            bits_per_sample = read_integer(file, chunk.offset + BITS_PER_SAMPLE_OFFSET, 2, "big")
            if bits_per_sample == 16:
                return "wav:pcm_s16be"
            if bits_per_sample > 8:
                raise LatentmarkError(f"big-endian WAV (RIFX) is supported with 8 or 16 bits, not {bits_per_sample}")
    return form.dialect.name


def rebuild_form(file: BinaryIO, form: Form) -> Splice:
    """Return form with true sizes, regular padding and one audio chunk.

    The audio comes last, because FFmpeg reads a WAV file to its end when the size does not fit in 32 bits.
    """
    dialect = form.dialect
    body: list[range | bytes] = []

    def append_chunk(chunk: Chunk, payload: Splice) -> None:
        size = sum(map(len, payload))
        identifier = read_at(file, chunk.offset - dialect.chunk_header_size, dialect.id_size)
        body.extend([identifier + dialect.encode_size(size), *payload, bytes(-size % dialect.alignment)])

    for chunk in form.chunks:
        if chunk.id == b"COMM":  # without a frame count, FFmpeg computes the duration from the size
            field = range(chunk.offset, chunk.end)[AIFF_FRAME_COUNT_FIELD]
            append_chunk(chunk, [range(chunk.offset, field.start), bytes(len(field)), range(field.stop, chunk.end)])
        elif chunk.id != dialect.audio_chunk_id and chunk.id not in REDUNDANT_CHUNK_IDS:
            append_chunk(chunk, [range(chunk.offset, chunk.end)])
    audio_chunks = get_audio_chunks(form)
    append_chunk(audio_chunks[0], [range(chunk.offset, chunk.end) for chunk in audio_chunks])

    header = bytearray(read_at(file, form.offset, dialect.form_header_size))
    form_size = len(header) - dialect.chunk_header_size + sum(map(len, body))
    if dialect.name == "aiff" and form_size > MAX_AIFF_SIZE:
        raise LatentmarkError(f"the file has {form_size} bytes; the limit of AIFF is {MAX_AIFF_SIZE}")
    if header.startswith((b"RF64", b"BW64")):
        header[: dialect.id_size] = b"RIFF"
    if dialect.name != "caf":  # whose header has no size
        header[dialect.id_size : dialect.chunk_header_size] = dialect.encode_size(form_size)
    return [bytes(header), *body]
