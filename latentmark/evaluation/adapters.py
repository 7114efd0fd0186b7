"""The interface of a watermark under test, and its implementation for latentmark's backends."""

import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from latentmark.errors import WeakMarkWarning
from latentmark.evaluation.dataset import AudioClip
from latentmark.utils.torch_context import inference_context
from latentmark.validation import validate_false_positive_rate
from latentmark.watermarker import Watermarker

KEY_BYTES = 32


@dataclass(frozen=True)
class TrialDetection:
    """What a method reports for one clip.

    Attributes:
        detected: The decision at the method's threshold.
        presence_probability: The mean over frames of the probability of a watermark, or 0 or 1 if it has none.
        best_guess: The most likely message, even if it is unreliable.
        payload: The message and its size in bits, if the method reports a message as reliable.
    """

    detected: bool
    presence_probability: float
    best_guess: int
    payload: tuple[int, int] | None


class WatermarkAdapter(ABC):
    """A watermarking method. `clip_index` is the same for embedding and detection, and may select a key.

    Attributes:
        bits: The message size. It is 0 for a method that carries no message.
    """

    bits: int

    @abstractmethod
    def embed(self, clip: AudioClip, message: int, clip_index: int) -> AudioClip: ...

    @abstractmethod
    def detect(self, clip: AudioClip, clip_index: int) -> TrialDetection: ...

    def reconstruct(self, clip: AudioClip) -> AudioClip | None:
        """Return the method's resynthesis of `clip` without a watermark, or None if it does not resynthesize."""
        return None


class LatentmarkAdapter(WatermarkAdapter):
    """Any `Watermarker`. A keyed backend uses a different key for each clip."""

    def __init__(self, watermarker: Watermarker, false_positive_rate: float | None = None) -> None:
        self.bits = watermarker.bits
        self._watermarker = watermarker
        self._false_positive_rate = validate_false_positive_rate(
            false_positive_rate, watermarker.implementation.default_false_positive_rate
        )

    def embed(self, clip: AudioClip, message: int, clip_index: int) -> AudioClip:
        watermarker = self._get_watermarker(clip_index)
        watermarked = embed_without_warning(watermarker, clip.waveform, clip.sample_rate, message)
        return AudioClip(watermarked, clip.sample_rate)

    def detect(self, clip: AudioClip, clip_index: int) -> TrialDetection:
        # `Watermarker.detect` does not return the presence probability, so the detector is driven directly.
        detector = self._get_watermarker(clip_index).get_detector_factory(self._false_positive_rate)()
        with inference_context(self._watermarker.device):
            detector.process_track([clip.waveform.to(self._watermarker.device)], clip.sample_rate)
            detection = detector.get_detection(clip.duration)
        presence_probability = detector.presence_probability
        return TrialDetection(
            detected=detection.detected,
            presence_probability=float(detection.detected) if presence_probability is None else presence_probability,
            best_guess=detection.best_guess % 2**self.bits,
            payload=None if detection.message is None else (detection.message, detection.bits),
        )

    def reconstruct(self, clip: AudioClip) -> AudioClip | None:
        if not self._watermarker.implementation.resynthesizes:
            return None
        return AudioClip(self._watermarker.reconstruct(clip.waveform, clip.sample_rate), clip.sample_rate)

    def _get_watermarker(self, clip_index: int) -> Watermarker:
        return self._watermarker.with_key(f"trial {clip_index}" if self._watermarker.keyed else None)


def assign_random_key(watermarker: Watermarker, rng: np.random.Generator, bits: int | None = None) -> Watermarker:
    """Return a copy of `watermarker` with a key drawn from `rng`, or with no key if its backend has none."""
    return watermarker.with_key(rng.bytes(KEY_BYTES) if watermarker.keyed else None, bits=bits)


def embed_without_warning(watermarker: Watermarker, waveform: Tensor, sample_rate: int, message: int) -> Tensor:
    """Suppress `WeakMarkWarning`: a benchmark counts a clip that cannot carry a watermark like any other."""
    with warnings.catch_warnings(action="ignore", category=WeakMarkWarning):
        return watermarker.embed(waveform, sample_rate, message=message)
