import numpy as np
import pytest
import torch
from support.audio import SAMPLE_RATE, load_speech

from latentmark.evaluation.benchmarks.removal_and_forgery import measure_removal_and_forgery
from latentmark.evaluation.dataset import AudioClip


@pytest.mark.slow
def test_message_survives_waveform_averaging_and_can_be_copied(watermarker):
    waveforms = torch.from_numpy(load_speech(SAMPLE_RATE, 90)).split(3 * SAMPLE_RATE)
    clips = [AudioClip(waveform[None], SAMPLE_RATE) for waveform in waveforms]
    report = measure_removal_and_forgery(watermarker, clips, 2, np.random.default_rng(0))
    unmodified, averaged, *_, copied = report.metrics["attacks"].values()
    assert unmodified["message_accuracy"].value == 1
    assert averaged["message_accuracy"].value == 1
    assert copied["message_accuracy"].value == 1
