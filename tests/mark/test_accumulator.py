import pytest
from support.soft_chips import (
    CODE_SET,
    Piece,
    assert_segments_match,
    detect_soft_chips,
    simulate_edit,
    split_into_chunks,
)

from latentmark.audio.stft import FRAME_RATE
from latentmark.mark.accumulator import MAX_CACHED_CODE_SETS, EvidenceAccumulator
from latentmark.mark.sync import SpreadingCodeSet


def test_key_past_cache_limit_is_detected_without_caching_its_tables():
    code_sets = {str(index): SpreadingCodeSet(b"key %d" % index) for index in range(MAX_CACHED_CODE_SETS)}
    code_sets["last"] = SpreadingCodeSet(b"a key for tests")
    accumulator = EvidenceAccumulator(code_sets, 1e-6)
    accumulator.add_chunks([(0, simulate_edit([Piece(7, 3)], 16))])
    assert accumulator.get_detection(3).key_name == "last"
    is_cached = ["delayed_pilots" in vars(code_set) for code_set in code_sets.values()]
    assert is_cached == [True] * MAX_CACHED_CODE_SETS + [False]


def test_message_is_that_with_most_total_evidence():
    detection = detect_soft_chips(simulate_edit([Piece(1, 12), Piece(2, 12, amplitude=0.75), Piece(1, 12)], 16))
    assert min(detection.segments, key=lambda segment: segment.p_value).message == 2
    assert detection.message == 1
    assert detection.best_guess == 1


def test_short_strong_watermark_outranks_longer_weak_one():
    detection = detect_soft_chips(simulate_edit([Piece(1, 12, amplitude=0.2), Piece(2, 6)], 16))
    assert [segment.message for segment in detection.segments] == [1, 2]
    assert detection.message == 2


def test_tracks_are_segmented_independently():
    tracks = [[Piece(1000, 3.6), Piece(1001, 7.2)], [Piece(1002, 7.2), Piece(1003, 3.6)]]
    accumulator = EvidenceAccumulator({None: CODE_SET}, 1e-6)
    for seed, pieces in enumerate(tracks):
        accumulator.add_chunks(split_into_chunks(simulate_edit(pieces, 32, seed)))
    segments = accumulator.get_detection(10.8).segments
    assert_segments_match([segment for segment in segments if segment.message < 1002], tracks[0], 0.3)
    assert_segments_match([segment for segment in segments if segment.message >= 1002], tracks[1], 0.3)


def test_channel_overrides_boundaries_of_downmix():
    pieces = [Piece(1000, 7.2), Piece(1001, 1.8), Piece(1000, 7.2)]
    downmix = simulate_edit([piece._replace(amplitude=0.22) for piece in pieces], 64, seed=1)
    assert [segment.message for segment in detect_soft_chips(downmix).segments] == [1000]
    assert_segments_match(detect_soft_chips(downmix, simulate_edit(pieces, 64)).segments, pieces, 0.3)


@pytest.mark.slow
@pytest.mark.parametrize("boundary_seconds", [52.7, 54.9, 57.1])
def test_boundary_in_chunk_overlap_does_not_spill(boundary_seconds):
    # The first two chunks overlap from 52.2 s to 57.6 s. Half a second at a chunk's edge is too short to decode.
    in_phase_pieces = [Piece(1000, 59.4), Piece(1001, 9)]
    soft_chips = simulate_edit(in_phase_pieces, 64)[round((59.4 - boundary_seconds) * FRAME_RATE) :]
    expected = [Piece(1000, boundary_seconds), Piece(1001, 9)]
    assert_segments_match(detect_soft_chips(soft_chips).segments, expected, 0.25)
