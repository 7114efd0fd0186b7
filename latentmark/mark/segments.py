"""Watermarked intervals in frames, and how those of different windows, views and chunks are combined."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

MAX_MERGE_GAP_FRAMES = 50  # segments of one watermark that are at most this far apart are merged
MAX_UNRELIABLE_OVERLAP = 0.5  # the fraction of an unreliable segment that better segments may cover
_BUCKET_FRAMES = 1000


class WatermarkId(NamedTuple):
    """What distinguishes one watermark from another. key_index is the key's position among the keys searched."""

    key_index: int
    bits: int
    message: int


@dataclass(frozen=True)
class FrameSegment:
    """An interval that carries one watermark.

    Attributes:
        start_frame: The interval's start, which may be fractional.
        end_frame: Its end, exclusive.
        watermark: The key, the payload size and the most likely message.
        is_reliable: Whether every byte of the message is reliable.
        log_p_value: The significance of its best window.
        evidence: The log-likelihood ratio of the whole interval, in nats. Unlike the p-value, it keeps
            growing with the duration. The keyless detectors do not measure it.
    """

    start_frame: float
    end_frame: float
    watermark: WatermarkId
    is_reliable: bool
    log_p_value: float
    evidence: float = 0.0

    @property
    def num_frames(self) -> float:
        return self.end_frame - self.start_frame

    def measure_overlap(self, start_frame: float, end_frame: float) -> float:
        """Return how many of its frames lie in [start_frame, end_frame)."""
        return max(min(self.end_frame, end_frame) - max(self.start_frame, start_frame), 0)

    def is_covered_by(self, others: Iterable["FrameSegment"]) -> bool:
        """Return whether the overlaps with segments of the same key sum to MAX_UNRELIABLE_OVERLAP of its length."""
        overlap = sum(
            other.measure_overlap(self.start_frame, self.end_frame)
            for other in others
            if other.watermark.key_index == self.watermark.key_index
        )
        return overlap >= MAX_UNRELIABLE_OVERLAP * self.num_frames

    def crop(self, start_frame: float, end_frame: float) -> "FrameSegment":
        """Return the non-empty part in [start_frame, end_frame), with a proportional part of the evidence."""
        return replace(
            self,
            start_frame=max(self.start_frame, start_frame),
            end_frame=min(self.end_frame, end_frame),
            evidence=self.evidence * self.measure_overlap(start_frame, end_frame) / self.num_frames,
        )


def merge_segments(segments: Iterable[FrameSegment]) -> list[FrameSegment]:
    """Merge the nearby segments of each watermark, and drop the unreliable ones that better segments cover.

    Returns:
        The segments, sorted by start frame.
    """
    merged: list[FrameSegment] = []
    for segment in sorted(segments, key=lambda segment: (segment.watermark, segment.start_frame)):
        continues_previous = (
            len(merged) > 0
            and merged[-1].watermark == segment.watermark
            and segment.start_frame <= merged[-1].end_frame + MAX_MERGE_GAP_FRAMES
        )
        if continues_previous:
            merged[-1] = _merge_pair(merged[-1], segment)
        else:
            merged.append(segment)
    return sorted(_drop_covered_segments(merged), key=lambda segment: segment.start_frame)


def has_competing_messages(segments: Iterable[FrameSegment]) -> bool:
    """Return whether two reliable segments have the same key and payload size but different messages."""
    watermarks = {segment.watermark for segment in segments if segment.is_reliable}
    codes = {(watermark.key_index, watermark.bits) for watermark in watermarks}
    return len(watermarks) > len(codes)


