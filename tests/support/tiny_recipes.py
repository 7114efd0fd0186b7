"""The recipes, reduced to run in seconds on the miniature codecs.

As a script, it trains one, and optionally sends itself SIGKILL at the start of a step:

    python tests/support/tiny_recipes.py METHOD DATA_DIRECTORY OUTPUT_DIRECTORY NUM_STEPS [KILL_AFTER_STEPS]
"""

import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from latentmark.models.deltamark import DeltaMarkConfig
from latentmark.models.neumark import NeuMarkConfig
from latentmark.models.waveform import WaveformConfig
from latentmark.training import deltamark, neumark
from latentmark.training.augmentation import CODEC_CYCLE, CODEC_ROUND_TRIP
from latentmark.training.inputs import RecipeInputs
from latentmark.training.recipe import DeviceContext
from latentmark.training.registry import TRAINING_METHODS
from latentmark.training.trainer import RunConfig, run_training
from latentmark.training.waveform import WaveformRecipeConfig

MINIATURES_DIRECTORY = Path(__file__).parents[1] / "miniatures"  # as a script, this file cannot import `support`
KEYLESS_METHODS = ["deltamark", "neumark"]
NUM_CALIBRATION_CLIPS = 7
SAVE_INTERVAL = 2

_KEYLESS_SIZES = {
    "batch_size": 2,
    "clip_seconds": 0.6,
    "num_validation_clips": 2,
    "num_pca_clips": 4,
    "num_replayed_clips": 2,
}
TINY_CONFIGS = {
    "waveform": WaveformRecipeConfig(
        model=WaveformConfig(8, [1, 1], 16, [1, 2]), num_channel_clips=4, num_codec_clips=0, learning_rate=0.01
    ),
    "deltamark": replace(
        deltamark.SMALL_PRESET,
        model=DeltaMarkConfig(
            num_calibration_clips=NUM_CALIBRATION_CLIPS,
            mlp_width=16,
            num_knots=4,
            period_ms=240,
            use_log_mel=True,
            stage_widths=[8, 8, 8, 24],
            stage_strides=[2, 1, 2, 1],
            blocks_per_stage=1,
            kernel_size=3,
        ),
        distortion_weights={"none": 1, "fast": 1, "mp3": 1, CODEC_CYCLE: 1},
        num_head_clips=2,
        **_KEYLESS_SIZES,
    ),
    "neumark": replace(
        neumark.SMALL_PRESET,
        model=NeuMarkConfig(
            num_calibration_clips=NUM_CALIBRATION_CLIPS,
            embedder_width=8,
            embedder_layers=1,
            extractor_width=24,
            extractor_layers=1,
        ),
        distortion_weights={"none": 1, "replace": 1, CODEC_ROUND_TRIP: 1},
        num_replayed_features=4,
        discriminator_width=1,
        **_KEYLESS_SIZES,
    ),
}


def create_inputs(method_name, data_directory, codec_source=None):
    codec_name = TRAINING_METHODS[method_name].default_codec_name
    return RecipeInputs([Path(data_directory)], codec_name, codec_source or MINIATURES_DIRECTORY / codec_name)


def create_recipe(method_name, config, data_directory, codec_source=None):
    """Return a recipe on the CPU that is ready for its first step."""
    torch.manual_seed(0)
    inputs = create_inputs(method_name, data_directory, codec_source)
    recipe = TRAINING_METHODS[method_name].recipe_class(config, inputs, DeviceContext(torch.device("cpu")))
    with torch.no_grad():
        recipe.on_train_start(np.random.default_rng(0))
    return recipe


def train(method_name, data_directory, output_directory, num_steps, seed=0, **config_changes):
    config = replace(TINY_CONFIGS[method_name], **config_changes)
    run_config = RunConfig(Path(output_directory), num_steps, seed, SAVE_INTERVAL)
    run_training(TRAINING_METHODS[method_name], config, create_inputs(method_name, data_directory), run_config)


def install_sigkill(recipe_class, kill_progress):
    original_forward = recipe_class.forward

    def forward_with_sigkill(self, rng, progress):
        if progress >= kill_progress:
            os.kill(os.getpid(), signal.SIGKILL)
        return original_forward(self, rng, progress)

    recipe_class.forward = forward_with_sigkill


if __name__ == "__main__":
    method_name, data_directory, output_directory, num_steps, *kill_after_steps = sys.argv[1:]
    if kill_after_steps:
        install_sigkill(TRAINING_METHODS[method_name].recipe_class, int(kill_after_steps[0]) / int(num_steps))
    train(method_name, data_directory, output_directory, int(num_steps))
