"""The interface of every backend's detector, and detection in batches of clips."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from latentmark.audio.batching import group_clips, iter_padded_blocks
from latentmark.audio.buffer import AudioBuffer
from latentmark.errors import LatentmarkError
from latentmark.results import Detection


class Detector(ABC):
    """Accumulates the evidence of one recording, which may have several tracks."""

    @abstractmethod
    def process_track(self, blocks: Iterable[Tensor], sample_rate: int) -> None:
        """Consume one track, as consecutive blocks of shape (num_channels, num_samples)."""

    @abstractmethod
    def get_detection(self, duration_seconds: float) -> Detection:
        """Return the result for all tracks so far. `duration_seconds` is the length of the longest."""

    @property
    def presence_probability(self) -> float | None:
        """The mean over frames of the probability of a watermark, or None if the method does not estimate it."""
        return None

    @classmethod
    def process_clips(cls, detectors: Sequence[Self], clips: Sequence[AudioBuffer[Any]], device: torch.device) -> None:
        """Give each detector its clip. A subclass may run the clips, which are one group, as a batch."""
        for detector, clip in zip(detectors, clips, strict=True):
            detector.process_track((block[0] for block in iter_padded_blocks([clip], device)), clip.sample_rate)


DetectorFactory = Callable[[], Detector]


def detect_clips(
    create_detector: DetectorFactory, clips: Sequence[AudioBuffer[Any]], device: torch.device
) -> list[Detection]:
    """Return an independent detection for each clip."""
    batch_size = max((clip.batch_size for clip in clips), default=1)
    if batch_size > 1:
        raise LatentmarkError(f"detect takes one clip, not a batch of {batch_size}; pass a list to detect_batch")
    detections: dict[int, Detection] = {}
    for indices in group_clips(clips, device):
        detectors = [create_detector() for _ in indices]
        detectors[0].process_clips(detectors, [clips[index] for index in indices], device)
        for index, detector in zip(indices, detectors, strict=True):
            detections[index] = detector.get_detection(clips[index].num_samples / clips[index].sample_rate)
    return [detections[index] for index in range(len(clips))]
