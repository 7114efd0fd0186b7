"""Timestamps, and the conversion of decoded frames to blocks."""

import numpy as np
import pytest
from support.media_files import (
    FRAME_LENGTH,
    NUM_SAMPLES,
    SAMPLE_RATE,
    generate_noise,
    mux_audio,
    read_content,
    to_floats,
)

from latentmark import LatentmarkError
from latentmark.media.decoding import MAX_GAP_SECONDS, assemble_blocks

SAMPLES = generate_noise()
GAP_FRAME_INDEX = 40


def create_gap(gap_seconds):
    return lambda frame_index: gap_seconds if frame_index >= GAP_FRAME_INDEX else 0


@pytest.mark.parametrize("gap_seconds", [0.06, 2, 30])
def test_gap_becomes_silence_at_its_position(tmp_path, gap_seconds):
    content = mux_audio(SAMPLES, "matroska", "pcm_s16le", video="mpeg4", offsets=create_gap(gap_seconds))
    before, after = np.split(to_floats(SAMPLES), [GAP_FRAME_INDEX * FRAME_LENGTH], axis=1)
    expected = np.concatenate([before, np.zeros((1, round(gap_seconds * SAMPLE_RATE))), after], axis=1)
    np.testing.assert_array_equal(read_content(tmp_path, content), expected)


@pytest.mark.parametrize(
    ("muxer", "encoder", "video"),
    [("mp4", "aac", "mpeg4"), ("mpegts", "mp2", "mpeg4"), ("matroska", "libopus", "mpeg4"), ("webm", "libopus", None)],
)
def test_gap_lengthens_compressed_audio(tmp_path, muxer, encoder, video):
    without_gap = read_content(tmp_path, mux_audio(SAMPLES, muxer, encoder, video=video))
    with_gap = read_content(tmp_path, mux_audio(SAMPLES, muxer, encoder, video=video, offsets=create_gap(2)))
    assert (with_gap.shape[1] - without_gap.shape[1]) / SAMPLE_RATE == pytest.approx(2, abs=0.025)


def test_jitter_inserts_no_silence(tmp_path):
    def compute_jitter(frame_index):
        return 0.04 * np.sin(frame_index / 4)

    content = mux_audio(SAMPLES, "matroska", "pcm_s16le", video="mpeg4", offsets=compute_jitter)
    np.testing.assert_array_equal(read_content(tmp_path, content), to_floats(SAMPLES))


def test_small_gaps_do_not_accumulate(tmp_path):
    content = mux_audio(SAMPLES, "matroska", "pcm_s16le", offsets=lambda frame_index: 0.02 * (frame_index // 5))
    num_gaps = (NUM_SAMPLES // FRAME_LENGTH - 1) // 5
    duration_seconds = read_content(tmp_path, content).shape[1] / SAMPLE_RATE
    assert duration_seconds == pytest.approx(NUM_SAMPLES / SAMPLE_RATE + 0.02 * num_gaps, abs=0.05)


def test_late_start_is_not_a_gap(tmp_path):
    content = mux_audio(SAMPLES, "matroska", "pcm_s16le", video="mpeg4", offsets=lambda frame_index: 5)
    np.testing.assert_array_equal(read_content(tmp_path, content), to_floats(SAMPLES))


def test_gap_after_a_timestamp_reset_is_kept(tmp_path):
    content = mux_audio(SAMPLES, "mpegts", "mp2", video="mpeg4", offsets=create_gap(1))
    assert read_content(tmp_path, content * 2).shape[1] == 2 * read_content(tmp_path, content).shape[1]


def test_gap_beyond_the_limit_raises(tmp_path):
    content = mux_audio(SAMPLES, "matroska", "pcm_s16le", offsets=create_gap(MAX_GAP_SECONDS + 1))
    with pytest.raises(LatentmarkError, match="gaps of 3601 seconds; the limit is 3600"):
        read_content(tmp_path, content)


@pytest.mark.parametrize(
    "samples",
    [
        np.array([[0, 128, 192]], np.uint8),
        np.array([[-(2**15), 0, 2**14]], np.int16),
        np.array([[-(2**31), 0, 2**30]], np.int32),
        np.array([[-(2**63), 0, 2**62]], np.int64),
        np.array([[-1, 0, 0.5]], np.float32),
    ],
    ids=lambda samples: samples.dtype.name,
)
def test_assemble_blocks_scales_and_regroups(samples):
    blocks = assemble_blocks([samples] * 3, num_channels=1, block_length=4, dtype=np.float32)
    assert [block.tolist() for block in blocks] == [[[-1, 0, 0.5, -1]], [[0, 0.5, -1, 0]], [[0.5]]]
