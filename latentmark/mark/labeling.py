"""Joint segmentation of a chunk in which several messages of one code compete.

Messages with the same leading bytes share those sections: 4 of 6 for consecutive 32-bit messages, and
8 of 10 for 64-bit ones. Tested by itself, each of them seems present wherever another one is in phase
with it. So every slot is assigned to one hypothesis, in two Viterbi passes:

1. Choose the alignment of each slot, among those of the detections.
2. Label the aligned slots. All messages are scored on the same samples, so their shared chips cancel,
   and a boundary depends only on the chips in which they differ.

A label is a decoded message, no watermark, or the leading sections of a decoded message with an unknown
remainder. The last kind exposes a piece that no window decoded, which is then decoded by itself.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from latentmark.mark.beam_search import decode_messages
from latentmark.mark.change_points import CUSUM_THRESHOLD, EDGE_SNAP_SLOTS, find_max_subarray, find_viterbi_runs
from latentmark.mark.grid import FRAMES_PER_SLOT
from latentmark.mark.search import WindowDetection
from latentmark.mark.segments import FrameSegment, WatermarkId
from latentmark.mark.significance import bound_suffix_log_p_values
from latentmark.mark.slots import SlotSequence

SWITCH_PENALTY = CUSUM_THRESHOLD / 2  # nats; an interruption takes two switches, and so costs what ends a CUSUM run
# Silence is evidence neither way. Subtracting this fraction of the mean score from every slot leaves it unlabeled.
SILENCE_PENALTY_FRACTION = 0.05
MAX_LABELING_PASSES = 4  # each pass can decode further messages; the limit bounds the time spent on a chunk
MIN_SUPERPOSED_EVIDENCE = 20.0  # nats that a message's distinctive chips need inside another message's run


class _Label(NamedTuple):
    """The hypothesis that a message's first num_sections sections are present. It says nothing about the rest."""

    message: int
    num_sections: int


@dataclass(frozen=True)
class _Run:
    """Consecutive slots with one label, and the result of reading them.

    Attributes:
        message: The most likely message. It can differ from the label's.
        is_reliable: Whether every byte of that message is reliable.
    """

    label: _Label
    slots: slice
    message: int
    is_reliable: bool
    log_p_value: float


