import pytest
import torch
from support.audio import KEY, SAMPLE_RATE, apply_attack

from latentmark.evaluation.metrics import compute_quality_metrics
from latentmark.losses.nsim import compute_nsim_loss
from latentmark.losses.stoi import compute_stoi_loss

MAX_VISQOL_SCORE = 5
VISQOL_PER_NSIM = 5.13  # the slope near the maximum score


@pytest.mark.slow
@pytest.mark.parametrize("strength", [1, 2])
def test_losses_track_stoi_and_visqol(watermarker, speech, strength):
    reference = torch.from_numpy(apply_attack(speech[: 3 * SAMPLE_RATE].copy(), "white"))[None]
    watermarked = watermarker.with_key(KEY, strength=strength).embed(reference, SAMPLE_RATE, message=1)

    stoi_loss = compute_stoi_loss(reference, watermarked).item()
    nsim_loss = compute_nsim_loss(reference, watermarked).item()

    scores = compute_quality_metrics(reference, watermarked, SAMPLE_RATE)
    assert stoi_loss == pytest.approx(1 - scores["STOI"], rel=0.15)
    assert VISQOL_PER_NSIM * nsim_loss == pytest.approx(MAX_VISQOL_SCORE - scores["ViSQOL"], rel=0.25)
