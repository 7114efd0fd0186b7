"""Opens the parts of a media file with FFmpeg."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import av
from av.container import InputContainer

from latentmark.errors import LatentmarkError
from latentmark.media.binary import SplicedFile
from latentmark.media.formats import DEMUXER_WHITELIST
from latentmark.media.framing.parts import Part

# By default, FFmpeg probes a WAV file's codec for longer than it takes to embed a watermark in a short file.
MAX_PROBE_PACKETS = 8


def open_part(file: BinaryIO, part: Part) -> InputContainer:
    """Open part as a container. FFmpeg reads it through Python, so a file name is never taken for a URL."""
    options = {"format_whitelist": DEMUXER_WHITELIST, "max_probe_packets": str(MAX_PROBE_PACKETS)}
    view = SplicedFile(file, part.splice)
    try:
        return av.open(view, "r", part.format_name, container_options=options, metadata_errors="surrogateescape")
    except av.FFmpegError as error:
        raise LatentmarkError("the file is not audio in a known format, or is truncated or damaged") from error


def get_demuxer_name(container: InputContainer) -> str:
    """Return the first of the demuxer's names, such as "mov" for MP4 and "matroska" for WebM."""
    return container.format.name.partition(",")[0]


def get_duration_seconds(container: InputContainer) -> float:
    """Return the duration that the header declares or that FFmpeg estimates, or 0 if it is unknown."""
    return max(container.duration or 0, 0) / av.time_base


def has_video(container: InputContainer) -> bool:
    """Test for a video stream other than cover art."""
    return any(not stream.disposition & av.stream.Disposition.attached_pic for stream in container.streams.video)


@contextmanager
def translate_read_errors() -> Iterator[None]:
    """Convert FFmpeg's and the operating system's errors to LatentmarkError."""
    try:
        yield
    except av.FFmpegError as error:
        raise LatentmarkError(f"the file is truncated or damaged: {error.strerror}") from error
    except OSError as error:
        raise LatentmarkError(f"the file cannot be read: {error.strerror or error}") from error
