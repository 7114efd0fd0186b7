"""Encodes and muxes audio with FFmpeg, beside the source's other streams."""

import math
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from latentmark.media.containers import get_demuxer_name
from latentmark.media.encoders import (
    INTEGER_BIT_DEPTHS,
    LOSSY_ENCODER_DELAYS,
    EncoderConfig,
    get_matching_encoder,
)
from latentmark.media.formats import MediaFormat
from latentmark.media.layouts import has_positions
from latentmark.media.metadata.selection import select_audio_stream_tags, select_chapters
from latentmark.media.reader import AudioFileReader
from latentmark.media.stream_copy import StreamCopier, is_cover, select_copied_streams

_FRAME_FORMATS = {torch.int32: "s32", torch.float32: "flt", torch.float64: "dbl"}
# The formats in which an encoder may take each sample type, and in which it takes lossy audio without clipping it.
_ENCODER_FORMATS = {"s8": "u8", "s16": "s16", "s24": "s32", "s32": "s32", "f32": "flt", None: "flt"}
# FFmpeg's default Opus mapping keeps the LFE channel's full band, but permutes the channels of these layouts.
_OPUS_SURROUND_MAPPING_LAYOUTS = ("5.0", "6.1")
# Their start_time is that of the first packet, whose samples a WMA or Vorbis decoder discards.
_DEMUXERS_WITH_EARLY_START_TIME = ("asf", "matroska")


class FFmpegEncoder:
    """Writes one file: the given audio, and the source's chapters and other streams.

    Args:
        path: The file to write.
        reader: The source.
        output_format: The output's container.
        config: The output's encoder.
        bitrate: In kbps, or None for a lossless encoder.
        tags: The output's global tags.
        is_same_container: Whether the source has the output's container.

    Attributes:
        num_audio_bytes: The total size of the audio packets written so far.
    """

    def __init__(
        self,
        path: Path,
        reader: AudioFileReader,
        output_format: MediaFormat,
        config: EncoderConfig,
        bitrate: int | None,
        tags: Mapping[str, str],
        *,
        is_same_container: bool,
    ) -> None:
        self.num_audio_bytes = 0
        self._reader = reader
        self._config = config
        self._is_same_container = is_same_container
        # With the sample rate as its time scale, an MP4 file states the audio's length exactly.
        options = {**output_format.muxer_options, "flush_packets": "0", "movie_timescale": str(config.sample_rate)}
        copied_streams = select_copied_streams(reader.container, output_format, is_same_container=is_same_container)
        with ExitStack() as stack:
            self._output = av.open(f"file:{path}", "w", output_format.muxer, container_options=options)
            stack.callback(self._close_output)
            self._output.metadata.update(tags)
            self._output.set_chapters(select_chapters(reader))
            self._copier = None
            if copied_streams:
                container = stack.enter_context(reader.open_container())
                self._copier = StreamCopier(reader, container, self._output, is_same_container=is_same_container)
            self._add_streams(copied_streams, bitrate)
            self._output.start_encoding()

            has_video = any(not is_cover(stream) for stream in copied_streams)
            keeps_start_time = has_video or (is_same_container and output_format.holds_video)
            start_seconds = _find_start_time(reader) if keeps_start_time else 0.0
            self._next_pts = round(start_seconds * reader.sample_rate)
            self._start_padding = self._compute_start_padding(output_format)
            self._exit_stack = stack.pop_all()

    def write(self, block: Tensor) -> None:
        """Encode a block of shape (num_channels, num_samples), at the source's sample rate."""
        if self._start_padding:
            padding = max(self._start_padding, 1 - block.shape[1])
            block = F.pad(block, (padding, 0))
            self._next_pts -= padding
            self._start_padding = 0
        frame = self._create_frame(block)
        self._next_pts += block.shape[1]
        if self._copier:
            self._copier.copy_until(self._next_pts / self._reader.sample_rate)
        self._encode(frame)

    def finish(self) -> None:
        """Write the remaining packets and the trailer."""
        self._encode(None)
        if self._copier:
            self._copier.copy_until(math.inf)
        self._output.close()

    def close(self) -> None:
        self._exit_stack.close()

    def _close_output(self) -> None:
        """After finish this does nothing. After an error, a second one from the trailer must not replace it."""
        with suppress(av.FFmpegError):
            self._output.close()

    def _add_streams(self, copied_streams: list[av.stream.Stream], bitrate: int | None) -> None:
        """Add the streams in the source's order."""
        for stream in sorted([self._reader.stream, *copied_streams], key=lambda stream: stream.index):
            if stream.index == self._reader.stream.index:
                self._stream = self._add_audio_stream(bitrate)
            elif self._copier:
                self._copier.add_stream(stream)

    def _add_audio_stream(self, bitrate: int | None) -> av.AudioStream:
        config = self._config
        stream = self._output.add_stream(
            config.encoder, rate=config.sample_rate, layout=config.layout, options=_create_encoder_options(config)
        )
        assert isinstance(stream, av.AudioStream)
        if bitrate is not None:
            stream.bit_rate = 1000 * bitrate
        for sample_format in stream.codec.audio_formats or ():
            if sample_format.packed.name == _ENCODER_FORMATS.get(config.sample_type):
                stream.format = sample_format
        stream.metadata.update(select_audio_stream_tags(self._reader, is_same_container=self._is_same_container))
        if self._is_same_container:
            stream.disposition = self._reader.stream.disposition
        return stream

    def _compute_start_padding(self, output_format: MediaFormat) -> int:
        """Return the number of zeros to put before the audio, or if negative of samples to drop, to keep its timing."""
        encoder = self._config.encoder
        if encoder.startswith("wma"):  # the decoder discards one frame more than the encoder's delay
            return math.ceil(self._stream.frame_size * self._reader.sample_rate / self._config.sample_rate)
        is_same_codec = self._is_same_container and encoder == get_matching_encoder(self._reader.stream)
        if is_same_codec and not output_format.stores_encoder_delay:
            # The source then begins with its own encoder's delay, and the new delay replaces that.
            return -LOSSY_ENCODER_DELAYS.get(encoder, 0)
        return 0

    def _create_frame(self, block: Tensor) -> av.AudioFrame:
        if bit_depth := INTEGER_BIT_DEPTHS.get(self._config.sample_type or ""):
            block = _convert_to_int32(block, bit_depth)
        interleaved = np.ascontiguousarray(block.T.numpy()).reshape(1, -1)
        frame = av.AudioFrame.from_ndarray(interleaved, _FRAME_FORMATS[block.dtype], self._config.layout)
        frame.sample_rate = self._reader.sample_rate
        frame.time_base = Fraction(1, self._reader.sample_rate)
        frame.pts = self._next_pts
        return frame

    def _encode(self, frame: av.AudioFrame | None) -> None:
        for packet in self._stream.encode(frame):
            self.num_audio_bytes += packet.size
            self._output.mux(packet)


