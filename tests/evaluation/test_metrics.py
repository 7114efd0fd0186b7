import pytest
import torch
from support.audio import SAMPLE_RATE

from latentmark.evaluation.metrics import compute_quality_metrics

NUM_SAMPLES = 3 * SAMPLE_RATE
NOISE = torch.randn(1, NUM_SAMPLES, generator=torch.Generator().manual_seed(0))


@pytest.mark.slow
def test_every_metric_decreases_with_noise(speech):
    reference = torch.tensor(speech[:NUM_SAMPLES])[None]
    low_noise_scores = compute_quality_metrics(reference, reference + 1e-4 * NOISE, SAMPLE_RATE)
    high_noise_scores = compute_quality_metrics(reference, reference + 3e-2 * NOISE, SAMPLE_RATE)
    decreased_metrics = [name for name, score in low_noise_scores.items() if high_noise_scores[name] < score]
    assert decreased_metrics == ["PESQ", "ViSQOL", "STOI", "SI-SNR"]


@pytest.mark.slow
def test_silent_reference_has_no_metrics():
    assert compute_quality_metrics(torch.zeros_like(NOISE), NOISE, SAMPLE_RATE) == {}
