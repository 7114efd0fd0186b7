"""The benchmark pages agree with the JSON files in docs/results, and those with their recorded commands."""

import importlib.util
import json
import shlex
import tomllib

import pytest
import typer
from support.environment import REPOSITORY_ROOT

from latentmark.cli import bench
from latentmark.cli.bench_common import get_settings

RESULTS_DIRECTORY = REPOSITORY_ROOT / "docs" / "results"
RUNS = tomllib.loads((RESULTS_DIRECTORY / "runs.toml").read_text(encoding="utf-8"))

module_spec = importlib.util.spec_from_file_location("tables", REPOSITORY_ROOT / "docs" / "tables.py")
tables = importlib.util.module_from_spec(module_spec)
module_spec.loader.exec_module(tables)


def parse_settings(command_line):
    """Return the settings that a `latentmark bench` command line writes to its JSON file, without running it."""
    _, _, *arguments = shlex.split(command_line)
    command = typer.main.get_command(bench.app)
    if arguments[0] in command.commands:
        command = command.commands[arguments.pop(0)]
    settings = get_settings(command.make_context("bench", arguments))
    return json.loads(json.dumps(settings, default=str))


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_page_matches_results(page):
    text = page.read_text(encoding="utf-8")
    assert text == tables.render_page(text), "run `python docs/plots.py`"


def test_every_block_appears_once():
    names = [name for page in tables.PAGES for name in tables.BLOCK_PATTERN.findall(page.read_text(encoding="utf-8"))]
    assert sorted(names) == sorted(tables.BLOCKS)


def test_every_result_has_command_and_hardware():
    expected = {path.stem: ["command", "hardware"] for path in RESULTS_DIRECTORY.glob("*.json")}
    assert {name: list(run) for name, run in RUNS.items()} == expected


@pytest.mark.parametrize("name", RUNS)
def test_command_gives_recorded_settings(name):
    recorded_settings = tables.load_result(name)["settings"]
    settings = parse_settings(RUNS[name]["command"])
    assert {key: settings[key] for key in recorded_settings} == recorded_settings
