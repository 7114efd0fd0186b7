from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.audio import SAMPLE_RATE

from latentmark.losses.spectral import compute_loudness_loss, compute_masked_stft_loss, compute_mel_loss
from latentmark.training import deltamark, neumark

LOSSES = {
    "mel": partial(compute_mel_loss, sample_rate=SAMPLE_RATE, resolution_weights=neumark.MEL_RESOLUTION_WEIGHTS),
    "loudness": partial(compute_loudness_loss, sample_rate=SAMPLE_RATE),
    "masked_stft": partial(compute_masked_stft_loss, resolutions=deltamark.MASKING_RESOLUTIONS),
}


@pytest.mark.parametrize("compute_loss", LOSSES.values(), ids=LOSSES)
def test_loss_increases_with_perturbation_to_signal_ratio(compute_loss):
    generator = torch.Generator().manual_seed(0)
    levels = torch.tensor([0.1, 0.003]).repeat_interleave(SAMPLE_RATE)  # a loud second, then a quiet one
    audio = levels * torch.randn(1, 2 * SAMPLE_RATE, generator=generator)
    perturbation = 1e-3 * torch.randn(1, SAMPLE_RATE, generator=generator)

    unperturbed_loss = compute_loss(audio, audio)
    loud_half_loss = compute_loss(audio, audio + F.pad(perturbation, (0, SAMPLE_RATE)))
    quiet_half_loss = compute_loss(audio, audio + F.pad(perturbation, (SAMPLE_RATE, 0)))
    doubled_quiet_half_loss = compute_loss(audio, audio + F.pad(2 * perturbation, (SAMPLE_RATE, 0)))

    assert unperturbed_loss < loud_half_loss < quiet_half_loss < doubled_quiet_half_loss
