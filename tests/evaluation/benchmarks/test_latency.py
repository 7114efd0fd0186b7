import time

import pytest
from support.audio import SAMPLE_RATE
from support.environment import MINIATURES_DIRECTORY, REPOSITORY_ROOT

from latentmark import LatentmarkError
from latentmark.evaluation.benchmarks import latency

pytestmark = pytest.mark.slow


class SlowFirstCallAdapter:
    """A baseline whose first call takes 300 ms, as if it compiled code."""

    def __init__(self, device):
        self.delay_seconds = 0.3

    def embed(self, clip, **_):
        time.sleep(self.delay_seconds)
        self.delay_seconds = 0.001
        return clip

    detect = embed


@pytest.fixture(autouse=True)
def single_round(monkeypatch):
    monkeypatch.setattr(latency, "SAMPLE_RATES", [SAMPLE_RATE])
    monkeypatch.setattr(latency, "NUM_ROUNDS", 1)


def test_speed_times_calls_and_warmed_up_baselines(run_bench, speech_directory, monkeypatch):
    monkeypatch.setitem(latency.TIMED_BASELINES, "Slow first call", SlowFirstCallAdapter)
    output = run_bench("speed", "--data", speech_directory, "--seconds", 2)
    [milliseconds] = output.report["milliseconds"].values()
    assert milliseconds["detect, unmarked"] < milliseconds["detect, unmarked, 100 keys"]
    assert milliseconds["Slow first call: embed"] < 100
    assert "AudioSeal (random weights): embed" in output.stdout
    assert "detect, marked, against Perth" in output.report["times_as_fast"]


def test_cold_start_loads_codec_from_option(run_bench, speech_directory, monkeypatch):
    """Offline, the subprocess can succeed only with the local codec that the checkpoint's head was fitted to."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    checkpoint_directory = REPOSITORY_ROOT / "tests" / "golden" / "v1" / "encodec"
    options = ["--model", checkpoint_directory, "--codec", MINIATURES_DIRECTORY / "encodec", "--alone", "--seconds", 2]
    assert "a new process" in run_bench("speed", "--data", speech_directory, *options).stdout


def test_cold_start_failure_raises_with_cause(watermarker, monkeypatch):
    monkeypatch.setattr(latency, "COLD_START_PROGRAM", "raise MemoryError('no space for the weights')")
    with pytest.raises(LatentmarkError, match="no space for the weights"):
        latency.measure_cold_start(watermarker, "waveform", None)