class JointSegmentation:
    """Assigns each slot of a chunk to at most one message.

    Args:
        detections: The chunk's significant and reliable detections of one code. There is at least one.

    Attributes:
        messages: Those of the detections, and those that were decoded from runs of slots.
    """

    def __init__(self, detections: list[WindowDetection]) -> None:
        self._detections = sorted(detections, key=lambda detection: detection.log_p_value)
        self._code = detections[0].code
        self._num_frames = len(detections[0].projected_chips)
        self._chips_by_message: dict[int, np.ndarray] = {}
        self.messages = {detection.message for detection in detections}
        self._alignments = _sample_distinct_alignments(self._detections)
        self._gain = self._estimate_gain()
        self._slots = self._select_aligned_slots()
        for _ in range(MAX_LABELING_PASSES):
            self._runs = self._read_runs(self._label_slots())
            new_messages = {run.message for run in self._runs if run.is_reliable} - self.messages
            if not new_messages:
                break
            self.messages |= new_messages

    def build_segments(self, key_index: int) -> list[FrameSegment]:
        """Return one segment for each run, whether or not it is significant. They do not overlap."""
        frames = self._slots.frames
        boundaries = [0, *((frames[:-1] + frames[1:]) / 2).tolist(), self._num_frames]
        return [
            FrameSegment(
                start_frame=boundaries[run.slots.start],
                end_frame=boundaries[run.slots.stop],
                watermark=WatermarkId(key_index, self._code.bits, run.message),
                is_reliable=run.is_reliable,
                log_p_value=run.log_p_value,
                evidence=self._slots[run.slots].correlate(self._get_pattern(run.label)).compute_evidence(),
            )
            for run in self._runs
        ]

    def has_undecoded_message(self) -> bool:
        """Return whether a run has a message's leading sections, and conclusively lacks the others."""
        for run in self._runs:
            remainder = self._get_chips(run.label.message) - self._get_pattern(run.label)
            if self._score_slots(self._slots[run.slots], remainder).sum() < -CUSUM_THRESHOLD:
                return True
        return False

    def find_superposed_messages(self) -> set[int]:
        """Return the detected messages that one label for each slot cannot describe.

        In audio that was watermarked twice, a message's distinctive chips are present in the other message's
        runs. Both messages are then returned, as is any detected message that has no reliable run.
        """
        reliable_runs = [run for run in self._runs if run.is_reliable]
        detected_messages = {detection.message for detection in self._detections}
        superposed = detected_messages - {run.message for run in reliable_runs}

        # Shape (num_frames,). Each frame's index into reliable_runs, or -1.
        run_indices = np.full(self._num_frames, -1)
        for run_index, run in enumerate(reliable_runs):
            frames = self._slots.frames[run.slots]
            run_indices[frames[0] : frames[-1] + 1] = run_index

        for detection, slots in self._alignments:
            slot_run_indices = run_indices[slots.frames]
            rival_run_indices = [index for index, run in enumerate(reliable_runs) if run.message != detection.message]
            pattern = self._code.select_distinctive_chips(detection.message, self.messages)
            scores = self._score_slots(slots, pattern) * np.isin(slot_run_indices, rival_run_indices)
            interval = slice(*find_max_subarray(scores))
            if scores[interval].sum() > MIN_SUPERPOSED_EVIDENCE:
                shared_run_indices = set(slot_run_indices[interval][scores[interval] > 0].tolist())
                superposed |= {detection.message, *(reliable_runs[index].message for index in shared_run_indices)}
        return superposed & detected_messages

    def _estimate_gain(self) -> float:
        """Return the median gain of the alignments. It leaves out shared chips, which a neighbor may contribute."""
        gains = []
        for detection, slots in self._alignments:
            statistics = slots.correlate(self._code.select_distinctive_chips(detection.message, self.messages))
            _, gain = statistics.find_watermarked_slots(slots.find_slots(detection.start_frame, detection.end_frame))
            gains.append(gain)
        return float(np.median(gains))

    def _select_aligned_slots(self) -> SlotSequence:
        """Run the first Viterbi pass. Alignments differ in their slots, so scores are pooled on a common time grid."""
        num_bins = math.ceil(self._num_frames / FRAMES_PER_SLOT)
        scores = np.empty((num_bins, len(self._alignments)))
        for alignment_index, (detection, slots) in enumerate(self._alignments):
            slot_scores = self._score_slots(slots, self._get_chips(detection.message))
            scores[:, alignment_index] = np.bincount(slots.frames // FRAMES_PER_SLOT, slot_scores, num_bins)

        selected = []
        for alignment_index, start_bin, end_bin in find_viterbi_runs(scores, SWITCH_PENALTY):
            _, slots = self._alignments[alignment_index]
            selected.append(slots[slots.find_slots(start_bin * FRAMES_PER_SLOT, end_bin * FRAMES_PER_SLOT)])
        return SlotSequence.concatenate(selected)

    def _label_slots(self) -> list[tuple[_Label, slice]]:
        """Run the second Viterbi pass, and return the runs that carry a watermark."""
        message_labels = [_Label(message, self._code.num_sections) for message in sorted(self.messages)]
        labels = message_labels + self._list_prefix_labels()
        scores = np.stack([self._score_slots(self._slots, self._get_pattern(label)) for label in labels], axis=1)
        mean_score = scores[:, : len(message_labels)].max(axis=1).clip(min=0).mean()
        scores -= SILENCE_PENALTY_FRACTION * mean_score
        unwatermarked_scores = np.zeros((len(scores), 1))

        runs = []
        for state, start, end in find_viterbi_runs(np.hstack([scores, unwatermarked_scores]), SWITCH_PENALTY):
            if state < len(labels):
                runs.append((labels[state], _trim_run(scores[:, state], start, end)))
        return runs

    def _list_prefix_labels(self) -> list[_Label]:
        """Return one label for each distinct proper prefix of the messages. The empty prefix is the pilot alone."""
        labels_by_prefix = {}
        for message in sorted(self.messages):
            payload = message.to_bytes(self._code.num_bytes, "big")
            for prefix_length in range(self._code.num_bytes):
                labels_by_prefix[payload[:prefix_length]] = _Label(message, 1 + prefix_length)
        return list(labels_by_prefix.values())

    def _read_runs(self, labeled_slots: list[tuple[_Label, slice]]) -> list[_Run]:
        """Give each run the result of its best detection, or decode it by itself if it has none.

        A detection counts for one run only: that of its message which overlaps its window most.
        """
        runs: dict[int, _Run] = {}
        for detection in self._detections:
            window = self._slots.find_slots(detection.start_frame, detection.end_frame)
            overlaps = [
                min(slots.stop, window.stop) - max(slots.start, window.start)
                if label == _Label(detection.message, self._code.num_sections)
                else 0
                for label, slots in labeled_slots
            ]
            if max(overlaps, default=0) > 0:
                run_index = int(np.argmax(overlaps))
                label, slots = labeled_slots[run_index]
                runs.setdefault(run_index, _Run(label, slots, detection.message, True, detection.log_p_value))
        return [runs.get(index) or self._decode_run(label, slots) for index, (label, slots) in enumerate(labeled_slots)]

    def _decode_run(self, label: _Label, slots: slice) -> _Run:
        folded_chips = self._slots[slots].fold()
        best, *_ = decode_messages(
            self._code,
            folded_chips[None],
            window_indices=np.zeros(1, int),
            initial_scores=np.zeros(1),
            min_z=np.full(1, -np.inf),
        )
        # The p-value tests the label's chips, corrected for every label and interval. The labels come from the
        # detections, so it is a valid bound only because it is never lower than theirs.
        products = folded_chips * self._get_pattern(label).ravel()
        log_p_value = bound_suffix_log_p_values(products[None, None], num_suffixes=1).item()
        num_labels = len(self.messages) * (1 + self._code.num_bytes)
        num_intervals = math.comb(len(self._slots) + 1, 2)
        log_p_value = max(log_p_value + math.log(num_labels * num_intervals), self._detections[0].log_p_value)
        return _Run(label, slots, best.message, best.is_reliable, log_p_value)

    def _score_slots(self, slots: SlotSequence, pattern: np.ndarray) -> np.ndarray:
        return slots.correlate(pattern).compute_log_likelihood_ratios(self._gain)

    def _get_pattern(self, label: _Label) -> np.ndarray:
        return self._get_chips(label.message) * (self._code.section_indices < label.num_sections)

    def _get_chips(self, message: int) -> np.ndarray:
        if message not in self._chips_by_message:
            self._chips_by_message[message] = self._code.chips(message).numpy()
        return self._chips_by_message[message]


def _sample_distinct_alignments(detections: list[WindowDetection]) -> list[tuple[WindowDetection, SlotSequence]]:
    """Pair the first detection of each distinct message and alignment with its slots."""
    distinct_detections: dict[tuple[int, float, float], WindowDetection] = {}
    for detection in detections:
        distinct_detections.setdefault((detection.message, detection.origin_frame, detection.speed), detection)
    return [(detection, SlotSequence.from_detection(detection)) for detection in distinct_detections.values()]


def _trim_run(scores: np.ndarray, start: int, end: int) -> slice:
    """Cut a gap off either end of the run [start, end), if it is at least EDGE_SNAP_SLOTS long.

    Between two messages, one switch costs less than two, so the Viterbi path assigns a quiet gap to one of them.
    """
    core_start, core_end = (start + offset for offset in find_max_subarray(scores[start:end]))
    return slice(
        core_start if core_start - start >= EDGE_SNAP_SLOTS else start,
        core_end if end - core_end >= EDGE_SNAP_SLOTS else end,
    )