def combine_views(downmix_segments: list[FrameSegment], channel_segments: list[FrameSegment]) -> list[FrameSegment]:
    """Combine the segments of one chunk's downmix with those of its individual channels.

    The other channels can mask the few chips that separate competing messages, so that the downmix
    misplaces their boundaries. Its segment is then dropped if a channel has more evidence for it.
    """
    segments = downmix_segments + channel_segments
    if not has_competing_messages(segments):
        return segments

    def is_superseded(segment: FrameSegment) -> bool:
        return any(
            other.watermark == segment.watermark
            and other.is_reliable
            and other.evidence > segment.evidence
            and other.measure_overlap(segment.start_frame, segment.end_frame) > 0
            for other in channel_segments
        )

    return [segment for segment in downmix_segments if not is_superseded(segment)] + channel_segments


def stitch_chunks(
    earlier: list[FrameSegment], later: list[FrameSegment], overlap_start: int, overlap_end: int
) -> tuple[list[FrameSegment], list[FrameSegment]]:
    """Reconcile the segments of two consecutive chunks, which share the frames [overlap_start, overlap_end).

    A chunk may hold too little of a message at its edge to decode it, and then attributes those frames
    to a neighbor with the same leading bytes. So where messages compete, each chunk decides only the
    half of the overlap that is farther from its edge.

    Returns:
        The earlier and the later chunk's segments.
    """
    in_overlap = [segment for segment in earlier + later if segment.measure_overlap(overlap_start, overlap_end) > 0]
    if not has_competing_messages(in_overlap):
        return earlier, later
    midpoint = (overlap_start + overlap_end) / 2
    return _crop_segments(earlier, -math.inf, midpoint, later), _crop_segments(later, midpoint, math.inf, earlier)


def _crop_segments(
    segments: list[FrameSegment], start_frame: float, end_frame: float, other_chunk: list[FrameSegment]
) -> list[FrameSegment]:
    """Crop to [start_frame, end_frame), except for the reliable watermarks that other_chunk missed."""
    cropped = []
    for segment in segments:
        is_duplicated = any(
            other.watermark == segment.watermark and other.measure_overlap(segment.start_frame, segment.end_frame) > 0
            for other in other_chunk
        )
        if segment.is_reliable and not is_duplicated:
            cropped.append(segment)
        elif segment.measure_overlap(start_frame, end_frame) > 0:
            cropped.append(segment.crop(start_frame, end_frame))
    return cropped


def _merge_pair(first: FrameSegment, second: FrameSegment) -> FrameSegment:
    # Frames that both segments cover count once, at the higher of their two mean evidence rates.
    overlap = first.measure_overlap(second.start_frame, second.end_frame)
    duplicate_evidence = 0.0
    if overlap > 0:
        duplicate_evidence = overlap * min(first.evidence / first.num_frames, second.evidence / second.num_frames)
    return replace(
        first,
        end_frame=max(first.end_frame, second.end_frame),
        is_reliable=first.is_reliable or second.is_reliable,
        log_p_value=min(first.log_p_value, second.log_p_value),
        evidence=first.evidence + second.evidence - duplicate_evidence,
    )


def _drop_covered_segments(segments: list[FrameSegment]) -> list[FrameSegment]:
    """Keep the reliable segments, and then, by significance, each unreliable one that the kept ones do not cover."""
    reliable = [segment for segment in segments if segment.is_reliable]
    unreliable = [segment for segment in segments if not segment.is_reliable]
    kept: list[FrameSegment] = []
    # A spatial hash keeps the time linear in the number of segments.
    kept_indices_by_bucket: defaultdict[int, list[int]] = defaultdict(list)
    for segment in reliable + sorted(unreliable, key=lambda segment: segment.log_p_value):
        buckets = range(int(segment.start_frame // _BUCKET_FRAMES), int(segment.end_frame // _BUCKET_FRAMES) + 1)
        if not segment.is_reliable:
            nearby_indices = {index for bucket in buckets for index in kept_indices_by_bucket[bucket]}
            if segment.is_covered_by(kept[index] for index in nearby_indices):
                continue
        for bucket in buckets:
            kept_indices_by_bucket[bucket].append(len(kept))
        kept.append(segment)
    return kept
