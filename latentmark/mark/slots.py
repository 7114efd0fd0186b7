"""Soft chips sampled at the slots of an alignment, and their log-likelihood ratios.

The model is `chip = gain * soft_chip + noise`, with noise of unit variance. Against chips that are
independent of the audio, a slot's log-likelihood ratio is `gain * (correlation - gain * energy / 2)`.
The chip estimator scales its output by its confidence, so the gain varies little with the noise level.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from latentmark.mark.change_points import find_max_subarray
from latentmark.mark.grid import FRAMES_PER_SLOT, NUM_CHIP_BANDS, PERIOD_SLOTS
from latentmark.mark.search import WindowDetection
from latentmark.mark.sync import normalize_in_place


@dataclass(frozen=True)
class SlotCorrelations:
    """The sufficient statistics of one chip pattern. Both arrays have shape (num_slots,).

    Attributes:
        correlations: The sum over bands of soft chip times chip.
        energies: The sum of the squared soft chips, over the bands in which the pattern is not zero.
    """

    correlations: np.ndarray
    energies: np.ndarray

    def __getitem__(self, slots: slice) -> "SlotCorrelations":
        return SlotCorrelations(self.correlations[slots], self.energies[slots])

    def estimate_gain(self) -> float:
        """Return the least-squares gain."""
        return float(self.correlations.sum() / self.energies.sum())

    def compute_log_likelihood_ratios(self, gain: float) -> np.ndarray:
        """Return shape (num_slots,), in nats."""
        return gain * (self.correlations - gain * self.energies / 2)

    def find_watermarked_slots(self, window: slice) -> tuple[slice, float]:
        """Return the part of a detection's window that carries the pattern, and the gain that selected it."""
        slots = window
        for _ in range(2):  # the second pass estimates the gain without the unwatermarked part of the window
            gain = self[slots].estimate_gain()
            start, end = find_max_subarray(self[slots].compute_log_likelihood_ratios(gain))
            slots = slice(slots.start + start, slots.start + end)
        return slots, gain

    def compute_evidence(self) -> float:
        """Return the total log-likelihood ratio at the best non-negative gain, which is z**2 / 2 without folding."""
        correlation = self.correlations.sum()
        return float(correlation**2 / (2 * self.energies.sum())) if correlation > 0 else 0.0


@dataclass(frozen=True)
class SlotSequence:
    """The soft chips of consecutive slots.

    Attributes:
        frames: Shape (num_slots,), ascending. The frame nearest to each slot's center.
        period_indices: Shape (num_slots,). Each slot's index in the period.
        soft_chips: Shape (num_slots, NUM_CHIP_BANDS).
    """

    frames: np.ndarray
    period_indices: np.ndarray
    soft_chips: np.ndarray

    @classmethod
    def from_detection(cls, detection: WindowDetection) -> Self:
        """Extrapolate a detection's alignment over its whole chunk."""
        num_frames = len(detection.projected_chips)
        slot_length = FRAMES_PER_SLOT / detection.speed
        first_slot = np.floor(-detection.origin_frame / slot_length)
        last_slot = (num_frames - detection.origin_frame) / slot_length
        slot_indices = np.arange(first_slot, last_slot + 1).astype(int)
        frames = np.rint(detection.origin_frame + slot_indices * slot_length).astype(int)
        in_chunk = slice(*np.searchsorted(frames, [0, num_frames]))
        soft_chips = detection.projected_chips[frames[in_chunk]].astype(np.float64)
        return cls(frames[in_chunk], slot_indices[in_chunk] % PERIOD_SLOTS, soft_chips)

    @classmethod
    def concatenate(cls, sequences: list["SlotSequence"]) -> Self:
        return cls(
            np.concatenate([sequence.frames for sequence in sequences]),
            np.concatenate([sequence.period_indices for sequence in sequences]),
            np.concatenate([sequence.soft_chips for sequence in sequences]),
        )

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, slots: slice) -> "SlotSequence":
        return SlotSequence(self.frames[slots], self.period_indices[slots], self.soft_chips[slots])

    def find_slots(self, start_frame: float, end_frame: float) -> slice:
        """Return the slots whose frames lie in [start_frame, end_frame)."""
        start, end = np.searchsorted(self.frames, [start_frame, end_frame]).tolist()
        return slice(start, end)

    def correlate(self, pattern: np.ndarray) -> SlotCorrelations:
        """Correlate with a pattern of shape (PERIOD_SLOTS, NUM_CHIP_BANDS). Its zeros are left out of the test."""
        products = self.soft_chips * pattern[self.period_indices]
        return SlotCorrelations(np.einsum("sb->s", products), np.einsum("sb,sb->s", products, products))

    def fold(self) -> np.ndarray:
        """Sum over the periods and scale to unit norm. The result has shape (CHIPS_PER_PERIOD,)."""
        folded_chips = np.zeros((PERIOD_SLOTS, NUM_CHIP_BANDS))
        np.add.at(folded_chips, self.period_indices, self.soft_chips)
        return normalize_in_place(folded_chips.astype(np.float32).ravel())
