"""Synchronization: estimates the offset, speed and pitch of the chips in each window by correlating with the pilot.

A synchronizer's state does not depend on the key, so all keys share it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from latentmark.mark.code import CHIPS_PER_PERIOD, PAYLOAD_BIT_COUNTS, Code
from latentmark.mark.grid import (
    FRAMES_PER_SLOT,
    NUM_CHIP_BANDS,
    NUM_SOFT_BANDS,
    PERIOD_FRAMES,
    PERIOD_SLOTS,
    compute_band_projection,
)

MAX_WARP_FACTOR = 1.25  # speed and pitch are searched from 1 / MAX_WARP_FACTOR to MAX_WARP_FACTOR
NUM_PITCHES = 7
MAX_TIMING_ERROR_FRAMES = 0.6  # at a window's edge, for the nearest speed on the search grid
NUM_HARMONICS = 44  # of the period: the pilot is matched up to 24 Hz, where the chips' spectrum ends
FFT_OVERSAMPLING = 6  # the zero-padding factor of a window's FFT

# Most audio starts where it was watermarked, and the next commonest case is a codec's delay, so those offsets need
# less evidence than cropped audio does. Each pair is a Bonferroni weight and the number of offsets that share it.
OFFSET_WEIGHT_GROUPS = ((0.35, 1), (0.15, 14), (0.5, PERIOD_FRAMES - 15))
_OFFSET_WEIGHTS = np.concatenate([np.full(count, weight / count) for weight, count in OFFSET_WEIGHT_GROUPS])
_OFFSET_LOG_PRIOR_WEIGHTS = np.log(_OFFSET_WEIGHTS / _OFFSET_WEIGHTS.min())
NATS_PER_Z = 7.0  # near the detection threshold, one more unit of z lowers the log p-value by this much

_NUM_CODES = len(PAYLOAD_BIT_COUNTS)
_NORM_EPSILON = 1e-24


class SpreadingCodeSet:
    """One key's code for each payload size, with the pilot templates that the synchronizers correlate with.

    Attributes:
        codes: The codes, by payload size in bits.
    """

    def __init__(self, key: bytes) -> None:
        self._key = key
        self.codes = {bits: Code(key, bits) for bits in PAYLOAD_BIT_COUNTS}

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        """Leave the cached tables out of pickles and copies, so that use does not change a pickle."""
        return SpreadingCodeSet, (self._key,)

    @cached_property
    def pilots(self) -> Tensor:
        """Shape (num_codes, PERIOD_SLOTS, NUM_CHIP_BANDS), in the order of `codes`."""
        return torch.stack([code.generate_pilot() for code in self.codes.values()])

    @cached_property
    def delayed_pilots(self) -> Tensor:
        """Shape (num_codes * PERIOD_SLOTS, CHIPS_PER_PERIOD). Each pilot, delayed by 0 to PERIOD_SLOTS - 1 slots."""
        # A cyclic delay of d slots is an advance of PERIOD_SLOTS - d.
        return _view_cyclic_advances(self.pilots.flatten(1))[:, 1:].flip(1).flatten(0, 1)

    @cached_property
    def pilot_spectra(self) -> Tensor:
        """Shape (NUM_HARMONICS, 2 * num_codes * NUM_PITCHES, 2 * NUM_SOFT_BANDS).

        For each harmonic, the real matrix that multiplies a complex spectrum by the conjugate of each
        pitch-shifted pilot and sums over bands. The first half of its rows gives the real parts, and the
        second half the imaginary parts.
        """
        shifted_pilots = self.pilots[:, None] @ _get_pitch_projections().mT  # far cheaper than shifting the audio
        spectra = torch.fft.fft(shifted_pilots.flatten(0, 1), dim=1)[:, :NUM_HARMONICS].transpose(0, 1)
        return torch.view_as_real(torch.cat([spectra, 1j * spectra], dim=1)).flatten(2)


@dataclass(frozen=True)
class Alignments:
    """Synchronization hypotheses for one code. Each array has one row for each hypothesis.

    Slot i of the chips is centered on frame `origin_frame + i * FRAMES_PER_SLOT / speed`.

    Attributes:
        code: The code whose pilot was matched.
        folded_chips: Shape (num_alignments, CHIPS_PER_PERIOD). The window's soft chips, summed over the
            periods and then scaled to unit norm. Normalizing before folding would invalidate the
            false-positive bound on looped audio.
        window_indices: Indices into the synchronizer's windows.
        origin_frames: The frame of slot 0.
        speeds: The playback speed, as a factor.
        pitch_indices: Indices into axis 0 of the synchronizer's `projected_chips`.
        log_prior_weights: The log of the hypothesis's Bonferroni weight over the smallest such weight.
        peak_pilot_z: The code's best pilot z-score, which orders the codes. Only `OffsetSynchronizer` sets it.
    """

    code: Code
    folded_chips: np.ndarray
    window_indices: np.ndarray
    origin_frames: np.ndarray
    speeds: np.ndarray
    pitch_indices: np.ndarray
    log_prior_weights: np.ndarray
    peak_pilot_z: float = 0.0


class OffsetSynchronizer:
    """Searches every offset at one speed and pitch, in half-overlapping windows of several lengths.

    Args:
        projected_chips: Shape (num_frames, NUM_CHIP_BANDS). The soft chips in the chip bands.
        window_lengths: In frames.

    Attributes:
        length_indices: Shape (num_windows,). Each window's index into window_lengths.
        start_frames: Shape (num_windows,).
        end_frames: Shape (num_windows,), exclusive.
        hypothesis_counts: Shape (num_windows,). The Bonferroni factor of the least probable offset, over all
            windows of the same length.
        projected_chips: The argument, with a leading pitch axis of size 1.
    """

    def __init__(self, projected_chips: np.ndarray, window_lengths: Sequence[int]) -> None:
        num_frames = len(projected_chips)
        starts_by_length = [_compute_window_starts(num_frames, length) for length in window_lengths]
        window_counts = np.array([len(starts) for starts in starts_by_length])
        self.length_indices = np.repeat(np.arange(len(window_lengths)), window_counts)
        self.start_frames = np.concatenate(starts_by_length)
        self.end_frames = np.minimum(self.start_frames + np.array(window_lengths)[self.length_indices], num_frames)
        self.hypothesis_counts = window_counts[self.length_indices] / _OFFSET_WEIGHTS.min()
        self.projected_chips = projected_chips[None]
        self._folded_chips = torch.from_numpy(self._fold_windows())
        self._advanced_chips = _view_cyclic_advances(self._folded_chips).numpy()

    def find_alignments(self, code_set: SpreadingCodeSet, alignment_counts: np.ndarray) -> list[Alignments]:
        """Return, for each code, the alignment_counts[i] best offsets in window i."""
        correlations = code_set.delayed_pilots @ self._folded_chips.T
        # Shape (num_codes, num_windows, PERIOD_FRAMES), where offset = slot * FRAMES_PER_SLOT + frame in the slot.
        correlations = correlations.view(_NUM_CODES, PERIOD_SLOTS, -1, FRAMES_PER_SLOT).transpose(1, 2).flatten(2)
        scores = correlations + torch.from_numpy(_OFFSET_LOG_PRIOR_WEIGHTS / NATS_PER_Z).float()
        max_count = int(alignment_counts.max())
        top_scores, top_offsets = scores.topk(max_count)
        window_indices, ranks = np.nonzero(np.arange(max_count) < alignment_counts[:, None])

        offsets_by_code = top_offsets.numpy()[:, window_indices, ranks]
        speeds = np.ones(len(window_indices))
        pitch_indices = np.zeros_like(window_indices)
        alignments = []
        for code, code_scores, offsets in zip(
            code_set.codes.values(), top_scores.numpy(), offsets_by_code, strict=True
        ):
            slot_offsets, frames_in_slot = np.divmod(offsets, FRAMES_PER_SLOT)
            alignments.append(
                Alignments(
                    code=code,
                    folded_chips=self._advanced_chips[window_indices * FRAMES_PER_SLOT + frames_in_slot, slot_offsets],
                    window_indices=window_indices,
                    origin_frames=offsets,
                    speeds=speeds,
                    pitch_indices=pitch_indices,
                    log_prior_weights=_OFFSET_LOG_PRIOR_WEIGHTS[offsets],
                    peak_pilot_z=code_scores.max() * code.num_sections**0.5,  # the pilot is one of the sections
                )
            )
        return alignments

    def _fold_windows(self) -> np.ndarray:
        """Fold every window onto one period, once for each frame in a slot.

        Returns:
            Shape (num_windows * FRAMES_PER_SLOT, CHIPS_PER_PERIOD), with unit-norm rows.
        """
        # Row f of prefix_sums is the sum of frames f - PERIOD_FRAMES, f - 2 * PERIOD_FRAMES and so on, so a
        # window's fold is the difference of two rows.
        num_frames = self.projected_chips.shape[1]
        periods = np.zeros((1 + math.ceil(num_frames / PERIOD_FRAMES), PERIOD_FRAMES, NUM_CHIP_BANDS), np.float32)
        periods[1:].reshape(-1, NUM_CHIP_BANDS)[:num_frames] = self.projected_chips[0]
        prefix_sums = periods.cumsum(axis=0).reshape(-1, NUM_CHIP_BANDS)
        phases = np.arange(PERIOD_FRAMES).reshape(PERIOD_SLOTS, FRAMES_PER_SLOT).T

        def sum_frames_before(boundaries: np.ndarray) -> np.ndarray:
            boundaries = boundaries[:, None, None]
            next_frames_in_phase = boundaries + (phases - boundaries) % PERIOD_FRAMES
            return prefix_sums.take(next_frames_in_phase, axis=0)

        folded_chips = sum_frames_before(self.end_frames) - sum_frames_before(self.start_frames)
        return normalize_in_place(folded_chips.reshape(-1, CHIPS_PER_PERIOD))


class TimePitchSynchronizer:
    """Searches every offset, speed and pitch, in half-overlapping windows of one length.

    Args:
        soft_chips: Shape (num_frames, NUM_SOFT_BANDS).
        window_length: In frames.

    Attributes:
        start_frames: Shape (num_windows,).
        end_frames: Shape (num_windows,), exclusive.
        hypothesis_counts: Shape (num_windows,). The number of alignments in all windows together.
    """

    def __init__(self, soft_chips: Tensor, window_length: int) -> None:
        self._soft_chips = soft_chips
        self._window_length = min(window_length, len(soft_chips))
        self.start_frames = _compute_window_starts(len(soft_chips), window_length)
        self.end_frames = self.start_frames + self._window_length
        # The nearest speed is off by up to half a grid step, and the window's edge is half a window from its center.
        num_speed_steps = math.ceil(math.log(MAX_WARP_FACTOR) * self._window_length / (4 * MAX_TIMING_ERROR_FRAMES))
        self._speeds = _compute_warp_factors(num_speed_steps)
        num_windows = len(self.start_frames)
        self.hypothesis_counts = np.full(num_windows, num_windows * len(self._speeds) * NUM_PITCHES * PERIOD_FRAMES)

    @cached_property
    def projected_chips(self) -> np.ndarray:
        """Shape (NUM_PITCHES, num_frames + 1, NUM_CHIP_BANDS). The chip bands at each pitch, and a frame of zeros."""
        return (F.pad(self._soft_chips, (0, 0, 0, 1)) @ _get_pitch_projections()).numpy()

    def find_alignments(
        self, code_set: SpreadingCodeSet, window_indices: np.ndarray, alignment_count: int
    ) -> list[Alignments]:
        """Return, for each code and window, the alignment_count best (pitch, speed) pairs, each at its best offset."""
        alignment_count = min(alignment_count, NUM_PITCHES * len(self._speeds))
        # One window at a time, so that the correlations stay in the CPU cache.
        peaks = [self._find_pilot_peaks(code_set, window_index, alignment_count) for window_index in window_indices]
        warp_indices, offsets = np.concatenate(peaks, axis=2)
        pitch_indices, speed_indices = np.divmod(warp_indices, len(self._speeds))
        speeds = self._speeds[speed_indices]
        window_indices = window_indices.repeat(alignment_count)
        origin_frames = self.start_frames[window_indices] + self._window_length // 2 + offsets / speeds
        folded_chips = self._fold_windows(window_indices, origin_frames, speeds, pitch_indices)
        return [
            Alignments(
                code=code,
                folded_chips=folded_chips[code_index],
                window_indices=window_indices,
                origin_frames=origin_frames[code_index],
                speeds=speeds[code_index],
                pitch_indices=pitch_indices[code_index],
                log_prior_weights=np.zeros(len(window_indices)),
            )
            for code_index, code in enumerate(code_set.codes.values())
        ]

    def _find_pilot_peaks(
        self, code_set: SpreadingCodeSet, window_index: int, num_peaks: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Cross-correlate one window with every pilot, in the frequency domain.

        Returns:
            warp_indices and offsets, each of shape (num_codes, num_peaks). A warp index is
            pitch_index * num_speeds + speed_index. An offset is in unwarped frames from the window's center.
        """
        synthesis_matrix = _get_fourier_synthesis_matrix()
        cross_spectra = code_set.pilot_spectra @ self._window_harmonics[window_index].mT
        cross_spectra = cross_spectra.view(2 * NUM_HARMONICS, _NUM_CODES, -1)
        # Every second offset is enough to rank the warps.
        coarse_peaks = (synthesis_matrix[::2] @ cross_spectra.flatten(1)).amax(dim=0).view(_NUM_CODES, -1)
        warp_indices = coarse_peaks.topk(num_peaks).indices
        top_spectra = cross_spectra.gather(2, warp_indices.expand(2 * NUM_HARMONICS, -1, -1))
        correlations = (top_spectra.flatten(1).T @ synthesis_matrix.T).numpy()
        return warp_indices.numpy(), correlations.argmax(axis=1).reshape(_NUM_CODES, num_peaks)

    @cached_property
    def _window_harmonics(self) -> list[Tensor]:
        """Each window's Fourier coefficients at each speed, with shape (NUM_HARMONICS, num_speeds, 2 * NUM_SOFT_BANDS).

        A speed change only scales the frequencies of the period's harmonics, so one zero-padded FFT,
        with its time origin at the window's center, serves every speed.
        """
        fft_periods = 2 * math.ceil(FFT_OVERSAMPLING * self._window_length / PERIOD_FRAMES / 2)
        center = self._window_length // 2
        windows = self._soft_chips.unfold(0, self._window_length, 1)[self.start_frames]
        padding = windows.new_zeros(len(windows), NUM_SOFT_BANDS, fft_periods * PERIOD_FRAMES - self._window_length)
        spectra = torch.fft.rfft(torch.cat([windows[..., center:], padding, windows[..., :center]], dim=2))

        harmonic_bins = np.rint(np.arange(NUM_HARMONICS)[:, None] * fft_periods * self._speeds).astype(int)
        real_spectra = torch.view_as_real(spectra[..., : harmonic_bins.max() + 1].mT.contiguous()).flatten(2)
        flat_bins = torch.from_numpy(harmonic_bins.ravel())
        return [spectrum.index_select(0, flat_bins).view(*harmonic_bins.shape, -1) for spectrum in real_spectra]

    def _fold_windows(
        self, window_indices: np.ndarray, origin_frames: np.ndarray, speeds: np.ndarray, pitch_indices: np.ndarray
    ) -> np.ndarray:
        """Sample the frame nearest to each slot's center, and sum over the periods in the window.

        Args:
            window_indices: Shape (num_alignments,).
            origin_frames: Shape (num_codes, num_alignments), as are speeds and pitch_indices.

        Returns:
            Shape (num_codes, num_alignments, CHIPS_PER_PERIOD), with unit norm along the last axis.
        """
        start_frames = self.start_frames[window_indices]
        slot_lengths = FRAMES_PER_SLOT / speeds
        first_slots = np.ceil((start_frames - 0.5 - origin_frames) / slot_lengths)
        # Relative to the window's start. The added 0.5 turns the truncation below into rounding.
        first_slot_frames = (origin_frames + first_slots * slot_lengths - start_frames + 0.5).clip(min=0)

        # Shape (max_periods, num_codes, num_alignments, PERIOD_SLOTS): every recurrence of each slot of the period.
        max_periods = math.ceil((self._window_length + 1) * MAX_WARP_FACTOR / PERIOD_FRAMES)
        slots_after_first = (np.arange(PERIOD_SLOTS) - first_slots.astype(int)[..., None]) % PERIOD_SLOTS
        slots_after_first = slots_after_first + PERIOD_SLOTS * np.arange(max_periods)[:, None, None, None]
        frames_after_first = slots_after_first.astype(np.float32) * slot_lengths.astype(np.float32)[..., None]
        frames_in_window = (first_slot_frames.astype(np.float32)[..., None] + frames_after_first).astype(np.int32)

        # embedding_bag gathers and sums in one pass. Slots past the window's end select a frame of zeros.
        table = torch.from_numpy(self.projected_chips).flatten(0, 1)
        rows_per_pitch = self.projected_chips.shape[1]
        zero_row = rows_per_pitch - 1
        window_rows = (start_frames + pitch_indices * rows_per_pitch)[..., None]
        rows = np.where(frames_in_window < self._window_length, window_rows + frames_in_window, zero_row)
        folded_chips = F.embedding_bag(torch.from_numpy(rows.reshape(max_periods, -1).T), table, mode="sum")
        return normalize_in_place(folded_chips.numpy().reshape(*origin_frames.shape, CHIPS_PER_PERIOD))


