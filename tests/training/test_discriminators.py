import pytest
import torch

from latentmark.training.discriminators import DiscriminatorEnsemble


@pytest.fixture
def discriminators():
    torch.manual_seed(0)
    return DiscriminatorEnsemble(width=1)


@pytest.fixture
def watermarked():
    return torch.randn(2, 3000, generator=torch.Generator().manual_seed(1), requires_grad=True)


@pytest.fixture
def losses(discriminators, watermarked):
    reference = torch.randn(2, 3000, generator=torch.Generator().manual_seed(0))
    return discriminators.compute_losses(reference, watermarked)


@pytest.mark.parametrize("loss_name", ["adversarial", "features"])
def test_generator_loss_has_gradient_only_for_audio(discriminators, watermarked, losses, loss_name):
    losses[loss_name].backward()
    assert watermarked.grad.any()
    assert all(parameter.grad is None for parameter in discriminators.parameters())


def test_discriminator_loss_has_gradient_only_for_discriminators(discriminators, watermarked, losses):
    losses["discriminator"].backward()
    assert watermarked.grad is None
    assert all(parameter.grad is not None for parameter in discriminators.parameters())
