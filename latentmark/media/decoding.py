"""Decodes one audio stream of a container, with its timing, and verifies that no packet was lost."""

from collections.abc import Iterable, Iterator
from typing import Any

import av
import numpy as np
from av.container import InputContainer

from latentmark.errors import LatentmarkError
from latentmark.media.containers import get_demuxer_name, get_duration_seconds, has_video

# By FFmpeg's sample format. PyAV's own conversion to arrays lacks s64.
SAMPLE_TYPES = {"u8": "uint8", "s16": "int16", "s32": "int32", "s64": "int64", "flt": "float32", "dbl": "float64"}
# Verify the checksums that a codec has, and fail on an error where a decoder would conceal it.
DECODER_OPTIONS = {"err_detect": "crccheck+explode"}
# In these containers, timestamps are stored and can have gaps. In the others, FFmpeg counts samples to make them.
TIMESTAMPED_DEMUXERS = ("mov", "matroska", "mpegts", "mpeg", "flv", "asf")
# In these, timestamps start again where recordings were concatenated.
DISCONTINUOUS_DEMUXERS = ("mpegts", "mpeg")
# These declare their duration, which FFmpeg estimates from the bitrate for most others.
DECLARED_DURATION_DEMUXERS = ("mov", "wv")
# The packets of these are not checked by media.framing, so FFmpeg may have skipped damaged ones.
UNVERIFIED_DEMUXERS = ("asf", "mpeg", "amr")
MAX_JITTER_SECONDS = 0.05
MIN_DISCONTINUITY_SECONDS = 1.0
MAX_SHORTFALL_SECONDS = 0.1  # by which an intact file may be shorter than its declared duration
MAX_GAP_SECONDS = 3600  # of all gaps together: a few bytes of timestamp must not cause unbounded work


