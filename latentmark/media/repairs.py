"""Corrects two structures that FFmpeg's muxers write in a way that readers misinterpret."""

from typing import BinaryIO

from latentmark.media import riff
from latentmark.media.binary import read_at
from latentmark.media.framing.simple import FLV_HEADER_SIZE, FLV_TAG_FOOTER_SIZE, FLV_TAG_HEADER_SIZE
from latentmark.media.metadata.splice import replace_range, write_at

FLV_AUDIO_TAG_TYPE = 8
FLV_CHANNEL_CONFIG_TYPE = 0x94  # the first byte of the tag's payload
MAX_FLV_HEADER_TAGS = 16


def set_wave64_audio_size(output: BinaryIO, audio_size: int) -> None:
    """Correct the size of the audio chunk. FFmpeg counts the padding, which then decodes as up to 7 more samples."""
    form = next(riff.iterate_forms(output))
    audio = next(chunk for chunk in form.chunks if chunk.id == form.dialect.audio_chunk_id)
    write_at(output, audio.offset - form.dialect.size_field_size, form.dialect.encode_size(audio_size))


def remove_flv_channel_config(output: BinaryIO) -> None:
    """Remove the Enhanced FLV tag that FFmpeg writes for surround AAC, and then fails to decode.

    AAC's own header states the layout.
    """
    offset = FLV_HEADER_SIZE
    for _ in range(MAX_FLV_HEADER_TAGS):
        tag = read_at(output, offset, FLV_TAG_HEADER_SIZE + 1)
        end = offset + FLV_TAG_HEADER_SIZE + int.from_bytes(tag[1:4], "big") + FLV_TAG_FOOTER_SIZE
        if tag and (tag[0], tag[-1]) == (FLV_AUDIO_TAG_TYPE, FLV_CHANNEL_CONFIG_TYPE):
            replace_range(output, offset, end, b"")
            return
        offset = end
