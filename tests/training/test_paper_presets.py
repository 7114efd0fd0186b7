"""The papers' own network sizes, on the full codec architectures with random weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from miniatures.full_size import create_full_size_model
from support import tiny_recipes
from support.environment import MINIATURES_DIRECTORY

from latentmark.training import deltamark, neumark
from latentmark.training.augmentation import CODEC_CYCLE

pytestmark = pytest.mark.slow


def count_million_parameters(module):
    return round(sum(parameter.numel() for parameter in module.parameters()) / 1e6, 2)


def assert_steps_update_only_trainable_parameters(recipe, loss_names):
    [optimizer] = recipe.create_optimizers()
    initial_codec_parameters = [parameter.clone() for parameter in recipe.codec.model.parameters()]
    parameters = {name: parameter for name, parameter in recipe.named_parameters() if parameter.requires_grad}
    initial_values = {name: parameter.clone() for name, parameter in parameters.items()}

    for global_step in range(2):
        optimizer.zero_grad()
        loss, metrics = recipe(np.random.default_rng(global_step), 0.0)
        loss.backward()
        optimizer.step()

    assert [name for name in loss_names if not metrics[name].isfinite()] == []
    assert [name for name in loss_names if not metrics[name].requires_grad] == []
    assert [name for name, parameter in parameters.items() if not parameter.grad.any()] == []
    assert [name for name, parameter in parameters.items() if torch.equal(parameter, initial_values[name])] == []
    assert all(map(torch.equal, initial_codec_parameters, recipe.codec.model.parameters()))


def test_deltamark_paper_preset_takes_optimizer_steps(speech_directory):
    config = replace(deltamark.PAPER_PRESET, batch_size=1, num_pca_clips=1)
    recipe = tiny_recipes.create_recipe("deltamark", config, speech_directory, create_full_size_model("encodec"))
    recipe.stage_index.fill_(len(deltamark.STAGES) - 1)
    # A very high error rate makes the codec cycle the most likely distortion.
    recipe.bit_error_rates.copy_(
        torch.tensor([1e3 if name == CODEC_CYCLE else 0 for name in config.distortion_weights])
    )

    assert recipe.model.mlp[-1].out_features == 128 * 64
    assert recipe.model.compute_offset(torch.ones(1, 16), 0, 225).shape == (1, 128, 225)
    assert_steps_update_only_trainable_parameters(recipe, ["message", "energy", "mel", "loudness", "masking"])


def test_neumark_paper_preset_takes_optimizer_steps(speech_directory, monkeypatch):
    monkeypatch.setenv("LATENTMARK_ENCODEC", str(MINIATURES_DIRECTORY / "encodec"))  # for the `encodec` distortions
    # The clip is short because the discriminators are large.
    config = replace(neumark.PAPER_PRESET, batch_size=1, num_pca_clips=1, clip_seconds=0.4)
    recipe = tiny_recipes.create_recipe("neumark", config, speech_directory, create_full_size_model("speechtokenizer"))

    assert count_million_parameters(recipe.model.embedder) == 3.71
    assert count_million_parameters(recipe.model.extractor) == 17.38
    loss_names = ["message", "presence", "adversarial", "features", "mel", "cosine"]
    assert_steps_update_only_trainable_parameters(recipe, loss_names)