class StreamDecoder:
    """Decodes stream, which belongs to container, once."""

    def __init__(self, container: InputContainer, stream: av.AudioStream) -> None:
        self._container = container
        self._stream = stream
        self._demuxer_name = get_demuxer_name(container)
        self._sample_rate = stream.rate
        self._num_channels = stream.channels
        self._num_declared_samples = round((stream.duration or 0) * (stream.time_base or 0) * stream.rate)
        self._num_samples = 0
        self._num_gap_samples = 0
        self._origin_seconds: float | None = None  # the timestamp of sample 0
        # Ogg's granule positions are followed only for synchronization with video, since live encoders miscount them.
        is_ogg_video = self._demuxer_name == "ogg" and has_video(container)
        self._has_timestamps = self._demuxer_name in TIMESTAMPED_DEMUXERS or is_ogg_video

    def decode_samples(self) -> Iterator[np.ndarray]:
        """Yield arrays of shape (num_channels, num_samples) in the codec's sample type, and zeros for each gap."""
        previous_samples = None
        for frame in self._decode_frames():
            if previous_samples is not None:
                yield previous_samples
            self._check_flac_position(frame)
            if num_gap_samples := self._measure_gap(frame):
                yield np.broadcast_to(np.float32(0), (self._num_channels, num_gap_samples))
            previous_samples = self._convert_frame(frame)
            self._num_samples += num_gap_samples + frame.samples
        if previous_samples is not None:
            yield self._trim_padding(previous_samples)
        self._check_flac_length()

    def _decode_frames(self) -> Iterator[av.AudioFrame]:
        self._stream.codec_context.options = dict(DECODER_OPTIONS)
        is_duration_declared = self._demuxer_name in DECLARED_DURATION_DEMUXERS
        end_seconds = 0.0
        for packet in self._container.demux():
            if is_duration_declared and packet.pts is not None and packet.time_base:
                end_seconds = max(end_seconds, (packet.pts + (packet.duration or 0)) * float(packet.time_base))
            if packet.is_corrupt and self._demuxer_name in UNVERIFIED_DEMUXERS:
                raise LatentmarkError("the file is truncated or damaged: it has an incomplete packet")
            if packet.stream.index != self._stream.index:
                continue
            is_flush_packet = packet.buffer_ptr == 0 and packet.pts is None
            if packet.size or is_flush_packet:
                yield from self._stream.decode(packet)
            if is_flush_packet:  # PyAV raises IndexError if it goes on to flush a stream that began in mid-file
                break

        declared_seconds = get_duration_seconds(self._container)
        if is_duration_declared and end_seconds < declared_seconds - MAX_SHORTFALL_SECONDS:
            raise LatentmarkError(
                f"the file is truncated or damaged: it ends after {end_seconds:.2f} of {declared_seconds:.2f} seconds"
            )

    def _convert_frame(self, frame: av.AudioFrame) -> np.ndarray:
        """Return the samples of frame, with shape (num_channels, num_samples)."""
        check_format_unchanged((self._sample_rate, self._num_channels), (frame.sample_rate, frame.layout.nb_channels))
        dtype = SAMPLE_TYPES[frame.format.packed.name]
        planes: list[Any] = list(frame.planes)  # PyAV's stubs do not declare a plane to be a buffer
        if frame.format.is_planar:
            return np.array([np.frombuffer(plane, dtype, frame.samples) for plane in planes])
        interleaved = np.frombuffer(planes[0], dtype, frame.samples * self._num_channels)
        return interleaved.reshape(-1, self._num_channels).T

    def _measure_gap(self, frame: av.AudioFrame) -> int:
        """Return the number of samples of silence that the timestamps put before frame.

        The timestamp is compared with the count of all samples so far, so jitter does not accumulate.
        """
        if not self._has_timestamps or frame.time is None:
            return 0
        origin_seconds = frame.time - self._num_samples / self._sample_rate
        if self._origin_seconds is None:
            self._origin_seconds = origin_seconds
        gap_seconds = origin_seconds - self._origin_seconds
        if gap_seconds < -MIN_DISCONTINUITY_SECONDS and self._demuxer_name in DISCONTINUOUS_DEMUXERS:
            self._origin_seconds = origin_seconds
        if gap_seconds <= MAX_JITTER_SECONDS:
            return 0

        if self._demuxer_name in UNVERIFIED_DEMUXERS and not has_video(self._container):
            raise LatentmarkError(f"the file is damaged: {gap_seconds:.2f} seconds are missing at {frame.time:.2f} s")

        num_gap_samples = round(gap_seconds * self._sample_rate)
        self._num_gap_samples += num_gap_samples
        if self._num_gap_samples > MAX_GAP_SECONDS * self._sample_rate:
            raise LatentmarkError(
                f"the audio's timestamps have gaps of {self._num_gap_samples / self._sample_rate:.0f} seconds; "
                f"the limit is {MAX_GAP_SECONDS}"
            )
        return num_gap_samples

    def _trim_padding(self, last_samples: np.ndarray) -> np.ndarray:
        """MP4 pads its last frame beyond the declared duration. A larger excess means that the duration is wrong."""
        if self._demuxer_name != "mov" or self._num_declared_samples == 0:
            return last_samples
        num_excess_samples = self._num_samples - self._num_declared_samples
        if 0 < num_excess_samples <= last_samples.shape[1]:
            return last_samples[:, :-num_excess_samples]
        return last_samples

    def _check_flac_position(self, frame: av.AudioFrame) -> None:
        """Beyond the declared length, only the positions of FLAC frames show that FFmpeg dropped a damaged one."""
        if self._demuxer_name != "flac" or self._num_samples < self._num_declared_samples:
            return
        if frame.pts not in (None, self._num_samples):
            raise LatentmarkError(f"the file is damaged: the frame after sample {self._num_samples} is at {frame.pts}")

    def _check_flac_length(self) -> None:
        """FLAC declares its exact length, unless it was written to a pipe."""
        if self._demuxer_name == "flac" and self._num_samples < self._num_declared_samples:
            raise LatentmarkError(
                f"the file is truncated or damaged: it has {self._num_samples} of the "
                f"{self._num_declared_samples} samples that its header declares"
            )


def check_format_unchanged(initial_format: tuple[int, int], current_format: tuple[int, int]) -> None:
    """Raise unless two pairs of (sample_rate, num_channels) are equal."""
    if current_format != initial_format:
        initial, current = ("{} Hz, {} ch".format(*pair) for pair in (initial_format, current_format))
        raise LatentmarkError(f"the file changes its sample rate or channel count, from {initial} to {current}")


def assemble_blocks(
    arrays: Iterable[np.ndarray], num_channels: int, block_length: int, dtype: type[np.floating]
) -> Iterator[np.ndarray]:
    """Convert arrays of any sample type and length to blocks of floats with full scale at 1.

    Args:
        arrays: Each of shape (num_channels, num_samples).
        num_channels: The same for all arrays.
        block_length: The number of samples in each block but the last.
        dtype: The type of the blocks.

    Yields:
        Shape (num_channels, block_length).
    """
    block = np.empty((num_channels, block_length), dtype)
    num_filled = 0
    for samples in arrays:
        while num_copied := min(samples.shape[1], block_length - num_filled):
            copy_as_floats(samples[:, :num_copied], block[:, num_filled : num_filled + num_copied])
            samples = samples[:, num_copied:]
            num_filled += num_copied
            if num_filled == block_length:
                yield block
                block = np.empty_like(block)
                num_filled = 0
    if num_filled:
        yield block[:, :num_filled].copy()


def copy_as_floats(samples: np.ndarray, output: np.ndarray) -> None:
    """Copy samples to output, scaling integer PCM to a full scale of 1."""
    output[:] = samples
    if samples.dtype.kind != "f":
        output *= 2.0 ** (1 - 8 * samples.itemsize)
    if samples.dtype.kind == "u":
        output -= 1
