import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from latentmark.audio.overlap import OverlapBuffer


@given(st.lists(st.integers(0, 30), min_size=1, max_size=8), st.integers(1, 12), st.integers(0, 12))
def test_windows_do_not_depend_on_block_sizes(block_sizes, stride, overlap):
    signal = torch.arange(sum(block_sizes))
    window_length = stride + overlap
    buffer = OverlapBuffer()
    windows = []
    for block in signal.split(block_sizes):
        buffer.append(block)
        windows += [(start, window.tolist()) for start, window in buffer.pop_windows(window_length, stride)]

    expected_starts = range(0, len(signal) - window_length, stride)
    assert windows == [(start, list(range(start, start + window_length))) for start in expected_starts]
    assert buffer.read().tolist() == list(range(len(expected_starts) * stride, len(signal)))


@pytest.mark.parametrize("dim", [0, 1])
def test_discard_before_keeps_indices_and_releases_memory(dim):
    signal = torch.arange(100.0).view(10, 10)
    buffer = OverlapBuffer(dim)
    buffer.append(signal)
    buffer.discard_before(6)
    buffer.discard_before(-3)

    assert torch.equal(buffer.read(7, 9), signal.narrow(dim, 7, 2))
    assert buffer.read().untyped_storage().nbytes() == 4 * 10 * signal.element_size()
