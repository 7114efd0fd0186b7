"""The head cache, with a stub in place of the training."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
import safetensors.torch
import torch
import transformers
from support.audio import KEY
from support.environment import MINIATURES_DIRECTORY

from latentmark import LatentmarkError, Watermarker
from latentmark.models.waveform import WaveformModel

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cache_directory")]

ENCODEC_DIRECTORY = MINIATURES_DIRECTORY / "encodec"
FIT_COMMAND = ("fit", "encodec", "--codec", ENCODEC_DIRECTORY)
# Prints "ready" when only the cache lookup remains, waits for a line of input, and prints "fit" if it trains a head.
CONCURRENT_PROGRAM = """
import sys, time
from latentmark import Watermarker
from latentmark.fitting import cache

def fit_head(create_embedder, model, config):
    print("fit")
    time.sleep(0.5)
    return create_embedder()

cache.fit_head = fit_head
watermarker = Watermarker("speechtokenizer", key="k", codec=sys.argv[1])
watermarker.codec
print("ready", flush=True)
input()
watermarker.load_embedder()
"""


@pytest.fixture
def fit_configs(monkeypatch):
    """The config of each training run so far. The stub stores the run's number, from 1, as the head's gain."""
    configs = []

    def fit_head(create_embedder, model, config):
        configs.append(config)
        embedder = create_embedder()
        embedder.network.gain.fill_(len(configs))
        return embedder

    monkeypatch.setattr("latentmark.fitting.cache.fit_head", fit_head)
    return configs


def load_head(codec=ENCODEC_DIRECTORY):
    Watermarker("encodec", key=KEY, codec=codec).load_embedder()


def find_weights(directory):
    [path] = directory.rglob("model.safetensors")
    return path


def read_run_number(directory):
    return safetensors.torch.load(find_weights(directory).read_bytes())["gain"].item()


def load_modified_codec():
    model = transformers.EncodecModel.from_pretrained(ENCODEC_DIRECTORY)
    model.decoder.layers[0].conv.bias.data[0] += 0.1
    return model


def test_concurrent_processes_fit_once():
    command = [sys.executable, "-c", CONCURRENT_PROGRAM, MINIATURES_DIRECTORY / "speechtokenizer"]
    with ExitStack() as stack:
        processes = [
            stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
            for _ in range(2)
        ]
        assert [process.stdout.readline() for process in processes] == ["ready\n", "ready\n"]
        for process in processes:
            print(file=process.stdin, flush=True)
        outputs = [process.communicate(timeout=150)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    assert sorted(outputs) == ["", "fit\n"]


def test_cached_head_serves_any_source_of_same_weights(fit_configs, run_cli):
    assert run_cli(*FIT_COMMAND).status == 0
    load_head()
    load_head(transformers.EncodecModel.from_pretrained(ENCODEC_DIRECTORY))
    assert len(fit_configs) == 1


def test_damaged_head_is_fitted_again(fit_configs, cache_directory):
    load_head()
    os.truncate(find_weights(cache_directory), 100)
    load_head()
    load_head()
    assert len(fit_configs) == 2


def test_other_codec_weights_get_their_own_head(fit_configs):
    load_head()
    load_head(load_modified_codec())
    load_head()
    assert len(fit_configs) == 2


def test_other_chip_estimator_gets_its_own_head(fit_configs, monkeypatch, tmp_path):
    load_head()
    retrained = WaveformModel.load()
    retrained.chip_estimator.backbone.band_embedding += 0.1
    retrained.save(tmp_path / "bundled" / "waveform")
    monkeypatch.setattr("latentmark.models.waveform.BUNDLED_CHECKPOINTS_DIRECTORY", tmp_path / "bundled")
    load_head()
    assert len(fit_configs) == 2


@pytest.mark.usefixtures("fit_configs")
def test_head_rejects_other_codec_weights(cache_directory):
    load_head()
    head_directory = find_weights(cache_directory).parent
    with pytest.raises(LatentmarkError, match="other EnCodec weights"):
        Watermarker.from_pretrained(head_directory, key=KEY, codec=load_modified_codec()).load_embedder()


@pytest.mark.usefixtures("fit_configs")
@pytest.mark.parametrize(
    ("options", "expected_status", "expected_run_number"),
    [
        ([], 0, 1),
        (["--seed", "1"], 2, 1),
        (["--steps", "5"], 2, 1),
        (["--overwrite"], 0, 2),
        (["--seed", "1", "--overwrite"], 0, 2),
    ],
    ids=str,
)
def test_fit_replaces_cached_head_only_with_overwrite(
    run_cli, cache_directory, options, expected_status, expected_run_number
):
    load_head()
    result = run_cli(*FIT_COMMAND, *options)
    assert result.status == expected_status, result.stderr
    assert read_run_number(cache_directory) == expected_run_number


@pytest.mark.usefixtures("fit_configs")
def test_fit_writes_checkpoint_to_output_directory(run_cli, cache_directory, tmp_path):
    output_directory = tmp_path / "out"
    assert run_cli(*FIT_COMMAND, "--out", output_directory).status == 0
    assert {path.name for path in output_directory.iterdir()} == {"README.md", "config.json", "model.safetensors"}
    watermarker = Watermarker.from_pretrained(output_directory, key=KEY, codec=ENCODEC_DIRECTORY)
    assert watermarker.backend == "encodec"
    assert torch.equal(watermarker.implementation.load_embedder().network.gain.cpu(), torch.tensor(1.0))
    assert not cache_directory.exists()


@pytest.mark.usefixtures("fit_configs")
def test_fit_replaces_output_directory_only_with_overwrite(run_cli, tmp_path):
    command = (*FIT_COMMAND, "--out", tmp_path / "out")
    run_cli(*command)
    assert "--overwrite" in run_cli(*command).stderr
    assert read_run_number(tmp_path / "out") == 1
    assert run_cli(*command, "--overwrite").status == 0
    assert read_run_number(tmp_path / "out") == 2


def test_unwritable_cache_fails_before_fitting(fit_configs, cache_directory):
    cache_directory.write_text("a file, not a directory")
    with pytest.raises(LatentmarkError, match="LATENTMARK_CACHE"):
        load_head()
    assert fit_configs == []