def _convert_to_int32(block: Tensor, bit_depth: int) -> Tensor:
    """Round and clip to bit_depth bits, in the high bits of an int32. FFmpeg would truncate, and not round."""
    full_scale = 2 ** (bit_depth - 1)
    levels = (block.double() * full_scale).round().clamp(-full_scale, full_scale - 1)
    return (levels * 2 ** (32 - bit_depth)).to(torch.int32)


def _create_encoder_options(config: EncoderConfig) -> dict[str, str]:
    if config.encoder == "libopus" and not has_positions(config.layout):
        return {"mapping_family": "255"}
    if config.encoder == "libopus" and config.layout.name in _OPUS_SURROUND_MAPPING_LAYOUTS:
        return {"mapping_family": "1"}
    if config.encoder in ("flac", "wavpack") and config.sample_type == "s32":
        return {"bits_per_raw_sample": "32", "strict": "experimental"}
    if config.encoder == "wavpack" and config.sample_type == "s24":
        return {"bits_per_raw_sample": "24"}
    return {}


def _find_start_time(reader: AudioFileReader) -> float:
    """Return the time in seconds of the first decoded sample."""
    if get_demuxer_name(reader.container) in _DEMUXERS_WITH_EARLY_START_TIME:
        with reader.open_container() as container, suppress(av.FFmpegError):  # the reader reports any damage
            for frame in container.decode(container.streams.audio[0]):
                return frame.time or 0.0
    return float((reader.stream.start_time or 0) * (reader.stream.time_base or 0))
