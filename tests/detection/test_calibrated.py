import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from latentmark.detection.calibrated import adjust_benjamini_hochberg, iter_windows

SAMPLE_RATE = 8000
FRAME_LENGTH = 640
WINDOW_LENGTH = 24_000


@given(st.integers(1, 100_000), st.integers(500, 50_000))
def test_windows_cover_audio_for_any_block_length(num_samples, block_length):
    sample_indices = torch.arange(num_samples)[None]
    windows = list(iter_windows(sample_indices.split(block_length, dim=1), SAMPLE_RATE, FRAME_LENGTH / SAMPLE_RATE))
    for start_seconds, window in windows:
        assert window[0, 0] == round(start_seconds * SAMPLE_RATE)
        assert window[0, 0] % FRAME_LENGTH == 0
        assert min(num_samples, WINDOW_LENGTH) <= window.shape[1] <= WINDOW_LENGTH + FRAME_LENGTH
    covered_indices = torch.cat([window[0] for _, window in windows]).unique()
    assert len(covered_indices) >= num_samples - FRAME_LENGTH


def test_benjamini_hochberg_is_monotone_and_keeps_input_order():
    adjusted = adjust_benjamini_hochberg(np.array([0.04, 0.5, 0.001, 0.03]))
    assert adjusted == pytest.approx([0.04 * 4 / 3, 0.5, 0.004, 0.04 * 4 / 3])
