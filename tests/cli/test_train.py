import json

import pytest
from support import tiny_recipes
from support.audio import KEY
from support.environment import MINIATURES_DIRECTORY

from latentmark import Watermarker, samples
from latentmark.checkpoint import BUNDLED_CHECKPOINTS_DIRECTORY
from latentmark.codecs import loading
from latentmark.training import waveform
from latentmark.training.registry import TRAINING_METHODS
from latentmark.utils.hub import HubError


@pytest.fixture
def unreachable_hub(monkeypatch):
    def fail_download(repo_id, *_):
        raise HubError(f"{repo_id} could not be downloaded (offline)")

    monkeypatch.setattr(loading, "download_files", fail_download)


@pytest.fixture
def run_train(run_cli, speech_directory, tmp_path):
    """A function that runs `train` on `speech_directory`, into `tmp_path`."""
    return lambda *arguments: run_cli("train", "--data", speech_directory, "--out", tmp_path, *arguments)


@pytest.fixture
def train_tiny_preset(run_train, tmp_path, monkeypatch):
    """A function that trains a keyless method for one step on the miniature EnCodec, and returns its run.json."""

    def train_method(method_name, *arguments):
        monkeypatch.setitem(TRAINING_METHODS[method_name].presets, "small", tiny_recipes.TINY_CONFIGS[method_name])
        codec_arguments = ["--codec", "encodec", "--codec-weights", MINIATURES_DIRECTORY / "encodec"]
        result = run_train(method_name, "--preset", "small", "--steps", 1, *codec_arguments, *arguments)
        assert result.status == 0, result.stderr
        return json.loads((tmp_path / "run.json").read_text())

    return train_method


def test_help_lists_registered_methods(run_cli):
    help_text = " ".join(run_cli("train", "--help").stdout.split())
    missing_names = [
        method.name for method in TRAINING_METHODS.values() if f"{method.name} ({method.description})" not in help_text
    ]
    assert missing_names == []


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ("audioseal", "choose from waveform, deltamark, neumark"),
        ("deltamark --reference original", "deltamark does not take --reference"),
        ("deltamark --music music", "deltamark does not take --music"),
        ("neumark --no-cycle", "neumark does not take --no-cycle"),
        ("neumark --preset huge", "choose from paper, small"),
        ("neumark --codec opus", "--codec must be one of"),
        ("--preset small", "waveform does not take --preset"),
        ("--codec weights/mimi", "goes in --codec-weights"),
    ],
)
def test_invalid_arguments_are_rejected(run_train, arguments, expected_error):
    result = run_train(*arguments.split())
    assert result.status == 2
    assert expected_error in result.stderr


@pytest.mark.usefixtures("unreachable_hub")
@pytest.mark.parametrize("method_name", TRAINING_METHODS)
def test_download_error_names_codec_weights_option(run_train, method_name):
    result = run_train(method_name)
    assert result.status == 2
    assert "could not be downloaded" in result.stderr
    assert "--codec-weights" in result.stderr
    assert "--codec " not in result.stderr


@pytest.mark.usefixtures("unreachable_hub")
@pytest.mark.parametrize("method_name", TRAINING_METHODS)
@pytest.mark.parametrize(
    ("arguments", "expected_source"), [([], "from/variable"), (["--codec-weights", "from/option"], "from/option")]
)
def test_codec_source_is_option_or_else_variable(run_train, monkeypatch, method_name, arguments, expected_source):
    codec_name = TRAINING_METHODS[method_name].default_codec_name
    monkeypatch.setenv(f"LATENTMARK_{codec_name.upper()}", "from/variable")
    result = run_train(method_name, *arguments)
    assert f"{expected_source} could not be downloaded" in result.stderr


@pytest.mark.slow
def test_no_cycle_removes_codec_cycle(train_tiny_preset):
    identity = train_tiny_preset("deltamark", "--no-cycle")
    assert list(identity["distortion_weights"]) == ["none", "fast", "mp3"]


@pytest.mark.slow
def test_reference_and_batch_override_preset(train_tiny_preset):
    identity = train_tiny_preset("neumark", "--reference", "original", "--batch", 3, "--bf16")
    assert identity["quality_reference"] == "original"
    assert identity["batch_size"] == 3


def test_waveform_trains_with_local_mimi(mimi_directory, unreachable_hub, run_train, tmp_path, monkeypatch):
    monkeypatch.setattr(waveform, "NUM_QUANTIZER_FIT_CLIPS", 24)  # encoding them is most of this test's time
    result = run_train(
        *("--codec-weights", mimi_directory),
        *("--music", samples.LOW_SPEECH),
        *("--init", BUNDLED_CHECKPOINTS_DIRECTORY / "waveform"),
        *("--steps", 2),
    )
    assert result.status == 0, result.stderr
    assert "Saved" in result.stdout
    assert "2/2" in result.stderr

    watermarker = Watermarker.from_pretrained(tmp_path, key=KEY)
    audio, sample_rate = samples.speech()
    assert watermarker.detect(watermarker.embed(audio, sample_rate, message=9), sample_rate).message == 9
