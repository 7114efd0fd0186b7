import pytest
from support.environment import MINIATURES_DIRECTORY

from latentmark.evaluation.adapters import TrialDetection
from latentmark.evaluation.benchmarks.papers import compute_paper_metrics
from latentmark.evaluation.runner import TrialResult


@pytest.fixture
def miniature_encodec_only(monkeypatch, tmp_path):
    """Makes the weights of every other neural codec and baseline unavailable."""
    for name in ("dac16", "dac24", "wavtokenizer", "mimi", "audioseal", "wavmark"):
        monkeypatch.setenv(f"LATENTMARK_{name.upper()}", str(tmp_path / "absent"))
    monkeypatch.setenv("LATENTMARK_ENCODEC", str(MINIATURES_DIRECTORY / "encodec"))


def test_paper_metrics_follow_their_definitions():
    detections = [
        TrialDetection(True, 1.0, 0xFF00, None),
        TrialDetection(True, 0.8, 0xFF0F, None),
        TrialDetection(False, 0.2, 0xFF00, None),
        TrialDetection(False, 0.0, 0x0F0F, None),
    ]
    control_detections = [TrialDetection(True, 0.6, 0, None), TrialDetection(False, 0.0, 0, None)]
    result = TrialResult("model", "none", 16, [0xFF00] * 4, detections, control_detections)
    assert compute_paper_metrics(result) == pytest.approx(
        {"true_positives": 0.5, "full_messages": 0.25, "det": 0.6, "bit": 52 / 64, "false_positives": 1, "unmarked": 2}
    )


@pytest.mark.slow
def test_neumark_suite_averages_only_complete_groups(run_bench, speech_directory, miniature_encodec_only):
    output = run_bench("neumark", "--data", speech_directory, "--clips", 2, "--model", "waveform", "--model", "wavmark")
    report = output.report
    assert len({*report["attacks"], *report["not_run"]} - {"wavmark"}) == 18 + 3  # the paper's, then Mimi and Lyra
    assert report["averages"] == {"mean, 12 edits": {"waveform": {"det": 1, "bit": 1}}}
    assert {"wavmark", "dac16", "dac24", "wavtokenizer"} <= set(report["not_run"])
    assert "1.00 / 1.00 | not run" in output.stdout


@pytest.mark.slow
def test_deltamark_suite_runs_available_attacks(run_bench, speech_directory, miniature_encodec_only):
    report = run_bench("deltamark", "--data", speech_directory, "--clips", 2, "--model", "waveform").report
    assert "dac24:32" in report["not_run"]
    assert "encodec:24,times=4" in report["attacks"]
    assert report["attacks"]["mp3:64"]["waveform"]["full_messages"] == 1
    assert list(report["quality"]["waveform"]) == ["original"]


@pytest.mark.slow
def test_suite_applies_each_pass_of_repeated_attack(run_bench, speech_directory):
    """The passes leave 2.1 s, 1.2 s, 0.3 s and no audio. The waveform backend must also ignore --codec."""
    attacks = ["crop:0.9", "crop:0.9,times=2", "crop:0.9,times=3", "crop:0.9,times=4"]
    options = ["--clips", 1, "--model", "waveform", "--codec", "unused", *(f"--attack={attack}" for attack in attacks)]
    report = run_bench("deltamark", "--data", speech_directory, *options).report
    assert [row["waveform"]["true_positives"] for row in report["attacks"].values()] == [1, 1, 0]
    assert list(report["not_run"]) == ["crop:0.9,times=4"]
