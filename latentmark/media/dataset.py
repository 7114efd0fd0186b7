"""Random crops from directories of audio files."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import Self

import numpy as np
import soxr
import torch
from torch import Tensor
from tqdm import tqdm

from latentmark.audio.resample import pad_or_trim, resample
from latentmark.errors import LatentmarkError
from latentmark.media.paths import find_media_files
from latentmark.media.reader import open_audio_file

SPLIT_SEED = 0  # fixed, so that every run and every process holds out the same files


class RandomCropDataset:
    """Decodes every file once, to mono in a temporary file, so memory does not limit the size of the dataset.

    Each second of audio is equally likely to be sampled. A directory that is listed twice has twice the weight.
    """

    def __init__(self, directories: Sequence[Path], sample_rate: int) -> None:
        self.sample_rate = sample_rate
        paths = [path for directory in directories for path in find_media_files(directory)]
        spans_by_path: dict[Path, tuple[int, int]] = {}
        end_sample = 0
        with tempfile.TemporaryFile() as sample_file:
            for path in tqdm(dict.fromkeys(paths), "decoding", unit="file", delay=1):
                start_sample = end_sample
                for block in read_mono_blocks(path, sample_rate):
                    sample_file.write(block.tobytes())
                    end_sample += len(block)
                spans_by_path[path] = (start_sample, end_sample)
            sample_file.flush()
            self._samples = np.memmap(sample_file, np.float32, "r")
        self._set_spans(np.array([spans_by_path[path] for path in paths]))

    def split(self, validation_fraction: float) -> tuple[Self, Self]:
        """Return a training and a validation dataset with no file in common. Each file keeps its weight.

        Args:
            validation_fraction: The fraction of the distinct files to hold out, rounded up to a number of files.
        """
        start_samples = self._spans[:, 0]  # these identify the files
        shuffled_start_samples = np.random.default_rng(SPLIT_SEED).permutation(np.unique(start_samples))
        num_files = len(shuffled_start_samples)
        if num_files < 2:
            raise LatentmarkError("the dataset needs at least two files, because some are held out for validation")
        num_validation_files = math.ceil(validation_fraction * num_files)
        is_validation = np.isin(start_samples, shuffled_start_samples[:num_validation_files])
        return self._select_files(~is_validation), self._select_files(is_validation)

    def sample_crop(self, rng: np.random.Generator, num_samples: int, speed: float = 1.0) -> Tensor:
        """Return a crop of one file, played at speed, with shape (num_samples,). A short file is zero-padded."""
        start_sample, end_sample = self._spans[rng.choice(len(self._spans), p=self._probabilities)]
        num_source_samples = round(num_samples * speed)
        max_offset = max(end_sample - start_sample - num_source_samples, 0)
        start_sample += rng.integers(max_offset + 1)
        crop = torch.tensor(self._samples[start_sample : min(start_sample + num_source_samples, end_sample)])
        return pad_or_trim(resample(crop[None], self.sample_rate * speed, self.sample_rate), num_samples)[0]

    def _set_spans(self, spans: np.ndarray) -> None:
        """spans has shape (num_files, 2): the start and end sample of each file."""
        lengths = spans[:, 1] - spans[:, 0]
        self._spans = spans
        self._probabilities = lengths / lengths.sum()

    def _select_files(self, mask: np.ndarray) -> Self:
        """Return a dataset that shares the samples. mask has shape (num_files,)."""
        subset = copy(self)
        subset._set_spans(self._spans[mask])
        return subset


def read_mono_blocks(path: Path, sample_rate: int) -> Iterator[np.ndarray]:
    """Yield the mean of a file's channels at sample_rate, as float32 blocks of shape (num_samples,)."""
    with open_audio_file(path) as reader:
        resampler = soxr.ResampleStream(reader.sample_rate, sample_rate, num_channels=1)
        for block in reader.read_blocks():
            yield resampler.resample_chunk(block.float().mean(dim=0).numpy())
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
