"""Reads the audio of any media file in blocks: every sample with its timing, or an error that names the cause."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import av
import numpy as np
import torch
from av.container import InputContainer
from torch import Tensor

from latentmark.audio.buffer import get_block_length, validate_sample_rate, validate_samples, validate_size
from latentmark.errors import LatentmarkError
from latentmark.media.binary import get_file_size
from latentmark.media.containers import (
    get_demuxer_name,
    get_duration_seconds,
    has_video,
    open_part,
    translate_read_errors,
)
from latentmark.media.decoding import StreamDecoder, assemble_blocks, check_format_unchanged
from latentmark.media.framing.dispatch import find_splitter, split_probed_file
from latentmark.media.framing.parts import Part
from latentmark.media.spool import ensure_regular_file

FLOAT64_SAMPLE_FORMATS = ("s32", "s64", "dbl")  # float32 would lose bits of these


class MediaFile:
    """An open regular file whose framing has been verified.

    Attributes:
        parts: The complete files that were concatenated in it; usually one.
        metadata_part: The bytes from which FFmpeg reads the streams, tags and chapters.
    """

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self._file = file
        file_size = get_file_size(file)
        if file_size == 0:
            raise LatentmarkError("the file is empty")

        if splitter := find_splitter(file):
            self.parts = splitter(file)
            self.metadata_part = self.parts[0]
        else:
            with self.open_part(Part([range(file_size)])) as container:
                demuxer_name = get_demuxer_name(container)
            self.parts = split_probed_file(file, demuxer_name)
            self.metadata_part = Part([range(file_size)], format_name=demuxer_name)  # the parts leave out the tags

    def open_part(self, part: Part) -> InputContainer:
        with translate_read_errors():
            return open_part(self._file, part)


class AudioFileReader:
    """One audio track of a file, which can be read once.

    Attributes:
        path: A seekable regular file with the source's bytes. For a pipe it is a temporary copy.
        container: The source of the streams, tags and chapters. Of concatenated files, it is the first.
        stream: The track's stream in container.
        num_tracks: The number of audio tracks in the file.
        duration_seconds: The duration that the file declares, or 0 if it is unknown.
        num_samples_read: The number of samples in each channel that read_blocks has yielded so far.
    """

    def __init__(self, media_file: MediaFile, container: InputContainer, track_index: int) -> None:
        self._media_file = media_file
        self._track_index = track_index
        self.path = media_file.path
        self.container = container
        self.stream = get_audio_stream(container, track_index)
        self.num_tracks = len(container.streams.audio)
        self.sample_rate = validate_sample_rate(self.stream.rate)
        self.num_channels = self.stream.channels
        stream_tags = self.stream.metadata if get_demuxer_name(container) == "ogg" else {}
        self.tags = decode_tags(container.metadata | stream_tags)
        self.num_samples_read = 0
        self.duration_seconds = sum(map(self._measure_duration, media_file.parts))
        validate_size(self.num_channels, self.duration_seconds)

    @contextmanager
    def open_track(self, track_index: int) -> Iterator["AudioFileReader"]:
        """Open another track of the same file, without copying a pipe or verifying the framing again."""
        with open_reader(self._media_file, track_index) as reader:
            yield reader

    def open_container(self) -> InputContainer:
        """Open a second container like the first, with a read position of its own. The caller closes it."""
        return self._media_file.open_part(self._media_file.metadata_part)

    def read_blocks(self) -> Iterator[Tensor]:
        """Yield all the samples. A gap in the timestamps becomes silence.

        Yields:
            Shape (num_channels, num_samples), with full scale at 1: float32, or float64 if that would lose bits.

        Raises:
            LatentmarkError: The file is damaged or has no samples, or the audio exceeds a limit.
        """
        dtype = np.float64 if self.stream.format.packed.name in FLOAT64_SAMPLE_FORMATS else np.float32
        block_length = get_block_length(self.num_channels, self.sample_rate)
        for block in assemble_blocks(self._decode_parts(), self.num_channels, block_length, dtype):
            samples = torch.from_numpy(block)
            self.num_samples_read += samples.shape[1]
            validate_samples(samples)
            validate_size(self.num_channels, self.num_samples_read / self.sample_rate)
            yield samples
        if self.num_samples_read == 0:
            raise LatentmarkError("the file holds no samples: it is empty or truncated")

    def read_excerpt(self, start_seconds: float, duration_seconds: float) -> Tensor:
        """Return float32 samples of shape (num_channels, num_samples), fewer than requested if the file ends first."""
        start_sample = round(start_seconds * self.sample_rate)
        end_sample = start_sample + round(duration_seconds * self.sample_rate)
        chunks = []
        for block in self.read_blocks():
            block_start_sample = self.num_samples_read - block.shape[1]
            chunk = block[:, max(start_sample - block_start_sample, 0) : end_sample - block_start_sample]
            chunks.append(chunk.to(torch.float32, copy=True))  # a view would keep the block in memory
            if self.num_samples_read >= end_sample:
                break
        return torch.cat(chunks, dim=1)

    @contextmanager
    def _open_part(self, part: Part) -> Iterator[InputContainer]:
        if part.splice == self._media_file.metadata_part.splice:
            yield self.container
        else:
            with self._media_file.open_part(part) as container:
                yield container

    def _measure_duration(self, part: Part) -> float:
        if part.duration_seconds is not None:
            return part.duration_seconds
        with self._open_part(part) as container:
            return get_duration_seconds(container)

    def _decode_parts(self) -> Iterator[np.ndarray]:
        with translate_read_errors():
            for part in self._media_file.parts:
                with self._open_part(part) as container:
                    if len(container.streams.audio) != self.num_tracks:
                        raise LatentmarkError("the file is a concatenation of files with different audio tracks")
                    if len(self._media_file.parts) > 1 and has_video(container):
                        raise LatentmarkError("the file is a concatenation of video files; remux or separate them")
                    stream = get_audio_stream(container, self._track_index)
                    check_format_unchanged((self.sample_rate, self.num_channels), (stream.rate, stream.channels))
                    yield from StreamDecoder(container, stream).decode_samples()


@contextmanager
def open_audio_file(path: Path, track_index: int = 0) -> Iterator[AudioFileReader]:
    """Open an audio track of a file or a pipe. Any LatentmarkError in the with block is prefixed with path."""
    try:
        with (
            ensure_regular_file(path) as regular_path,
            open_media_file(regular_path) as media_file,
            open_reader(media_file, track_index) as reader,
        ):
            yield reader
    except LatentmarkError as error:
        raise LatentmarkError(f"{path}: {error}") from error.__cause__


@contextmanager
def open_container(path: Path) -> Iterator[InputContainer]:
    """Open a regular file as AudioFileReader.container is opened, after verifying its framing."""
    with open_media_file(path) as media_file, media_file.open_part(media_file.metadata_part) as container:
        yield container


@contextmanager
def open_media_file(path: Path) -> Iterator[MediaFile]:
    with ExitStack() as stack:
        with translate_read_errors():
            media_file = MediaFile(path, stack.enter_context(path.open("rb")))
        yield media_file


@contextmanager
def open_reader(media_file: MediaFile, track_index: int) -> Iterator[AudioFileReader]:
    with media_file.open_part(media_file.metadata_part) as container:
        yield AudioFileReader(media_file, container, track_index)


def get_audio_stream(container: InputContainer, track_index: int) -> av.AudioStream:
    if not container.streams.audio:
        raise LatentmarkError("the file has no audio track")
    stream = container.streams.audio[track_index]
    if stream.codec_context is None or stream.codec_context.format is None or not stream.rate:
        raise LatentmarkError("the file's audio cannot be decoded: it is truncated, damaged or not audio")
    return stream


def decode_tags(tags: dict[str, str]) -> dict[str, str]:
    """Decode the names and values that are not UTF-8 as Windows-1252, which most WAV files use."""

    def decode_text(text: str) -> str:
        encoded = text.encode("utf-8", "surrogateescape")
        is_utf8 = encoded.decode("utf-8", "replace") == text
        return text if is_utf8 else encoded.decode("cp1252", "replace")

    return {decode_text(name): decode_text(value) for name, value in tags.items()}
