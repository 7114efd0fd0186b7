"""Turns one chunk's detections in fixed windows into the intervals that carry each watermark.

A message that is alone in its code is followed outward from its windows by a CUSUM test. Where
several messages of one code compete, `labeling` decides the boundaries between them.
"""

from collections.abc import Collection

import numpy as np

from latentmark.mark.change_points import find_change_point, find_max_subarray
from latentmark.mark.grid import FRAMES_PER_SLOT
from latentmark.mark.labeling import JointSegmentation
from latentmark.mark.search import ChunkSearch, WindowDetection
from latentmark.mark.segments import FrameSegment, WatermarkId, has_competing_messages
from latentmark.mark.slots import SlotSequence
from latentmark.mark.sync import SpreadingCodeSet

SEED_SLOTS = 8  # the CUSUM tests start in the middle of the strongest run of this many slots
MIN_DROPOUT_EVIDENCE = 10.0  # nats against a message's last sections, inside its segment, that suggest a hidden piece
# Gaps between segments are searched again if their length is in this range. The regular windows suit longer ones.
MIN_GAP_FRAMES = 100
MAX_GAP_FRAMES = 1920


class ChunkLocalizer:
    """Locates one key's watermarks in one chunk. Frames are counted from the chunk's start.

    Args:
        search: The chunk's search.
        code_set: The key's codes.
        key_index: The key's position among the keys searched.
        max_log_p_value: The significance threshold of detections and segments.
    """

    def __init__(self, search: ChunkSearch, code_set: SpreadingCodeSet, key_index: int, max_log_p_value: float) -> None:
        self._search = search
        self._code_set = code_set
        self._key_index = key_index
        self._max_log_p_value = max_log_p_value

    def locate_watermarks(self, detections: list[WindowDetection]) -> list[FrameSegment]:
        """Return the segments of the significant detections. Those of one watermark may overlap until merged."""
        detections = self._select_significant(detections)
        if not detections:
            return []
        segments = self._segment_all_codes(detections)

        # The neighbors of a short piece can mask it in every regular window. That is most likely after a speed
        # change, where there is only one window length.
        reference = min(detections, key=lambda detection: detection.log_p_value)
        if not (reference.is_warped or has_competing_messages(segments)):
            return segments
        gap_detections = []
        for start_frame, end_frame in _find_gaps(segments, self._search.num_frames):
            gap_detections += self._search.search_interval(self._code_set, start_frame, end_frame, reference)
        gap_detections = self._select_significant(gap_detections)
        if not gap_detections:
            return segments
        refined_segments = self._segment_all_codes(detections + gap_detections)
        return refined_segments if has_competing_messages(refined_segments) else segments

    def _select_significant(self, detections: list[WindowDetection]) -> list[WindowDetection]:
        return [detection for detection in detections if detection.log_p_value <= self._max_log_p_value]

    def _segment_all_codes(self, detections: list[WindowDetection]) -> list[FrameSegment]:
        """Segment each payload size by itself, since different codes share no chips."""
        segments = []
        for bits in sorted({detection.code.bits for detection in detections}):
            segments += self._segment_code([detection for detection in detections if detection.code.bits == bits])
        return segments

    def _segment_code(self, detections: list[WindowDetection]) -> list[FrameSegment]:
        reliable_detections = [detection for detection in detections if detection.is_reliable]
        if len({detection.message for detection in reliable_detections}) > 1:
            return self._segment_jointly(JointSegmentation(reliable_detections), detections)

        extents = self._extend_detections(detections)
        if any(extent.has_suffix_dropout() for extent in extents):
            segmentation = JointSegmentation(reliable_detections)
            if len(segmentation.messages) > 1 or segmentation.has_undecoded_message():
                return self._segment_jointly(segmentation, detections)
        return [extent.segment for extent in extents]

    def _segment_jointly(
        self, segmentation: JointSegmentation, detections: list[WindowDetection]
    ) -> list[FrameSegment]:
        """Take the joint segmentation's segments, and add those of the detections that it cannot represent."""
        superposed_messages = segmentation.find_superposed_messages()
        segments = [
            segment
            for segment in segmentation.build_segments(self._key_index)
            if segment.log_p_value <= self._max_log_p_value and segment.watermark.message not in superposed_messages
        ]

        superposed_detections = [
            detection for detection in detections if detection.is_reliable and detection.message in superposed_messages
        ]
        segments += [extent.segment for extent in self._extend_detections(superposed_detections, segmentation.messages)]

        unreliable_detections = [
            detection for detection in detections if detection.message not in segmentation.messages
        ]
        unreliable_segments = [extent.segment for extent in self._extend_detections(unreliable_detections)]
        return segments + [segment for segment in unreliable_segments if not segment.is_covered_by(segments)]

    def _extend_detections(self, detections: list[WindowDetection], rivals: Collection[int] = ()) -> list["_Extent"]:
        """Extend each detection, from the most significant on, unless an earlier extent already accounts for it."""
        extents: list[_Extent] = []
        for detection in sorted(detections, key=lambda detection: detection.log_p_value):
            if not any(extent.accounts_for(detection) for extent in extents):
                extents.append(_Extent(detection, self._key_index, rivals))
        return extents


