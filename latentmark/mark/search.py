"""Searches one chunk of soft chips for a key's watermarks, with a weighted Bonferroni correction."""

import math
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from latentmark.mark.beam_search import decode_messages
from latentmark.mark.code import PAYLOAD_BIT_COUNTS, Code
from latentmark.mark.significance import compute_critical_z
from latentmark.mark.sync import (
    NATS_PER_Z,
    Alignments,
    OffsetSynchronizer,
    SpreadingCodeSet,
    TimePitchSynchronizer,
    project_at_original_pitch,
)

MAIN_WINDOW_FRAMES = 1920
SHORT_WINDOW_FRAMES = (960, 480, 240, 120)
WARPED_WINDOW_FRAMES = 480  # "warped" windows are searched at every speed and pitch

# Fixed fractions of the false-positive rate. They sum to 1 over the window lengths, and over the payload sizes.
MAIN_WINDOW_BONFERRONI_WEIGHT = 0.6
SHORT_WINDOW_BONFERRONI_WEIGHT = 0.05  # for each length
WARPED_WINDOW_BONFERRONI_WEIGHT = 0.2
BONFERRONI_WEIGHT_BY_BITS = {16: 0.8, 32: 0.1, 64: 0.1}

# The number of alignments that are decoded in each window.
MAIN_WINDOW_ALIGNMENTS = 24
SHORT_WINDOW_ALIGNMENTS = 4
WARPED_WINDOW_ALIGNMENTS = 24

# Frames that a detection this significant covers are not searched at other speeds and pitches. A second watermark
# there, of another payload size, needs OVERLAPPING_THRESHOLD_FACTOR times the critical z-score.
CONCLUSIVE_LOG_P_VALUE = math.log(1e-12)
OVERLAPPING_THRESHOLD_FACTOR = 1.2

Synchronizer = OffsetSynchronizer | TimePitchSynchronizer


@dataclass(frozen=True)
class WindowDetection:
    """A message decoded in one window, with its alignment. Frames are counted from the chunk's start.

    Attributes:
        log_p_value: Corrected for every hypothesis of one key in the chunk.
        code: The code that it was decoded with.
        message: The most likely message.
        is_reliable: Whether every byte of the message is reliable.
        is_warped: Whether its speed and pitch were estimated, and not assumed to be the original ones.
        start_frame: The window's start.
        end_frame: The window's end, exclusive.
        origin_frame: The frame of slot 0.
        speed: The playback speed, as a factor.
        projected_chips: Shape (num_frames, NUM_CHIP_BANDS). The whole chunk's soft chips at the detected pitch.
    """

    log_p_value: float
    code: Code
    message: int
    is_reliable: bool
    is_warped: bool
    start_frame: int
    end_frame: int
    origin_frame: float
    speed: float
    projected_chips: np.ndarray


