"""Segments of edited speech, through the public interface."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support.audio import KEY, SAMPLE_RATE, apply_attack, load_speech
from support.soft_chips import Piece, assert_segments_match

from latentmark.evaluation.benchmarks.localization import compute_iou

SPEECH = load_speech(SAMPLE_RATE, 24)


def embed_consecutive_pieces(watermarker, pieces):
    """Cut SPEECH into pieces, embed each one's message, and concatenate them."""
    boundaries = np.cumsum([round(piece.seconds * SAMPLE_RATE) for piece in pieces])
    waveforms = np.split(SPEECH, boundaries)[:-1]
    return np.concatenate(
        [
            watermarker.embed(waveform, SAMPLE_RATE, message=piece.message)
            for waveform, piece in zip(waveforms, pieces, strict=True)
        ]
    )


@pytest.mark.slow
@given(st.lists(st.tuples(st.floats(2, 4), st.booleans()), min_size=2, max_size=5), st.integers(0, 999))
@example(edit=[(2.59375, True), (2.0, True)], seed=279)  # the two pieces are in phase by chance
def test_each_cropped_piece_is_listed(watermarker, edit, seed):
    rng = np.random.default_rng(seed)
    waveforms = []
    expected_pieces = []
    start_seconds = 0
    for message, (seconds, is_watermarked) in enumerate(edit):
        waveform = SPEECH[rng.integers(18 * SAMPLE_RATE) :][: 5 * SAMPLE_RATE]
        if is_watermarked:
            waveform = watermarker.embed(waveform, SAMPLE_RATE, message=message)
            expected_pieces.append((start_seconds, start_seconds + seconds, message))
        waveforms.append(waveform[rng.integers(SAMPLE_RATE) :][: round(seconds * SAMPLE_RATE)])
        start_seconds += seconds
    segments = watermarker.detect(np.concatenate(waveforms), SAMPLE_RATE).segments
    assert [segment.message for segment in segments] == [message for _, _, message in expected_pieces]
    assert all(compute_iou(*piece, segments) > 0.8 for piece in expected_pieces)


@pytest.mark.parametrize(
    ("bits", "attack", "speed"),
    [
        (32, "none", 1),
        pytest.param(16, "none", 1, marks=pytest.mark.slow),
        pytest.param(64, "none", 1, marks=pytest.mark.slow),
        pytest.param(32, "mp3:32", 1, marks=pytest.mark.slow),
        pytest.param(32, "noise:20", 1, marks=pytest.mark.slow),
        pytest.param(32, "fast:1.07", 1.07, marks=pytest.mark.slow),
    ],
)
def test_consecutive_messages_do_not_spill(watermarker, bits, attack, speed):
    pieces = [Piece(message, 3.6) for message in range(1000, 1005)]
    waveform = apply_attack(embed_consecutive_pieces(watermarker.with_key(KEY, bits=bits), pieces), attack)
    assert_segments_match(watermarker.detect(waveform, SAMPLE_RATE).segments, pieces, 0.5, speed)


@pytest.mark.slow
def test_each_channel_has_its_own_boundaries(watermarker):
    left = [Piece(1000, 3.6), Piece(1001, 7.2)]
    right = [Piece(1002, 7.2), Piece(1003, 3.6)]
    channels = [embed_consecutive_pieces(watermarker.with_key(KEY, bits=32), pieces) for pieces in (left, right)]
    segments = watermarker.detect(np.stack(channels), SAMPLE_RATE).segments
    assert_segments_match([segment for segment in segments if segment.message < 1002], left, 0.5)
    assert_segments_match([segment for segment in segments if segment.message >= 1002], right, 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("start_seconds", [20, 55.9, 117])
def test_short_watermark_is_located_in_long_audio(watermarker, start_seconds):
    waveform = load_speech(SAMPLE_RATE, 120)
    start_sample = round(start_seconds * SAMPLE_RATE)
    piece = slice(start_sample, start_sample + 3 * SAMPLE_RATE)
    waveform[piece] = watermarker.embed(waveform[piece], SAMPLE_RATE, message=7)
    segments = watermarker.detect(waveform, SAMPLE_RATE).segments
    assert len(segments) == 1
    assert compute_iou(start_seconds, start_seconds + 3, 7, segments) > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("attack", ["none", "fast:1.0123"])
def test_long_watermark_is_one_segment(watermarker, attack):
    waveform = apply_attack(watermarker.embed(load_speech(SAMPLE_RATE, 130), SAMPLE_RATE, message=7), attack)
    [segment] = watermarker.detect(waveform, SAMPLE_RATE).segments
    assert compute_iou(0, len(waveform) / SAMPLE_RATE, 7, [segment]) > 0.99
