"""Resumption, the identity of a run, and its logs."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from support import tiny_recipes
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from latentmark import LatentmarkError, samples
from latentmark.training import waveform
from latentmark.training.registry import TRAINING_METHODS
from latentmark.training.trainer import RunConfig, run_training

pytestmark = pytest.mark.slow


def read_weights(directory):
    return (directory / "model.safetensors").read_bytes()


def interrupt_forward_pass(monkeypatch, method_name, call_number):
    """Raise KeyboardInterrupt in that call of the recipe's `forward`. Return the list that records every call."""
    recipe_class = TRAINING_METHODS[method_name].recipe_class
    original_forward = recipe_class.forward
    calls = []

    def forward_with_interrupt(self, rng, progress):
        calls.append(progress)
        if len(calls) == call_number:
            raise KeyboardInterrupt
        return original_forward(self, rng, progress)

    monkeypatch.setattr(recipe_class, "forward", forward_with_interrupt)
    return calls


def launch_two_processes(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", tiny_recipes.__file__, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})


@pytest.fixture(scope="module")
def finished_run_template(speech_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    tiny_recipes.train("waveform", speech_directory, directory, 2)
    return directory


@pytest.fixture
def finished_run(finished_run_template, tmp_path):
    """The directory of a waveform run of 2 steps on `speech_directory`."""
    return shutil.copytree(finished_run_template, tmp_path / "finished")


@pytest.mark.parametrize("method_name", TRAINING_METHODS)
def test_interrupted_run_resumes_exactly_on_moved_data(method_name, speech_directory, tmp_path, monkeypatch):
    tiny_recipes.train(method_name, speech_directory, tmp_path / "uninterrupted", 4)
    calls = interrupt_forward_pass(monkeypatch, method_name, call_number=4)
    with pytest.raises(KeyboardInterrupt):
        tiny_recipes.train(method_name, speech_directory, tmp_path / "resumed", 4)

    moved_directory = shutil.copytree(speech_directory, tmp_path / "moved")
    tiny_recipes.train(method_name, moved_directory, tmp_path / "resumed", 4)

    assert calls[4:] == [0.5, 0.75]  # the steps after the last save
    assert read_weights(tmp_path / "resumed") == read_weights(tmp_path / "uninterrupted")
    assert (tmp_path / "resumed" / "log.jsonl").read_text() == (tmp_path / "uninterrupted" / "log.jsonl").read_text()
    events = EventAccumulator(str(tmp_path / "resumed" / "tensorboard")).Reload()
    tags = events.Tags()["scalars"]
    logged_steps = {tag: [event.step for event in events.Scalars(tag)] for tag in tags}
    assert logged_steps == {tag: [2, 4] if tag.startswith("validation/") else [1, 2, 3, 4] for tag in tags}
    assert {tag.startswith("validation/") for tag in tags} == {True, False}


def test_seed_changes_weights(speech_directory, finished_run, tmp_path):
    tiny_recipes.train("waveform", speech_directory, tmp_path / "other", 2, seed=1)
    assert read_weights(tmp_path / "other") != read_weights(finished_run)


def test_finished_run_can_be_extended(speech_directory, finished_run):
    previous_weights = read_weights(finished_run)
    tiny_recipes.train("waveform", speech_directory, finished_run, 3)
    assert read_weights(finished_run) != previous_weights
    assert len((finished_run / "log.jsonl").read_text().splitlines()) == 3


def test_finished_run_rejects_new_data(finished_run):
    previous_weights = read_weights(finished_run)
    with pytest.raises(LatentmarkError, match="differs in its data;"):
        tiny_recipes.train("waveform", samples.SPEECH, finished_run, 2)
    assert read_weights(finished_run) == previous_weights


def test_finished_run_rejects_new_music(speech_directory, finished_run):
    inputs = replace(tiny_recipes.create_inputs("waveform", speech_directory), music_directories=[samples.SPEECH])
    config = tiny_recipes.TINY_CONFIGS["waveform"]
    with pytest.raises(LatentmarkError, match="differs in its music;"):
        run_training(TRAINING_METHODS["waveform"], config, inputs, RunConfig(finished_run, 2))


def test_finished_run_rejects_edited_budgets(speech_directory, finished_run, monkeypatch):
    monkeypatch.setitem(waveform.BUDGETS, ("speech", "noise"), 0.001)
    with pytest.raises(LatentmarkError, match="differs in its budgets;"):
        tiny_recipes.train("waveform", speech_directory, finished_run, 2)


@pytest.mark.parametrize(("name", "value"), [("seed", 1), ("learning_rate", 0.5)])
def test_finished_run_rejects_other_settings(speech_directory, finished_run, name, value):
    with pytest.raises(LatentmarkError, match=f"differs in its {name};"):
        tiny_recipes.train("waveform", speech_directory, finished_run, 2, **{name: value})


def test_finished_run_rejects_other_method(speech_directory, finished_run):
    with pytest.raises(LatentmarkError, match="differs in its method;"):
        tiny_recipes.train("deltamark", speech_directory, finished_run, 2)


def test_checkpoint_without_state_is_not_overwritten(watermarker, speech_directory, tmp_path):
    watermarker.save_pretrained(tmp_path)
    with pytest.raises(LatentmarkError, match="no run to resume"):
        tiny_recipes.train("waveform", speech_directory, tmp_path, 2)


def test_two_processes_resume_exactly_after_sigkill(speech_directory, tmp_path):
    uninterrupted = launch_two_processes("neumark", speech_directory, tmp_path / "uninterrupted", 4)
    assert uninterrupted.returncode == 0, uninterrupted.stderr

    killed = launch_two_processes("neumark", speech_directory, tmp_path / "resumed", 4, 3)
    assert killed.returncode != 0
    [state_directory] = (tmp_path / "resumed").glob("state-*")
    assert (state_directory / "replay-0.pt").read_bytes() != (state_directory / "replay-1.pt").read_bytes()

    resumed = launch_two_processes("neumark", speech_directory, tmp_path / "resumed", 4)
    assert resumed.returncode == 0, resumed.stderr
    assert read_weights(tmp_path / "resumed") == read_weights(tmp_path / "uninterrupted")
    with pytest.raises(LatentmarkError, match="differs in its num_processes;"):
        tiny_recipes.train("neumark", speech_directory, tmp_path / "resumed", 6)
