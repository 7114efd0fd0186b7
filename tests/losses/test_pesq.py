import math

import pesq
import pytest
import torch
from support.audio import SAMPLE_RATE, apply_attack

from latentmark.losses.pesq import compute_pesq_disturbance

MAX_RAW_SCORE = 4.5


def map_to_wideband_mos(raw_score):
    """ITU-T P.862.2."""
    return 0.999 + 4 / (1 + math.exp(3.8224 - 1.3669 * raw_score))


@pytest.mark.parametrize("attack", ["noise:40", "noise:25", "mp3:16", "gsm"])
def test_disturbance_tracks_pesq(speech, attack):
    noise_floor = torch.randn(3 * SAMPLE_RATE, generator=torch.Generator().manual_seed(0)).numpy() / 1000
    reference = speech[: 3 * SAMPLE_RATE] + noise_floor
    degraded = apply_attack(reference, attack)

    disturbance = compute_pesq_disturbance(torch.tensor(reference)[None], torch.tensor(degraded)[None], SAMPLE_RATE)

    expected_mos = pesq.pesq(SAMPLE_RATE, reference, degraded, "wb")
    assert map_to_wideband_mos(MAX_RAW_SCORE - disturbance.item()) == pytest.approx(expected_mos, abs=0.5)