def project_at_original_pitch(soft_chips: Tensor) -> np.ndarray:
    """Map shape (num_frames, NUM_SOFT_BANDS) to (num_frames, NUM_CHIP_BANDS)."""
    return (soft_chips @ _get_pitch_projections()[NUM_PITCHES // 2]).numpy()


def normalize_in_place(vectors: np.ndarray) -> np.ndarray:
    """Scale the last axis to unit L2 norm, and return the same array. Zero vectors stay zero."""
    vectors /= np.sqrt(np.einsum("...i,...i", vectors, vectors) + _NORM_EPSILON)[..., None]
    return vectors


def _compute_window_starts(num_frames: int, window_length: int) -> np.ndarray:
    """Space windows evenly from the first frame to the last, with at least 50% overlap."""
    last_start = max(num_frames - window_length, 0)
    num_hops = math.ceil(2 * last_start / window_length)
    return np.rint(np.arange(num_hops + 1) * (last_start / max(num_hops, 1))).astype(int)


def _view_cyclic_advances(periods: Tensor) -> Tensor:
    """Map shape (n, CHIPS_PER_PERIOD) to (n, PERIOD_SLOTS + 1, CHIPS_PER_PERIOD), where [:, i] starts at slot i."""
    return torch.cat([periods, periods], dim=1).unfold(1, CHIPS_PER_PERIOD, NUM_CHIP_BANDS)


def _compute_warp_factors(num_steps: int) -> np.ndarray:
    """Return 2 * num_steps + 1 log-spaced factors from 1 / MAX_WARP_FACTOR to MAX_WARP_FACTOR."""
    return MAX_WARP_FACTOR ** (np.arange(-num_steps, num_steps + 1) / num_steps)


@cache
def _get_pitch_projections() -> Tensor:
    """Return shape (NUM_PITCHES, NUM_SOFT_BANDS, NUM_CHIP_BANDS). The middle matrix is for the original pitch."""
    return compute_band_projection(torch.from_numpy(_compute_warp_factors(NUM_PITCHES // 2)).float())


@cache
def _get_fourier_synthesis_matrix() -> Tensor:
    """Return the truncated inverse real DFT over one period, with shape (PERIOD_FRAMES, 2 * NUM_HARMONICS)."""
    angles = 2 * np.pi * np.outer(np.arange(PERIOD_FRAMES), np.arange(NUM_HARMONICS)) / PERIOD_FRAMES
    weights = np.where(np.arange(NUM_HARMONICS) == 0, 1, 2)  # each positive frequency stands for its negative too
    basis = np.stack([weights * np.cos(angles), -weights * np.sin(angles)], axis=2)
    return torch.from_numpy(basis).flatten(1).float()
