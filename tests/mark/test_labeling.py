"""Edits of pieces with consecutive messages, as synthetic soft chips. 1.8 s is one period."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.soft_chips import Piece, assert_segments_match, detect_soft_chips, simulate_edit

from latentmark.mark.code import PAYLOAD_BIT_COUNTS

TOLERANCE_SECONDS = 0.35
all_payload_sizes = pytest.mark.parametrize("bits", PAYLOAD_BIT_COUNTS)


@st.composite
def generate_edits(draw):
    """Pieces whose messages may recur and cross a byte boundary. No two neighbors have the same message."""
    durations = st.sampled_from([3.6, 5.4]) | st.integers(200, 600).map(lambda frames: frames / 100)
    pieces = [Piece(254, draw(durations))]
    for _ in range(draw(st.integers(1, 5))):
        messages = [message for message in (254, 255, 256, 257, None) if message != pieces[-1].message]
        pieces.append(Piece(draw(st.sampled_from(messages)), draw(durations)))
    return pieces


@pytest.mark.slow
@pytest.mark.parametrize("speed", [1.0, 1.07])
@given(generate_edits(), st.sampled_from(PAYLOAD_BIT_COUNTS), st.integers(0, 2**32))
def test_every_piece_gets_its_own_segment(speed, pieces, bits, seed):
    detection = detect_soft_chips(simulate_edit(pieces, bits, seed, speed))
    assert_segments_match(detection.segments, pieces, TOLERANCE_SECONDS, speed)


@pytest.mark.slow
@given(generate_edits(), st.sampled_from(PAYLOAD_BIT_COUNTS), st.floats(0.1, 0.3), st.integers(0, 2**32))
def test_weak_edit_gives_only_embedded_messages_and_valid_p_values(pieces, bits, amplitude, seed):
    weak_pieces = [piece._replace(amplitude=amplitude) for piece in pieces]
    detection = detect_soft_chips(simulate_edit(weak_pieces, bits, seed))
    assert {segment.message for segment in detection.segments} <= {None, *(piece.message for piece in pieces)}
    assert all(detection.p_value <= segment.p_value <= 1e-6 for segment in detection.segments)


@all_payload_sizes
def test_in_phase_pieces_do_not_spill(bits):
    pieces = [Piece(message, 3.6) for message in range(1000, 1005)]
    assert_segments_match(detect_soft_chips(simulate_edit(pieces, bits)).segments, pieces, TOLERANCE_SECONDS)


@all_payload_sizes
@pytest.mark.parametrize("speed", [1.0, 0.9])
@pytest.mark.parametrize("seconds", [1.8, 2.0])
def test_short_piece_between_long_neighbors_is_listed(bits, speed, seconds):
    pieces = [Piece(1000, 9), Piece(1001, seconds), Piece(1000, 9)]
    detection = detect_soft_chips(simulate_edit(pieces, bits, speed=speed))
    assert_segments_match(detection.segments, pieces, TOLERANCE_SECONDS, speed)


def test_piece_with_unreadable_last_byte_is_listed_without_message():
    soft_chips = simulate_edit([Piece(1000, 16.2)], 64)
    # A mixture of many messages keeps their common leading sections, and averages the rest away.
    mixture = sum(simulate_edit([Piece(message, 3.6)], 64, seed=1) for message in range(768, 968)) / 200
    soft_chips[720:1080] = mixture
    segments = detect_soft_chips(soft_chips).segments
    assert [segment.message for segment in segments] == [1000, None, 1000]
    assert [segments[1].start, segments[1].end] == pytest.approx([7.2, 10.8], abs=TOLERANCE_SECONDS)


@all_payload_sizes
def test_digital_silence_between_messages_is_in_no_segment(bits):
    pieces = [Piece(1000, 3.6), Piece(None, 3.6), Piece(1001, 3.6)]
    soft_chips = simulate_edit(pieces, bits)
    soft_chips[360:720] = 0
    assert_segments_match(detect_soft_chips(soft_chips).segments, pieces, TOLERANCE_SECONDS)


def test_superposed_messages_overlap_only_where_both_are_present():
    first = simulate_edit([Piece(1000, 14.4), Piece(None, 7.2)], 32, seed=0)
    second = simulate_edit([Piece(None, 7.2), Piece(1001, 14.4)], 32, seed=1)
    segments = detect_soft_chips(first + second).segments
    assert [segment.message for segment in segments] == [1000, 1001]
    intervals = [(segment.start, segment.end) for segment in segments]
    np.testing.assert_allclose(intervals, [(0, 14.4), (7.2, 21.6)], atol=0.6)


@pytest.mark.slow
@all_payload_sizes
def test_dozens_of_pieces_across_chunks(bits):
    durations = np.random.default_rng(bits).choice([2.0, 2.7, 3.6, 3.6, 5.4], size=36)
    pieces = [Piece(240 + index, seconds) for index, seconds in enumerate([*durations, 30])]
    assert_segments_match(detect_soft_chips(simulate_edit(pieces, bits)).segments, pieces, TOLERANCE_SECONDS)
