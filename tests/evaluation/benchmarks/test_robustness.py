import pytest


def test_bench_reports_accuracy_after_each_attack(run_bench, speech_directory):
    options = ["--clips", 3, "--judged", 0, "--attack", "mp3", "--attack", "noise:-30"]
    metrics = run_bench("--data", speech_directory, *options).report["attacks"]
    assert metrics["mp3"]["message_accuracy"]["value"] == 1
    assert metrics["mp3"]["false_positives"] == 0
    assert metrics["mp3"]["unmarked_clips"] == 3
    assert metrics["noise:-30"]["message_accuracy"]["value"] == 0
    assert metrics["noise:-30"]["bit_accuracy"]["value"] < 0.8


def test_bench_reports_unavailable_attack_as_not_run(run_bench, speech_directory, monkeypatch):
    monkeypatch.delenv("LATENTMARK_LYRA", raising=False)
    output = run_bench("--data", speech_directory, "--clips", 1, "--judged", 0, "--attack", "lyra")
    assert list(output.report["attacks"]["lyra"]) == ["not_run"]
    assert "not run" in output.stdout


@pytest.mark.slow
def test_bench_reports_speech_quality(run_bench, speech_directory):
    quality = run_bench("--data", speech_directory, "--clips", 3, "--attack", "none").report["quality"]["original"]
    assert quality["PESQ"]["value"] > 4.2
    assert quality["ViSQOL"]["value"] > 4.4
    assert quality["STOI"]["value"] > 0.97


@pytest.mark.slow
def test_music_option_selects_visqol_and_si_snr(run_bench, speech_directory):
    options = ["--music", "--each", 2, "--judged", 1, "--controls", 0, "--attack", "none"]
    report = run_bench("--data", speech_directory, *options).report
    assert report["clips"] == 10
    assert {name: score["count"] for name, score in report["quality"]["original"].items()} == {"ViSQOL": 1, "SI-SNR": 1}
