import json

import numpy as np
import pytest
import torch
from support import tiny_recipes
from support.audio import KEY, SAMPLE_RATE

from latentmark import Watermarker, samples
from latentmark.training.registry import TRAINING_METHODS
from latentmark.training.trainer import RunConfig, run_training


@pytest.mark.slow
def test_training_raises_z_score_and_exports_working_checkpoint(tmp_path, speech):
    rng_state = torch.get_rng_state()
    inputs = tiny_recipes.create_inputs("waveform", samples.FITTING)
    run_training(TRAINING_METHODS["waveform"], tiny_recipes.TINY_CONFIGS["waveform"], inputs, RunConfig(tmp_path, 90))
    assert torch.equal(torch.get_rng_state(), rng_state)

    z_scores = [json.loads(line)["z_edit"] for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert np.mean(z_scores[-10:]) > np.mean(z_scores[:10]) + 3

    watermarker = Watermarker.from_pretrained(tmp_path, key=KEY)
    watermarked = watermarker.embed(speech, SAMPLE_RATE, message=9)
    assert watermarker.detect(watermarked, SAMPLE_RATE).message == 9


def test_muon_trains_weight_matrices_and_adamw_the_other_parameters(speech_directory):
    recipe = tiny_recipes.create_recipe("waveform", tiny_recipes.TINY_CONFIGS["waveform"], speech_directory)

    muon, adamw = recipe.create_optimizers()

    matrices = {parameter for parameter in recipe.parameters() if parameter.ndim == 2}
    assert set(muon.param_groups[0]["params"]) == matrices
    assert set(adamw.param_groups[0]["params"]) == set(recipe.parameters()) - matrices
