"""Copies the chunks of WAV, RF64, Wave64, AIFF and CAF files, and the annotation of an AU file."""

import struct
from typing import BinaryIO

from latentmark.media import id3, riff
from latentmark.media.binary import get_file_size, read_at
from latentmark.media.metadata.splice import replace_range, write_at
from latentmark.media.metadata.tags import read_tags, remove_stale_frames

# Peak levels and waveform overviews, a checksum, a C2PA signature, and RF64's sizes, which are written anew.
STALE_CHUNK_IDS = frozenset([b"PEAK", b"peak", b"levl", b"ovvw", b"MD5 ", b"C2PA", b"ds64"])
# The chunks that describe the sample format. They are the source's if the codec is unchanged, and otherwise FFmpeg's.
FORMAT_CHUNK_IDS = frozenset([b"fmt ", b"fact", b"COMM", b"FVER", b"CHAN", b"chan"])
# CAF's description, decoder configuration and packet table, which always are FFmpeg's.
ENCODER_CHUNK_IDS = frozenset([b"desc", b"kuki", b"pakt"])

RF64_SIGNATURES = (b"RF64", b"BW64")
MAX_RIFF_SIZE = 2**32 - 2
UNKNOWN_SIZE_FIELD = b"\xff" * 4
DS64_CHUNK = struct.Struct("<4sIQQQI")  # id, chunk size, form size, audio size, sample count, table length
RIFF_CHUNK_HEADER_SIZE = 8
AU_HEADER = struct.Struct(">4sI16x")  # signature, offset of the audio, sample format
AU_AUDIO_OFFSET_FIELD = 4


def copy_chunks(source: BinaryIO, output: BinaryIO, *, num_samples: int, is_same_codec: bool) -> None:
    """Replace everything but the audio of output by the chunks of source, in their order.

    Args:
        source: Of several concatenated files, the first one is used.
        output: The file as FFmpeg wrote it.
        num_samples: The number of samples in each channel of output.
        is_same_codec: Whether the source's format chunks also describe output. A plain WAV header then stays plain,
            and an extensible one keeps its channel mask.
    """
    source_form = next(riff.iterate_forms(source), None)
    output_form = next(riff.iterate_forms(output))
    dialect = output_form.dialect
    if source_form is None or source_form.dialect != dialect:  # the chunks of RIFX hold big-endian integers
        return
    output_chunks = {chunk.id: chunk for chunk in output_form.chunks}
    audio = output_chunks[dialect.audio_chunk_id]
    generated_ids = ENCODER_CHUNK_IDS if is_same_codec else ENCODER_CHUNK_IDS | FORMAT_CHUNK_IDS

    leading_chunks = bytearray()
    trailing_chunks = bytearray(-audio.size % dialect.alignment)
    chunks = leading_chunks
    for chunk in source_form.chunks:
        if chunk.id == dialect.audio_chunk_id:
            chunks = trailing_chunks
        elif chunk.id in generated_ids:
            if chunk.id in output_chunks:
                chunks += _read_updated_chunk(output, output_chunks[chunk.id], dialect, num_samples)
        elif chunk.id not in STALE_CHUNK_IDS:
            chunks += _read_updated_chunk(source, chunk, dialect, num_samples)

    header_file, header_offset = (source, source_form.offset) if is_same_codec else (output, 0)
    form_header = read_at(header_file, header_offset, dialect.form_header_size)
    audio_id = read_at(output, audio.offset - dialect.chunk_header_size, dialect.id_size)
    header = form_header + leading_chunks + audio_id + dialect.encode_size(audio.size)
    form_size = len(header) + audio.size + len(trailing_chunks) - dialect.chunk_header_size
    if dialect.name == "wav" and (header.startswith(RF64_SIGNATURES) or form_size > MAX_RIFF_SIZE):
        header = _convert_to_rf64(header, form_size, audio.size, num_samples)
    elif dialect.name != "caf":  # a CAF header has no size
        header = header[: dialect.id_size] + dialect.encode_size(form_size) + header[dialect.chunk_header_size :]

    trailing_tags = read_tags(source, _find_tags_after_form(source, source_form))
    replace_range(output, audio.end, get_file_size(output), bytes(trailing_chunks) + trailing_tags)
    replace_range(output, 0, audio.offset, read_tags(source, id3.find_leading_tags(source)) + header)


def copy_au_annotation(source: BinaryIO, output: BinaryIO) -> None:
    """Replace the bytes between the header and the audio of output by those of source."""
    source_start = id3.skip_tags(source, 0)
    _, source_audio_offset = AU_HEADER.unpack(read_at(source, source_start, AU_HEADER.size))
    _, output_audio_offset = AU_HEADER.unpack(read_at(output, 0, AU_HEADER.size))
    annotation = read_at(source, source_start + AU_HEADER.size, max(source_audio_offset - AU_HEADER.size, 0))
    replace_range(output, AU_HEADER.size, output_audio_offset, annotation)
    write_at(output, AU_AUDIO_OFFSET_FIELD, (AU_HEADER.size + len(annotation)).to_bytes(4, "big"))


def _read_updated_chunk(file: BinaryIO, chunk: riff.Chunk, dialect: riff.Dialect, num_samples: int) -> bytes:
    """Return chunk with its header and padding, and with num_samples in place of any sample count."""
    chunk_id = read_at(file, chunk.offset - dialect.chunk_header_size, dialect.id_size)
    payload = read_at(file, chunk.offset, chunk.size)
    if chunk.id == b"fact":
        field_size = dialect.size_field_size
        payload = min(num_samples, 256**field_size - 1).to_bytes(field_size, "little") + payload[field_size:]
    elif chunk.id == b"COMM" and dialect.name == "aiff":
        payload = payload[:2] + num_samples.to_bytes(4, "big") + payload[6:]
    elif chunk.id.lower() == b"id3 ":
        payload = remove_stale_frames(payload)
    return chunk_id + dialect.encode_size(len(payload)) + payload + bytes(-len(payload) % dialect.alignment)


def _convert_to_rf64(header: bytes, form_size: int, audio_size: int, num_samples: int) -> bytes:
    """Move the sizes in a WAV file's header, which ends with the size of the audio, to a new ds64 chunk."""
    signature = header[:4] if header.startswith(RF64_SIGNATURES) else b"RF64"
    ds64_size = DS64_CHUNK.size - RIFF_CHUNK_HEADER_SIZE
    ds64 = DS64_CHUNK.pack(b"ds64", ds64_size, form_size + DS64_CHUNK.size, audio_size, num_samples, 0)
    return signature + UNKNOWN_SIZE_FIELD + b"WAVE" + ds64 + header[12:-4] + UNKNOWN_SIZE_FIELD


def _find_tags_after_form(file: BinaryIO, form: riff.Form) -> list[id3.TagBlock]:
    """Return the tags that an MP3 tagger appended, with or without the last chunk's padding before them."""
    last_chunk = form.chunks[-1]
    padded_end = last_chunk.end + -last_chunk.size % form.dialect.alignment
    return id3.find_leading_tags(file, last_chunk.end) or id3.find_leading_tags(file, padded_end)
