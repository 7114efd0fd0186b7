"""Audio clips in memory, and random sampling of clips and messages."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from latentmark.errors import LatentmarkError
from latentmark.media.paths import find_media_files
from latentmark.media.reader import open_audio_file

# A container's stated duration can include encoder padding, so a clip ends at least this long before it.
END_MARGIN_SECONDS = 0.1


@dataclass(frozen=True)
class AudioClip:
    """A waveform of shape (num_channels, num_samples), with its sample rate."""

    waveform: Tensor
    sample_rate: int

    @property
    def duration(self) -> float:
        """The length in seconds."""
        return self.waveform.shape[1] / self.sample_rate

    def to_mono(self) -> "AudioClip":
        return AudioClip(self.waveform.mean(0, keepdim=True), self.sample_rate)

    def truncate(self, seconds: float) -> "AudioClip":
        """Return at most the first `seconds` of the clip."""
        return AudioClip(self.waveform[:, : round(seconds * self.sample_rate)], self.sample_rate)


def sample_clips(
    directory: Path, seconds: float, max_clips: int | None, rng: np.random.Generator, clips_per_file: int = 1
) -> list[AudioClip]:
    """Read clips of exactly `seconds` at random offsets, in random order. Files that are too short are skipped.

    For one state of `rng`, a smaller `max_clips` gives a prefix of the same list.
    """
    paths = find_media_files(directory) * clips_per_file
    clips = []
    for index in rng.permutation(len(paths)):
        with open_audio_file(paths[index]) as reader:
            max_start_seconds = max(reader.duration_seconds - seconds - END_MARGIN_SECONDS, 0)
            waveform = reader.read_excerpt(rng.uniform(0, max_start_seconds), seconds)
        if waveform.shape[1] == round(seconds * reader.sample_rate):
            clips.append(AudioClip(waveform, reader.sample_rate))
        if len(clips) == max_clips:
            break
    if not clips:
        raise LatentmarkError(f"no file in {directory} is at least {seconds:g} s long")
    return clips


def sample_message(rng: np.random.Generator, bits: int) -> int:
    """Draw a uniform message. `bits` is a multiple of 8."""
    return int.from_bytes(rng.bytes(bits // 8), "big")
