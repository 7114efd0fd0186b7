"""The data and pretrained weights that a recipe reads."""

import hashlib
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from latentmark.codecs import CODECS, Codec
from latentmark.codecs.loading import DownloadError, get_weights_source
from latentmark.errors import LatentmarkError
from latentmark.media.paths import find_media_files


@dataclass(frozen=True)
class RecipeInputs:
    """The locations of a recipe's inputs.

    Attributes:
        data_directories: Speech. A directory that is listed twice has twice the sampling weight.
        codec_name: A key of CODECS.
        codec_source: A directory, a Hub id or a loaded model. The default is LATENTMARK_<CODEC_NAME> if it is set, and
            otherwise the publisher's repository.
        music_directories: Music, for the waveform recipe.
        initial_checkpoint: A checkpoint directory that replaces the waveform recipe's random initialization.
    """

    data_directories: Sequence[Path]
    codec_name: str
    codec_source: object = None
    music_directories: Sequence[Path] = ()
    initial_checkpoint: Path | None = None

    def load_codec(self, device: torch.device) -> Codec:
        if self.codec_name not in CODECS:
            raise LatentmarkError(
                f"--codec must be one of {', '.join(CODECS)}, not {self.codec_name!r}; "
                "a directory or Hub id goes in --codec-weights"
            )
        source = get_weights_source(self.codec_name) if self.codec_source is None else self.codec_source
        try:
            return CODECS[self.codec_name](source, device)
        except DownloadError as error:
            raise LatentmarkError(f"{error.problem}. Pass a directory with its files as --codec-weights") from error


def compute_data_fingerprint(directories: Sequence[Path]) -> str:
    """Hash the contents, order and repetitions of the media files in `directories`, but not their paths.

    The order and the repetitions determine which crops are sampled and which files are held out. The hash is of the
    encoded bytes, because decoded samples can differ between CPUs and library versions.
    """
    paths = [path for directory in directories for path in find_media_files(directory)]
    digests = {path: _hash_file(path) for path in dict.fromkeys(paths)}
    return hashlib.sha256(b"".join(digests[path] for path in paths)).hexdigest()


def _hash_file(path: Path) -> bytes:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise LatentmarkError(f"{path} is not a regular file; training reads its data more than once")
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise LatentmarkError(f"{path} cannot be read: {error.strerror or error}") from error