class _Extent:
    """The interval around a detection's strongest part in which the audio agrees with its chips.

    Args:
        detection: The detection to extend.
        key_index: The key's position among the keys searched.
        rivals: Messages whose shared chips must not count towards the interval.

    Attributes:
        segment: The interval.
    """

    def __init__(self, detection: WindowDetection, key_index: int, rivals: Collection[int]) -> None:
        slots = SlotSequence.from_detection(detection)
        self._code = detection.code
        self._chips = self._code.chips(detection.message).numpy()
        statistics = slots.correlate(self._chips)
        if rivals:
            tested_statistics = slots.correlate(self._code.select_distinctive_chips(detection.message, rivals))
        else:
            tested_statistics = statistics

        window = slots.find_slots(detection.start_frame, detection.end_frame)
        core, self._gain = tested_statistics.find_watermarked_slots(window)
        log_likelihood_ratios = tested_statistics.compute_log_likelihood_ratios(self._gain)
        seed_slot = _find_seed_slot(log_likelihood_ratios, core)
        first_slot = seed_slot - find_change_point(log_likelihood_ratios[:seed_slot][::-1])
        last_slot = seed_slot + find_change_point(log_likelihood_ratios[seed_slot + 1 :])
        self._slots = slots[first_slot : last_slot + 1]

        half_slot_frames = FRAMES_PER_SLOT / detection.speed / 2
        num_frames = len(detection.projected_chips)
        self.segment = FrameSegment(
            start_frame=0 if first_slot == 0 else slots.frames[first_slot] - half_slot_frames,
            end_frame=num_frames if last_slot == len(slots) - 1 else slots.frames[last_slot] + half_slot_frames,
            watermark=WatermarkId(key_index, self._code.bits, detection.message),
            is_reliable=detection.is_reliable,
            log_p_value=detection.log_p_value,
            evidence=statistics[first_slot : last_slot + 1].compute_evidence(),
        )

    def accounts_for(self, detection: WindowDetection) -> bool:
        """Return whether it has the detection's message, is at least as reliable, and contains its window."""
        segment = self.segment
        return (
            segment.watermark.message == detection.message
            and (segment.is_reliable or not detection.is_reliable)
            and segment.start_frame <= detection.start_frame
            and detection.end_frame <= segment.end_frame
        )

    def has_suffix_dropout(self) -> bool:
        """Return whether a reliable message's last byte and checks are absent from part of the interval.

        That is where a piece with another last byte would be.
        """
        if not self.segment.is_reliable:
            return False
        suffix_chips = self._chips * (self._code.section_indices >= self._code.num_bytes)
        evidence_against = -self._slots.correlate(suffix_chips).compute_log_likelihood_ratios(self._gain)
        start, end = find_max_subarray(evidence_against)
        return bool(evidence_against[start:end].sum() > MIN_DROPOUT_EVIDENCE)


def _find_seed_slot(log_likelihood_ratios: np.ndarray, core: slice) -> int:
    """Return the middle of the SEED_SLOTS consecutive slots of core that have the most evidence."""
    moving_sums = np.convolve(log_likelihood_ratios[core], np.ones(SEED_SLOTS), mode="full")
    seed_slot = core.start + int(moving_sums.argmax()) - (SEED_SLOTS - 1) // 2
    return min(max(seed_slot, core.start), core.stop - 1)


def _find_gaps(segments: list[FrameSegment], num_frames: int) -> list[tuple[int, int]]:
    """Return the start and end frames of the gaps beside reliable segments that are worth searching."""
    covered_ranges = sorted(
        (round(segment.start_frame), round(segment.end_frame)) for segment in segments if segment.is_reliable
    )
    if not covered_ranges:
        return []
    gaps = []
    gap_start = 0
    for start_frame, end_frame in [*covered_ranges, (num_frames, num_frames)]:
        if MIN_GAP_FRAMES <= start_frame - gap_start <= MAX_GAP_FRAMES:
            gaps.append((gap_start, start_frame))
        gap_start = max(gap_start, end_frame)
    return gaps
