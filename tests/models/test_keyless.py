import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from latentmark.codecs.config import CodecConfig
from latentmark.models.deltamark import DeltaMark, DeltaMarkConfig
from latentmark.models.keyless import MESSAGE_BITS, decode_message, unpack_bits

NULL_SCORE_STDS = torch.tensor([[3.0], [2.0], [1.0]])  # for 0.75, 1.5 and 3 s


def create_calibrated_model(generator):
    config = DeltaMarkConfig(num_calibration_clips=999, mlp_width=4, stage_widths=[4], stage_strides=[4])
    model = DeltaMark(config, CodecConfig(8000, 80, 4, 1))
    model.null_scores.copy_((NULL_SCORE_STDS * torch.randn(3, 999, generator=generator)).sort().values)
    return model


@given(st.integers(0, 2**MESSAGE_BITS - 1))
def test_decode_message_inverts_unpack_bits(message):
    [bits] = unpack_bits(torch.tensor([message]))
    assert decode_message(bits.numpy() - 0.5) == message


@pytest.mark.parametrize(
    ("seconds", "score_std", "min_rejection_rate"),
    [(0.75, 3, 0.065), (1.0, 2.6, 0.03), (3.0, 1, 0.065), (3.07, 1, 0.065)],  # it is conservative between durations
)
@given(seed=st.integers(0, 2**32))
def test_p_values_are_uniform_under_null_hypothesis(seconds, score_std, min_rejection_rate, seed):
    generator = torch.Generator().manual_seed(seed)
    model = create_calibrated_model(generator)
    p_values = model.compute_p_value(score_std * torch.randn(5000, generator=generator), seconds)
    assert min_rejection_rate < (p_values <= 0.1).double().mean() < 0.135


@pytest.mark.parametrize(
    ("seconds", "expected"), [(0.5, [1, 1]), (0.75, [0.001, 1]), (1.0, [0.001, 1]), (3.07, [0.001, 1])]
)
def test_p_values_of_extreme_scores(seconds, expected):
    model = create_calibrated_model(torch.Generator().manual_seed(0))
    assert model.compute_p_value(torch.tensor([99.0, -99.0]), seconds).tolist() == expected
