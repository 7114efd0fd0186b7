import json
import shutil
from dataclasses import asdict

import pytest
import safetensors.torch
import torch
from support.environment import REPOSITORY_ROOT

from latentmark import LatentmarkError, checkpoint
from latentmark.backends.registry import resolve_model
from latentmark.checkpoint import (
    BUNDLED_CHECKPOINTS_DIRECTORY,
    CONFIG_FILENAME,
    WEIGHTS_FILENAME,
    compute_fingerprint,
    load_checkpoint,
    read_config,
    save_checkpoint,
)
from latentmark.codecs.config import CodecConfig
from latentmark.models.keyless import KeylessModel
from latentmark.models.waveform import WaveformConfig, WaveformModel

GOLDEN_DIRECTORY = REPOSITORY_ROOT / "tests" / "golden" / "v1"
CHECKPOINT_DIRECTORIES = {
    f"{label}-{config_path.parent.name}": config_path.parent
    for label, root in [("bundled", BUNDLED_CHECKPOINTS_DIRECTORY), ("golden", GOLDEN_DIRECTORY)]
    for config_path in sorted(root.glob(f"*/{CONFIG_FILENAME}"))
}


def load_model(directory):
    """Load the network of any checkpoint, without its codec."""
    network_class = resolve_model(directory)[0].network_class
    if network_class is None:
        return WaveformModel.load(directory)
    if issubclass(network_class, KeylessModel):
        codec_config = CodecConfig(**read_config(directory)["codec_config"])
        return load_checkpoint(
            directory,
            lambda hyperparameters: network_class(network_class.config_class(**hyperparameters), codec_config),
        )
    return load_checkpoint(directory, lambda dimensions: network_class(CodecConfig(**dimensions)))


def read_stored_config(directory):
    return json.loads((directory / CONFIG_FILENAME).read_text())


def edit_stored_config(directory, **entries):
    (directory / CONFIG_FILENAME).write_text(json.dumps(read_stored_config(directory) | entries))


@pytest.fixture
def checkpoint_directory(tmp_path):
    return shutil.copytree(GOLDEN_DIRECTORY / "waveform", tmp_path / "checkpoint")


@pytest.mark.parametrize("directory", CHECKPOINT_DIRECTORIES.values(), ids=CHECKPOINT_DIRECTORIES)
def test_saving_loaded_checkpoint_reproduces_stored_names_and_values(directory, tmp_path):
    model = load_model(directory)
    save_checkpoint(tmp_path, model, read_config(directory) | {"model": asdict(model.config)})

    assert read_stored_config(tmp_path) == read_stored_config(directory)
    saved_weights = safetensors.torch.load_file(tmp_path / WEIGHTS_FILENAME)
    original_weights = safetensors.torch.load_file(directory / WEIGHTS_FILENAME)
    assert saved_weights.keys() == original_weights.keys()
    torch.testing.assert_close(saved_weights, original_weights, rtol=0, atol=0)


def test_earlier_version_is_loaded(checkpoint_directory, monkeypatch):
    expected_fingerprint = compute_fingerprint(WaveformModel.load(checkpoint_directory))
    monkeypatch.setattr(checkpoint, "CHECKPOINT_VERSION", 2)
    assert compute_fingerprint(WaveformModel.load(checkpoint_directory)) == expected_fingerprint


def test_later_version_is_rejected(checkpoint_directory):
    edit_stored_config(checkpoint_directory, version=checkpoint.CHECKPOINT_VERSION + 1)
    with pytest.raises(LatentmarkError, match="upgrade latentmark"):
        WaveformModel.load(checkpoint_directory)


@pytest.mark.parametrize(
    "entries",
    [{"version": "one"}, {"model": {"unknown_field": 1}}, {"model": {"embedder_width": 4}}, {"options": None}],
    ids=str,
)
def test_invalid_config_raises(checkpoint_directory, entries):
    edit_stored_config(checkpoint_directory, **entries)
    with pytest.raises(LatentmarkError, match="cannot load the checkpoint"):
        WaveformModel.load(checkpoint_directory)


@pytest.mark.parametrize("filename", [CONFIG_FILENAME, WEIGHTS_FILENAME])
def test_truncated_file_raises(checkpoint_directory, filename):
    path = checkpoint_directory / filename
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(LatentmarkError, match="cannot load the checkpoint"):
        WaveformModel.load(checkpoint_directory)


def test_fingerprint_depends_on_values_but_not_on_names_or_precision():
    model = WaveformModel(WaveformConfig(4, [1], 4, [1]))
    fingerprint = compute_fingerprint(model)
    assert compute_fingerprint(torch.nn.Sequential(model.chip_estimator, model.embedder)) == fingerprint
    assert compute_fingerprint(model.bfloat16()) == fingerprint
    model.embedder.backbone.band_embedding.data[0, 0, 0] = 1
    assert compute_fingerprint(model) != fingerprint
