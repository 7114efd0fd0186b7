from dataclasses import replace

import numpy as np
import pytest
from support import tiny_recipes

from latentmark.training.neumark import QualityReference

pytestmark = pytest.mark.slow


def compute_mel_loss_with_zero_offset(quality_reference, data_directory):
    config = replace(tiny_recipes.TINY_CONFIGS["neumark"], quality_reference=quality_reference)
    recipe = tiny_recipes.create_recipe("neumark", config, data_directory)
    for parameter in recipe.model.embedder.output_projection.parameters():
        parameter.data.zero_()
    _, metrics = recipe(np.random.default_rng(0), 0.0)
    return metrics["mel"].item()


def test_reconstruction_reference_excludes_codec_error(speech_directory):
    assert compute_mel_loss_with_zero_offset(QualityReference.RECONSTRUCTION, speech_directory) < 0.01


def test_original_reference_includes_codec_error(speech_directory):
    assert compute_mel_loss_with_zero_offset(QualityReference.ORIGINAL, speech_directory) > 0.1
