import json
import sys

import pytest


@pytest.mark.parametrize(
    ("arguments", "option_name"),
    [
        (["--model", "mimi"], "--model"),
        (["--json", "report.json"], "--json"),
        (["--seed", 0], "--seed"),
        (["--music"], "--music"),
    ],
)
def test_option_before_subcommand_is_rejected(run_cli, arguments, option_name):
    result = run_cli("bench", *arguments, "messages", "--trials", 1)
    assert result.status == 2
    assert option_name in result.stderr
    assert result.stdout == ""


def test_baseline_rejects_latentmark_options(run_cli, speech_directory):
    result = run_cli("bench", "--data", speech_directory, "--model", "perth", "--strength", 2)
    assert result.status == 2
    assert "does not take" in result.stderr


@pytest.mark.parametrize("model", ["waveform", pytest.param("deltamark-mimi", marks=pytest.mark.slow)])
def test_bench_rejects_zero_false_positive_rate(run_cli, speech_directory, request, model):
    if model == "deltamark-mimi":
        request.getfixturevalue("mimi_directory")
    options = ["--model", model, "--attack", "none", "--clips", 1, "--judged", 0, "--false-positive-rate", 0]
    result = run_cli("bench", "--data", speech_directory, *options)
    assert result.status == 2
    assert "false_positive_rate" in result.stderr


def test_missing_scipy_is_reported_before_reading_data(run_cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy", None)
    assert 'pip install ".[bench]"' in run_cli("bench", "--data", tmp_path / "absent").stderr


def test_json_records_settings(run_cli, tmp_path):
    json_path = tmp_path / "report.json"
    run_cli("bench", "messages", "--trials", 3, "--json", json_path)
    assert json.loads(json_path.read_text())["settings"] == {"trials": 3, "seed": 0, "json": str(json_path)}


def test_unwritable_json_path_is_rejected_before_benchmark_runs(run_cli, tmp_path):
    result = run_cli("bench", "messages", "--trials", 1, "--json", tmp_path)
    assert result.status == 2
    assert "cannot be written" in result.stderr
    assert result.stdout == ""


@pytest.fixture
def failing_benchmark(monkeypatch):
    def raise_os_error(*_):
        raise OSError("the benchmark's own error")

    monkeypatch.setattr("latentmark.cli.bench.count_message_errors", raise_os_error)


def test_benchmark_error_is_not_attributed_to_json_path(run_cli, tmp_path, failing_benchmark):
    result = run_cli("bench", "messages", "--json", tmp_path / "report.json")
    assert "the benchmark's own error" in result.stderr
    assert "cannot be written" not in result.stderr


def test_failed_benchmark_leaves_no_file_or_directory(run_cli, tmp_path, failing_benchmark):
    result = run_cli("bench", "messages", "--json", tmp_path / "results" / "report.json")
    assert result.status == 2
    assert list(tmp_path.iterdir()) == []
