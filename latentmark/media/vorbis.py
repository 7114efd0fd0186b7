"""Encodes Ogg Vorbis with libsndfile, which has the reference encoder that PyAV's wheels lack."""

import errno
import io
import os
import struct
from collections import deque
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO, NoReturn

import numpy as np
import soundfile
from torch import Tensor

from latentmark.errors import LatentmarkError
from latentmark.media.binary import get_file_size
from latentmark.media.encoders import EncoderConfig
from latentmark.media.framing.ogg import LAST_PAGE_FLAG, iterate_pages

MAX_QUALITY = 10
DEFAULT_QUALITY = 9
MAX_RATED_SAMPLE_RATE = 48_000  # libvorbis has no nominal bitrates for higher rates
NOMINAL_BITRATE_OFFSET = 48  # in a file, whose first page holds the identification header
MAX_PAGE_SIZE = 2**16
# Vorbis orders surround channels in its own way, which FFmpeg undoes when it decodes.
CHANNEL_ORDERS = {
    3: [0, 2, 1],
    5: [0, 2, 1, 3, 4],
    6: [0, 2, 1, 4, 5, 3],
    7: [0, 2, 1, 5, 6, 4, 3],
    8: [0, 2, 1, 6, 7, 4, 5, 3],
}


@cache
def list_nominal_bitrates(sample_rate: int, num_channels: int) -> tuple[int, ...]:
    """Return the nominal bitrate in kbps of each quality from 0 to MAX_QUALITY, as the encoder states it."""
    bitrates = []
    for quality in range(MAX_QUALITY + 1):
        buffer = io.BytesIO()
        with _open_encoder(buffer, min(sample_rate, MAX_RATED_SAMPLE_RATE), num_channels, quality) as encoder:
            encoder.write(np.zeros((1, num_channels), np.float32))
        (bits_per_second,) = struct.unpack_from("<i", buffer.getvalue(), NOMINAL_BITRATE_OFFSET)
        bitrates.append(round(bits_per_second / 1000))
    return tuple(bitrates)


class VorbisEncoder:
    """Writes an Ogg Vorbis file without tags. libsndfile sets a quality, so the bitrate is a nominal one.

    Args:
        bitrate: In kbps: a member of list_nominal_bitrates, or None for DEFAULT_QUALITY.
    """

    def __init__(self, path: Path, config: EncoderConfig, bitrate: int | None) -> None:
        num_channels = config.layout.nb_channels
        quality = DEFAULT_QUALITY
        if bitrate is not None:
            quality = list_nominal_bitrates(config.sample_rate, num_channels).index(bitrate)
        self._path = path
        self._channel_order = CHANNEL_ORDERS.get(num_channels, list(range(num_channels)))
        # A descriptor serves any file name. With a file object, an exception in a callback would be lost.
        with path.open("wb") as file:
            self._encoder = _open_encoder(os.dup(file.fileno()), config.sample_rate, num_channels, quality)

    def write(self, block: Tensor) -> None:
        """Encode a block of shape (num_channels, num_samples). Two million samples at once crash libsndfile."""
        try:
            self._encoder.write(block[self._channel_order].T.numpy())
        except soundfile.LibsndfileError:
            self._raise_write_error()

    def finish(self) -> None:
        """Write the last pages, and check the file: libsndfile does not report a write that fails as it closes."""
        self.close()
        with self._path.open("rb") as file:
            is_complete = _is_complete(file)
        if not is_complete:
            self._raise_write_error()

    def close(self) -> None:
        with suppress(soundfile.LibsndfileError):
            self._encoder.close()

    def _raise_write_error(self) -> NoReturn:
        """Repeat a write to obtain its error, since libsndfile says only "System error"."""
        with self._path.open("ab") as file:
            file.write(bytes(MAX_PAGE_SIZE))
        raise OSError(errno.EIO, "a write of an Ogg page failed")


def _open_encoder(file: BinaryIO | int, sample_rate: int, num_channels: int, quality: int) -> soundfile.SoundFile:
    compression_level = 1 - quality / MAX_QUALITY
    return soundfile.SoundFile(
        file, "w", sample_rate, num_channels, "VORBIS", format="OGG", compression_level=compression_level
    )


def _is_complete(file: BinaryIO) -> bool:
    """Return whether the pages of file are intact and consecutive, and end with the last page of the stream."""
    try:
        last_pages = deque(enumerate(iterate_pages(file)), maxlen=1)
    except LatentmarkError:
        return False
    return any(
        page.sequence_number == index and page.flags & LAST_PAGE_FLAG and page.end == get_file_size(file)
        for index, page in last_pages
    )
