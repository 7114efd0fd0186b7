"""Combines the searches of a recording's chunks, views and keys into one `Detection`."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from itertools import groupby

from torch import Tensor

from latentmark.audio.stft import FRAME_RATE
from latentmark.mark.code import PAYLOAD_BIT_COUNTS
from latentmark.mark.grid import PERIOD_FRAMES
from latentmark.mark.localization import ChunkLocalizer
from latentmark.mark.search import ChunkSearch
from latentmark.mark.segments import FrameSegment, WatermarkId, combine_views, merge_segments, stitch_chunks
from latentmark.mark.sync import SpreadingCodeSet
from latentmark.results import Detection, Segment

DEFAULT_FALSE_POSITIVE_RATE = 1e-6

# A recording is searched in overlapping chunks, which bounds the memory. Each starts at a multiple of the period.
CHUNK_FRAMES = 32 * PERIOD_FRAMES
CHUNK_OVERLAP_FRAMES = 3 * PERIOD_FRAMES
MAX_CACHED_CODE_SETS = 16  # a code set caches 3 MB of tables, so further keys are searched with a temporary copy


class EvidenceAccumulator:
    """Searches soft chips for the watermarks of several keys, one chunk at a time.

    Args:
        code_sets: The codes of each key, by the key's name.
        false_positive_rate: Applies to all chunks, views and keys together.
    """

    def __init__(self, code_sets: Mapping[str | None, SpreadingCodeSet], false_positive_rate: float) -> None:
        self._key_names = list(code_sets)
        self._code_sets = list(code_sets.values())
        self._max_log_p_value = math.log(false_positive_rate)
        # A stricter rate than the default does not prune more, so that it changes no p-value.
        self._pruning_rate = max(false_positive_rate, DEFAULT_FALSE_POSITIVE_RATE)
        self._num_searches = 0
        self._segments: list[FrameSegment] = []
        self._best_hypothesis = (math.inf, 0, PAYLOAD_BIT_COUNTS[0])  # log p-value, message, bits

    def add_chunks(self, chunks: Iterable[tuple[int, Tensor]]) -> None:
        """Search one track.

        Args:
            chunks: Pairs of a start frame and soft chips of shape (num_frames, NUM_SOFT_BANDS), in time order.
                Pairs with the same start frame are views of one chunk: the downmix, and then single channels.
        """
        previous_segments: list[FrameSegment] = []
        for start_frame, views in groupby(chunks, key=lambda chunk: chunk[0]):
            downmix_segments, *segments_by_channel = [self._search_view(*view) for view in views]
            channel_segments = [segment for segments in segments_by_channel for segment in segments]
            finished_segments, previous_segments = stitch_chunks(
                previous_segments,
                combine_views(downmix_segments, channel_segments),
                overlap_start=start_frame,
                overlap_end=start_frame + CHUNK_OVERLAP_FRAMES,
            )
            self._segments += finished_segments
        self._segments += previous_segments

    def get_detection(self, duration_seconds: float) -> Detection:
        """Return the result for everything added so far. Segments are clipped to duration_seconds."""
        # Each search, of one view of one chunk under one key, was corrected as if it were the only one.
        log_bonferroni_factor = math.log(self._num_searches)
        corrected = [
            replace(segment, log_p_value=segment.log_p_value + log_bonferroni_factor) for segment in self._segments
        ]
        segments = merge_segments(segment for segment in corrected if segment.log_p_value <= self._max_log_p_value)
        log_p_value, best_guess, bits = self._best_hypothesis
        return build_detection(
            segments, log_p_value + log_bonferroni_factor, best_guess, bits, self._key_names, duration_seconds
        )

    def _search_view(self, start_frame: int, soft_chips: Tensor) -> list[FrameSegment]:
        """Search one view of one chunk under every key. The segments' frames count from the recording's start."""
        search = ChunkSearch(soft_chips, self._pruning_rate)
        segments = []
        for key_index, cached_code_set in enumerate(self._code_sets):
            code_set = cached_code_set if key_index < MAX_CACHED_CODE_SETS else copy(cached_code_set)
            detections = search.search_windows(code_set, require_best_guess=self._num_searches == 0)
            self._num_searches += 1
            hypotheses = [(detection.log_p_value, detection.message, detection.code.bits) for detection in detections]
            self._best_hypothesis = min([self._best_hypothesis, *hypotheses])
            localizer = ChunkLocalizer(search, code_set, key_index, self._max_log_p_value)
            segments += localizer.locate_watermarks(detections)
        return [
            replace(segment, start_frame=start_frame + segment.start_frame, end_frame=start_frame + segment.end_frame)
            for segment in segments
        ]


def build_detection(
    segments: list[FrameSegment],
    log_p_value: float,
    best_guess: int,
    bits: int,
    key_names: Sequence[str | None],
    duration_seconds: float,
) -> Detection:
    """Convert merged segments to the public result.

    Args:
        segments: The significant segments, sorted by start frame.
        log_p_value: Of the whole search.
        best_guess: The message to report if there is no segment.
        bits: The payload size of best_guess.
        key_names: Indexed by the segments' key_index.
        duration_seconds: Segment times are clipped to it.
    """

    def convert_to_seconds(frame: float) -> float:
        return min(max(float(frame) / FRAME_RATE, 0.0), duration_seconds)

    def convert_segment(segment: FrameSegment) -> Segment:
        return Segment(
            start=convert_to_seconds(segment.start_frame),
            end=convert_to_seconds(segment.end_frame),
            message=segment.watermark.message if segment.is_reliable else None,
            bits=segment.watermark.bits,
            key_name=key_names[segment.watermark.key_index],
            p_value=math.exp(segment.log_p_value),
        )

    p_value = math.exp(min(log_p_value, 0.0))
    if not segments:
        return Detection(
            detected=False, p_value=p_value, message=None, best_guess=best_guess, bits=bits, key_name=None, segments=()
        )
    strongest = _find_strongest_segment(segments)
    summary = convert_segment(strongest)
    return Detection(
        detected=True,
        p_value=p_value,
        message=summary.message,
        best_guess=strongest.watermark.message,
        bits=summary.bits,
        key_name=summary.key_name,
        segments=tuple(convert_segment(segment) for segment in segments),
    )


def _find_strongest_segment(segments: list[FrameSegment]) -> FrameSegment:
    """Return a segment of the watermark that `Detection` describes.

    A p-value is that of one window, and saturates as folding averages the noise out, so it cannot rank
    long watermarks. Several reliable watermarks are therefore ranked by their total evidence. Otherwise,
    and in a tie, the most significant segment wins, then a reliable one, and then the longest.
    """
    total_evidence: defaultdict[WatermarkId, float] = defaultdict(float)
    for segment in segments:
        if segment.is_reliable:
            total_evidence[segment.watermark] += segment.evidence

    def get_sort_key(segment: FrameSegment) -> tuple[float, float, bool, float]:
        is_ranked_by_evidence = segment.is_reliable and len(total_evidence) > 1
        evidence = total_evidence[segment.watermark] if is_ranked_by_evidence else 0.0
        return -evidence, segment.log_p_value, not segment.is_reliable, -segment.num_frames

    return min(segments, key=get_sort_key)
