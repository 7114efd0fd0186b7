"""Writes audio in blocks, with the format, metadata and other streams of its source."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import av
import soundfile
from torch import Tensor

from latentmark.errors import LatentmarkError
from latentmark.media.bitrate import check_bitrate, select_bitrate
from latentmark.media.containers import get_demuxer_name
from latentmark.media.encoders import (
    INTEGER_BIT_DEPTHS,
    LOSSY_ENCODER_DELAYS,
    get_matching_encoder,
    get_sample_type,
    select_encoder,
)
from latentmark.media.formats import MediaFormat, get_output_format
from latentmark.media.framing.chunked import MAX_AIFF_SIZE
from latentmark.media.level import exceeds_full_scale
from latentmark.media.metadata import asf, chunks, flac, mp4, ogg, tags
from latentmark.media.metadata.selection import remove_stale_tags
from latentmark.media.muxing import FFmpegEncoder
from latentmark.media.reader import AudioFileReader
from latentmark.media.repairs import remove_flv_channel_config, set_wave64_audio_size
from latentmark.media.stream_copy import is_cover
from latentmark.media.vorbis import VorbisEncoder
from latentmark.utils.filesystem import translate_write_errors

MAX_SAMPLES_PER_WRITE = 2**16

# By demuxer: the function that copies a source's metadata into an output that has the same container.
_METADATA_COPIERS = {
    "aac": tags.copy_surrounding_tags,
    "ac3": tags.copy_surrounding_tags,
    "asf": asf.copy_asf_objects,
    "au": chunks.copy_au_annotation,
    "eac3": tags.copy_surrounding_tags,
    "flac": flac.copy_flac_blocks,
    "mov": mp4.copy_mp4_boxes,
    "mp3": tags.copy_surrounding_tags,
    "ogg": ogg.copy_ogg_comments,
    "wv": tags.copy_surrounding_tags,
}
_CHUNKED_CONTAINERS = ("aiff", "caf", "w64", "wav")
_MUXERS_BY_BRAND_PREFIX = {"qt": "mov", "3g": "3gp"}


class AudioFileWriter:
    """Writes a processed version of the audio of reader, in the format that the extension of target selects.

    Args:
        reader: The source. It must stay open until write returns.
        target: The output's final name, for its extension and for error messages.
        bitrate: In kbps, for all channels of a lossy output. By default it follows the source's.

    Attributes:
        quantization_step: 1 LSB of the output's samples, or 0 if they are not integers.
        bitrate: The output's bitrate in kbps; None if it is lossless, or Vorbis at the default quality.

    Raises:
        LatentmarkError: The format is unknown, or it cannot hold the source's channels or that bitrate.
    """

    def __init__(self, reader: AudioFileReader, target: Path, *, bitrate: float | None = None) -> None:
        output_format = get_output_format(target)
        if reader.num_tracks > 1:
            raise LatentmarkError(f"the file has {reader.num_tracks} audio tracks; extract the one to use")
        if bitrate is not None and not LOSSY_ENCODER_DELAYS.keys() & output_format.encoders:
            raise LatentmarkError(f"bitrate applies to lossy formats, and a {target.suffix} file is lossless")
        self._reader = reader
        self._target = target
        is_same_extension = reader.path.suffix.lower() == target.suffix.lower()
        self._is_same_container = _is_same_container(reader, output_format, is_same_extension=is_same_extension)
        if self._is_same_container and is_same_extension:
            output_format = _allow_video(output_format, reader)
        self._format = output_format
        self._config = select_encoder(
            reader, output_format, is_same_container=self._is_same_container, require_lossy=bitrate is not None
        )

        bit_depth = INTEGER_BIT_DEPTHS.get(self._config.sample_type or "")
        self.quantization_step = 2.0 ** (1 - bit_depth) if bit_depth else 0.0
        self._is_lossy_source = get_sample_type(reader) is None

        self.bitrate = None
        if bitrate is not None:
            self.bitrate = check_bitrate(bitrate, self._config)
        elif self._config.is_lossy:
            self.bitrate = select_bitrate(reader, self._config)

    def needs_scaling(self, block: Tensor) -> bool:
        """Return whether the output would clip a block of the source, so that the caller must scale the source."""
        holds_floats = self._config.sample_type in ("f32", "f64")
        return not holds_floats and exceeds_full_scale(block, is_lossy_source=self._is_lossy_source)

    def write(self, path: Path, blocks: Iterable[Tensor]) -> None:
        """Write the file at path. An exception from blocks passes through unchanged.

        Args:
            path: Usually a temporary file, which becomes the target. After an error its content is undefined.
            blocks: Each of shape (num_channels, num_samples), at the source's sample rate, with full scale at 1.
                An integer format clips samples beyond that.

        Raises:
            LatentmarkError: The file cannot be written, or cannot hold one of the source's streams.
        """
        with self._translate_errors():
            encoder = self._open_encoder(path)
        num_samples = 0
        with closing(encoder):
            for block in blocks:
                num_samples += block.shape[1]
                with self._translate_errors():
                    self._write_block(encoder, block)
                    self._check_size(path)
            with self._translate_errors():
                encoder.finish()
        with self._translate_errors():
            self._write_metadata(path, encoder, num_samples)
            self._check_size(path)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            with translate_write_errors(self._target):
                yield
        except (av.FFmpegError, soundfile.LibsndfileError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise LatentmarkError(
                f"{self._target} cannot be written as {self._config.encoder} in {self._format.muxer}: {cause}"
            ) from error

    def _open_encoder(self, path: Path) -> FFmpegEncoder | VorbisEncoder:
        if self._config.encoder == "vorbis":
            return VorbisEncoder(path, self._config, self.bitrate)
        output_format = self._format
        global_tags = remove_stale_tags(self._reader.tags)
        if self._is_same_container and output_format.demuxer == "mov":
            with self._reader.path.open("rb") as source:
                global_tags = mp4.add_placeholder_tag(global_tags, source)
                if mp4.has_fast_start(source):
                    muxer_options = {**output_format.muxer_options, "movflags": "+faststart"}
                    output_format = replace(output_format, muxer_options=muxer_options)
        return FFmpegEncoder(
            path,
            self._reader,
            output_format,
            self._config,
            self.bitrate,
            global_tags,
            is_same_container=self._is_same_container,
        )

    def _write_block(self, encoder: FFmpegEncoder | VorbisEncoder, block: Tensor) -> None:
        block = block.cpu()
        if self._config.channel_order != sorted(self._config.channel_order):
            block = block[self._config.channel_order]
        for start in range(0, block.shape[1], MAX_SAMPLES_PER_WRITE):
            encoder.write(block[:, start : start + MAX_SAMPLES_PER_WRITE])

    def _check_size(self, path: Path) -> None:
        """Refuse an AIFF file whose 32-bit sizes would wrap. A WAV file becomes RF64 instead."""
        if self._format.muxer == "aiff" and path.stat().st_size > MAX_AIFF_SIZE:
            raise LatentmarkError(f"{self._target} would exceed AIFF's limit of 4 GiB; write a .wav or a .flac file")

    def _write_metadata(self, path: Path, encoder: FFmpegEncoder | VorbisEncoder, num_samples: int) -> None:
        container = self._format.demuxer
        with self._reader.path.open("rb") as source, path.open("rb+") as output:
            if container == "w64" and isinstance(encoder, FFmpegEncoder):
                set_wave64_audio_size(output, encoder.num_audio_bytes)
            elif container == "flv":
                remove_flv_channel_config(output)

            if self._is_same_container and container in _CHUNKED_CONTAINERS:
                is_same_codec = self._config.encoder == get_matching_encoder(self._reader.stream)
                chunks.copy_chunks(source, output, num_samples=num_samples, is_same_codec=is_same_codec)
            elif self._is_same_container and container in _METADATA_COPIERS:
                _METADATA_COPIERS[container](source, output)
            elif isinstance(encoder, VorbisEncoder):
                ogg.write_ogg_comments(output, remove_stale_tags(self._reader.tags))


def _is_same_container(reader: AudioFileReader, output_format: MediaFormat, *, is_same_extension: bool) -> bool:
    """Return whether the source's metadata and codecs are valid in output_format as they are."""
    if get_demuxer_name(reader.container) != output_format.demuxer:
        return False
    if output_format.demuxer != "mov" or is_same_extension:
        return True
    # One demuxer reads QuickTime, 3GPP and MP4 files, but each has its own tag format.
    brand = reader.container.metadata.get("major_brand", "qt")
    return _MUXERS_BY_BRAND_PREFIX.get(brand[:2], "mp4") == output_format.muxer


def _allow_video(output_format: MediaFormat, reader: AudioFileReader) -> MediaFormat:
    """Adapt an audio format to a source that has the same extension, and video or subtitles nonetheless."""
    streams = reader.container.streams
    if all(is_cover(stream) for stream in (*streams.video, *streams.subtitles)):
        return output_format
    # libsndfile, which encodes Vorbis, writes no other stream.
    encoders = tuple(encoder for encoder in output_format.encoders if encoder != "vorbis")
    return replace(output_format, holds_video=True, encoders=encoders)
