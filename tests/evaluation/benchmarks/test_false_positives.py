from pathlib import Path

import numpy as np
import pytest
import torch
from support.audio import SAMPLE_RATE

from latentmark.evaluation.benchmarks.false_positives import count_false_positives
from latentmark.evaluation.dataset import AudioClip


@pytest.mark.slow
def test_p_values_respect_bound(run_bench, speech_directory):
    counts = run_bench("null", "--data", speech_directory, "--trials", 180).report["kinds"]["all"]
    assert counts["trials"] == 180
    assert counts["detected"] == 0
    assert counts["p below 0.1"] <= 18


@pytest.mark.parametrize("name", ["looped", "noise", "tones", "silence", "another key's mark", "all"])
def test_directory_with_reserved_name_has_separate_row(watermarker, speech, name):
    clips_by_directory = {Path(name): [AudioClip(torch.tensor(speech)[None], SAMPLE_RATE).truncate(3)]}
    counts = count_false_positives(watermarker, clips_by_directory, 1, np.random.default_rng(0)).metrics["kinds"]
    assert counts[f"./{name}"]["trials"] == 1
    assert name in counts


def test_keyless_model_runs_without_watermarked_trials(run_bench, speech_directory, mimi_directory):
    counts = run_bench("null", "--data", speech_directory, "--trials", 5, "--model", "deltamark-mimi").report["kinds"]
    assert list(counts) == [str(speech_directory), "looped", "noise", "tones", "silence", "all"]
    assert counts[str(speech_directory)]["trials"] == 1
