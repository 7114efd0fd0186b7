"""Bundled audio. README.md in this directory gives its origin and license."""

from pathlib import Path

import soundfile
import torch
from torch import Tensor

SPEECH = Path(__file__).with_name("speech.flac")
LOW_SPEECH = Path(__file__).with_name("speech-low.flac")
FITTING = Path(__file__).with_name("fitting.ogg")
CHECKING = Path(__file__).with_name("checking.ogg")


def speech(path: Path = SPEECH) -> tuple[Tensor, int]:
    """Return synthetic speech as float32 of shape (1, num_samples), and its sample rate."""
    waveform, sample_rate = soundfile.read(path, dtype="float32")
    return torch.from_numpy(waveform)[None], sample_rate
