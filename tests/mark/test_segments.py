import pytest

from latentmark.mark.segments import MAX_MERGE_GAP_FRAMES, FrameSegment, WatermarkId, merge_segments, stitch_chunks


def create_segment(start_frame, end_frame, message=1, *, is_reliable=True, key_index=0):
    """Return a segment with 1 nat of evidence for each frame."""
    watermark = WatermarkId(key_index, 16, message)
    return FrameSegment(start_frame, end_frame, watermark, is_reliable, -50.0, evidence=end_frame - start_frame)


def list_intervals(segments):
    return [(segment.start_frame, segment.end_frame, segment.watermark.message) for segment in segments]


@pytest.mark.parametrize(("gap_frames", "expected_count"), [(MAX_MERGE_GAP_FRAMES, 1), (MAX_MERGE_GAP_FRAMES + 1, 2)])
def test_segments_merge_across_short_gap(gap_frames, expected_count):
    assert len(merge_segments([create_segment(0, 100), create_segment(100 + gap_frames, 300)])) == expected_count


def test_merging_counts_shared_evidence_once():
    [merged] = merge_segments([create_segment(0, 200), create_segment(50, 100), create_segment(150, 300)])
    assert merged.evidence == pytest.approx(300)


@pytest.mark.parametrize(
    ("start_frame", "key_index", "is_kept"),
    [(4000, 0, False), (4001, 0, True), (4000, 1, True)],
    ids=["half covered", "less covered", "other key"],
)
def test_unreliable_segment_is_dropped_if_half_covered(start_frame, key_index, is_kept):
    unreliable = create_segment(start_frame, start_frame + 2000, 2, is_reliable=False, key_index=key_index)
    assert (unreliable in merge_segments([create_segment(0, 5000), unreliable])) == is_kept


def test_stitching_removes_spill_at_chunk_edge():
    earlier = [create_segment(0, 1100, 1), create_segment(1100, 1500, 2)]
    earlier, later = stitch_chunks(earlier, [create_segment(1000, 3000, 2)], 1000, 1500)
    assert list_intervals(merge_segments(earlier + later)) == [(0, 1100, 1), (1100, 3000, 2)]


def test_stitching_keeps_message_that_only_one_chunk_decoded():
    earlier = [create_segment(0, 1200, 1), create_segment(1200, 1450, 2)]
    earlier, later = stitch_chunks(earlier, [create_segment(1450, 3000, 3)], 1000, 1500)
    assert list_intervals(merge_segments(earlier + later)) == [(0, 1200, 1), (1200, 1450, 2), (1450, 3000, 3)]
