import pytest
import torch
from support.audio import SAMPLE_RATE

from latentmark.audio.resample import resample


@pytest.mark.parametrize("target_sample_rate", [8000, 13_337, 24_000, 48_000])
def test_backward_pass_is_adjoint_of_resampling(target_sample_rate):
    generator = torch.Generator().manual_seed(0)
    audio = torch.randn(2, 4000, generator=generator, requires_grad=True)
    resampled = resample(audio, SAMPLE_RATE, target_sample_rate)
    # The probe is correlated with the output, so that the inner product is far from 0.
    probe = resampled.detach() + torch.randn(resampled.shape, generator=generator)

    inner_product = (resampled * probe).sum()
    inner_product.backward()

    assert (audio.grad * audio).sum().item() == pytest.approx(inner_product.item(), rel=0.01)
