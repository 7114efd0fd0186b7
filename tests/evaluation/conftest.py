import json
from typing import NamedTuple

import pytest


class BenchOutput(NamedTuple):
    report: dict
    stdout: str


@pytest.fixture
def run_bench(run_cli, tmp_path):
    """A function that runs `latentmark bench`, checks its exit status, and returns its JSON and its output."""

    def run_command(*arguments):
        json_path = tmp_path / "report.json"
        result = run_cli("bench", *arguments, "--json", json_path)
        assert result.status == 0, result.stderr
        return BenchOutput(json.loads(json_path.read_text(encoding="utf-8")), result.stdout)

    return run_command
