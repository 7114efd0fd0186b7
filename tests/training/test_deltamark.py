from dataclasses import replace

import numpy as np
import pytest
import torch
from support import tiny_recipes

from latentmark.training.deltamark import STAGES

pytestmark = pytest.mark.slow


@pytest.fixture
def recipe(speech_directory):
    config = replace(tiny_recipes.TINY_CONFIGS["deltamark"], max_validations_without_improvement=2)
    return tiny_recipes.create_recipe("deltamark", config, speech_directory)


def report_validation(recipe, clean_accuracy=1.0, distorted_accuracy=1.0, loss=1.0):
    metrics = dict.fromkeys(recipe.config.distortion_weights, distorted_accuracy)
    metrics |= {"none": clean_accuracy, "loss": loss, "log_multiplier": 0.0}
    recipe.on_validation_end({name: torch.tensor(value) for name, value in metrics.items()})


def test_stage_advances_at_its_target_accuracy(recipe):
    stage_names = []
    for clean_accuracy, distorted_accuracy in [(0.6, 0.5), (0.8, 0.5), (0.99, 0.6), (0.99, 0.6), (0.99, 0.95)]:
        report_validation(recipe, clean_accuracy, distorted_accuracy)
        stage_names.append(recipe.stage.name)
    assert stage_names == ["bootstrap", "generalization", "robustness", "robustness", "refinement"]


def test_distortions_are_weighted_by_bit_error_rate(recipe):
    report_validation(recipe, clean_accuracy=0.99, distorted_accuracy=0.6)
    weights = recipe.adaptive_distortion_weights
    assert weights["mp3"] > 2 * weights["none"]


def test_early_stopping_exports_best_weights_with_trained_head(recipe, tmp_path):
    recipe.stage_index.fill_(len(STAGES) - 1)
    report_validation(recipe, loss=0.5)
    best_log_alpha = recipe.model.log_alpha.item()
    recipe.model.log_alpha.data += 1
    report_validation(recipe, loss=0.6)
    assert not recipe.should_stop
    report_validation(recipe, loss=0.6)
    assert recipe.should_stop

    extractor_parameters = [parameter.clone() for parameter in recipe.model.stages.parameters()]
    recipe.export_checkpoint(tmp_path, np.random.default_rng(0))

    assert recipe.model.log_alpha.item() == best_log_alpha
    assert all(map(torch.equal, extractor_parameters, recipe.model.stages.parameters()))
    assert not torch.equal(recipe.model.presence_head[0].weight, recipe.best_model.presence_head[0].weight)
