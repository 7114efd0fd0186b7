import pytest
import torch
from support.environment import MINIATURES_DIRECTORY

from latentmark.codecs import Encodec
from latentmark.training.differentiable_codec import DifferentiableCodec


@pytest.mark.slow
def test_output_is_the_exact_round_trip_and_has_a_gradient(speech):
    codec = Encodec(MINIATURES_DIRECTORY / "encodec", torch.device("cpu"))
    audio = torch.tensor(speech[:64_000]).view(2, -1)
    differentiable_codec = DifferentiableCodec(codec, [2, 8], codec.sample_rate)
    differentiable_codec.fit_quantizer(audio)

    decoded = differentiable_codec(audio.requires_grad_(), 8)
    decoded.square().sum().backward()

    torch.testing.assert_close(decoded, codec.round_trip(audio, 8))
    assert (audio.grad * audio).sum() > 0  # the output's energy increases with the input's gain
