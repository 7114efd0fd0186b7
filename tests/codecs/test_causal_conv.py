import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st

from latentmark.codecs.causal_conv import CausalConv, replace_cpu_convolutions

given_dimensions = given(stride=st.integers(1, 4), num_taps=st.integers(1, 3), length=st.integers(1, 30))


@given_dimensions
def test_matches_left_padded_convolution(stride, num_taps, length):
    torch.manual_seed(0)
    conv = torch.nn.Conv1d(3, 5, stride * num_taps, stride)
    inputs = torch.randn(2, 3, length)
    expected = conv(F.pad(inputs, (stride * (num_taps - 1), -length % stride)))
    torch.testing.assert_close(CausalConv(conv)(inputs), expected)


@given_dimensions
def test_matches_right_trimmed_transposed_convolution(stride, num_taps, length):
    torch.manual_seed(0)
    conv = torch.nn.ConvTranspose1d(3, 5, stride * num_taps, stride)
    inputs = torch.randn(2, 3, length)
    torch.testing.assert_close(CausalConv(conv)(inputs), conv(inputs)[..., : length * stride])


@pytest.mark.slow
@pytest.mark.parametrize(("device", "expected_count"), [("cpu", 28), ("meta", 0)])
def test_only_cpu_convolutions_are_replaced(device, expected_count):
    with torch.device("meta"):
        model = transformers.MimiModel(transformers.MimiConfig())
    replace_cpu_convolutions(model.to_empty(device=device))
    assert sum(isinstance(module, CausalConv) for module in model.modules()) == expected_count