class ChunkSearch:
    """The key-independent state of the search in one chunk, which is at most about a minute long.

    Args:
        soft_chips: Shape (num_frames, NUM_SOFT_BANDS).
        false_positive_rate: Hypotheses that cannot become significant at this rate are pruned.
    """

    def __init__(self, soft_chips: Tensor, false_positive_rate: float) -> None:
        self.num_frames = len(soft_chips)
        self._false_positive_rate = false_positive_rate
        self._offset_synchronizer = _create_offset_synchronizer(project_at_original_pitch(soft_chips))
        self._warp_synchronizer = TimePitchSynchronizer(soft_chips, WARPED_WINDOW_FRAMES)

    def search_windows(self, code_set: SpreadingCodeSet, *, require_best_guess: bool) -> list[WindowDetection]:
        """Return one key's detections that may be significant. With require_best_guess, there is at least one."""
        detections = self._search_offsets(self._offset_synchronizer, code_set, require_best_guess)
        synchronizer = self._warp_synchronizer
        window_indices = np.flatnonzero(_find_unexplained_windows(synchronizer, detections))
        if len(window_indices) > 0:
            for alignments in synchronizer.find_alignments(code_set, window_indices, WARPED_WINDOW_ALIGNMENTS):
                detections += self._decode_windows(synchronizer, alignments, WARPED_WINDOW_BONFERRONI_WEIGHT)
        return detections

    def search_interval(
        self, code_set: SpreadingCodeSet, start_frame: int, end_frame: int, reference: WindowDetection
    ) -> list[WindowDetection]:
        """Search [start_frame, end_frame) at the speed and pitch of a reference detection elsewhere in the chunk.

        The Bonferroni weights of `search_windows` already sum to 1 and leave nothing for this search. So
        no p-value here is lower than the reference's, which keeps every one of them a valid bound.
        """
        speed = reference.speed
        frames = np.rint(np.arange(start_frame, end_frame - 1, 1 / speed)).astype(int)
        synchronizer = _create_offset_synchronizer(reference.projected_chips[frames])
        log_num_intervals = math.log(self.num_frames / (end_frame - start_frame))
        return [
            replace(
                reference,
                log_p_value=max(detection.log_p_value + log_num_intervals, reference.log_p_value),
                code=detection.code,
                message=detection.message,
                is_reliable=detection.is_reliable,
                start_frame=int(frames[detection.start_frame]),
                end_frame=int(frames[detection.end_frame - 1]) + 1,
                origin_frame=start_frame + detection.origin_frame / speed,
            )
            for detection in self._search_offsets(synchronizer, code_set, require_best_guess=False)
        ]

    def _search_offsets(
        self, synchronizer: OffsetSynchronizer, code_set: SpreadingCodeSet, require_best_guess: bool
    ) -> list[WindowDetection]:
        is_main_window = synchronizer.length_indices == 0
        window_weights = np.where(is_main_window, MAIN_WINDOW_BONFERRONI_WEIGHT, SHORT_WINDOW_BONFERRONI_WEIGHT)
        alignment_counts = np.where(is_main_window, MAIN_WINDOW_ALIGNMENTS, SHORT_WINDOW_ALIGNMENTS)
        alignments_by_code = synchronizer.find_alignments(code_set, alignment_counts)

        detections: list[WindowDetection] = []
        for alignments in sorted(alignments_by_code, key=lambda alignments: -alignments.peak_pilot_z):
            is_unexplained = _find_unexplained_windows(synchronizer, detections)
            threshold_factors = np.where(is_unexplained, 1.0, OVERLAPPING_THRESHOLD_FACTOR)
            if require_best_guess and alignments.code.bits == min(PAYLOAD_BIT_COUNTS):
                threshold_factors[is_main_window] = -np.inf
            detections += self._decode_windows(synchronizer, alignments, window_weights, threshold_factors)
        return detections

    def _decode_windows(
        self,
        synchronizer: Synchronizer,
        alignments: Alignments,
        window_weights: np.ndarray | float,
        threshold_factors: np.ndarray | float = 1.0,
    ) -> list[WindowDetection]:
        """Decode one code in every window, and correct the p-values.

        Args:
            synchronizer: The source of the alignments.
            alignments: The hypotheses to decode.
            window_weights: Scalar or shape (num_windows,). The Bonferroni weight of each window's length.
            threshold_factors: Scalar or shape (num_windows,). The weakest watermark to look for, as a multiple of
                the critical z-score.
        """
        code = alignments.code
        # Pruned hypotheses are counted as if they had been tested.
        hypothesis_counts = 2.0**code.bits * synchronizer.hypothesis_counts
        log_bonferroni_factors = np.log(hypothesis_counts / (BONFERRONI_WEIGHT_BY_BITS[code.bits] * window_weights))
        min_z = threshold_factors * compute_critical_z(self._false_positive_rate, log_bonferroni_factors)
        initial_scores = alignments.log_prior_weights / NATS_PER_Z

        detections = []
        for decoded in decode_messages(code, alignments.folded_chips, alignments.window_indices, initial_scores, min_z):
            index = decoded.alignment_index
            window_index = alignments.window_indices[index]
            log_p_value = decoded.log_p_value + log_bonferroni_factors[window_index]
            pitch_index = alignments.pitch_indices[index]
            detections.append(
                WindowDetection(
                    log_p_value=float(log_p_value - alignments.log_prior_weights[index]),
                    code=code,
                    message=decoded.message,
                    is_reliable=decoded.is_reliable,
                    is_warped=isinstance(synchronizer, TimePitchSynchronizer),
                    start_frame=int(synchronizer.start_frames[window_index]),
                    end_frame=int(synchronizer.end_frames[window_index]),
                    origin_frame=float(alignments.origin_frames[index]),
                    speed=float(alignments.speeds[index]),
                    projected_chips=synchronizer.projected_chips[pitch_index, : synchronizer.end_frames[-1]],
                )
            )
        return detections


def _create_offset_synchronizer(projected_chips: np.ndarray) -> OffsetSynchronizer:
    short_lengths = [length for length in SHORT_WINDOW_FRAMES if length < len(projected_chips)]
    return OffsetSynchronizer(projected_chips, [MAIN_WINDOW_FRAMES, *short_lengths])


def _find_unexplained_windows(synchronizer: Synchronizer, detections: list[WindowDetection]) -> np.ndarray:
    """Return a mask of shape (num_windows,): whether a window has a frame that no conclusive detection covers."""
    is_unexplained = np.ones(synchronizer.end_frames[-1], bool)
    for detection in detections:
        is_conclusive = detection.is_reliable and detection.log_p_value < CONCLUSIVE_LOG_P_VALUE
        # A longer window can be significant even if most of it has no watermark.
        if is_conclusive and detection.end_frame - detection.start_frame <= WARPED_WINDOW_FRAMES:
            is_unexplained[detection.start_frame : detection.end_frame] = False
    num_unexplained_before = np.concatenate([[0], is_unexplained.cumsum()])
    return num_unexplained_before[synchronizer.end_frames] > num_unexplained_before[synchronizer.start_frames]
