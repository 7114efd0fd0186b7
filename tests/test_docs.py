"""The `python` blocks of each page run, in order, as one program."""

import re
import subprocess
import sys

import pytest
from support.environment import REPOSITORY_ROOT

from latentmark.attacks import ATTACKS
from latentmark.backends.registry import BACKENDS

DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
PYTHON_BLOCK_PATTERN = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PROGRAMS = {
    page.name: "\n".join(blocks)
    for page in [REPOSITORY_ROOT / "README.md", *sorted(DOCS_DIRECTORY.glob("*.md"))]
    if (blocks := PYTHON_BLOCK_PATTERN.findall(page.read_text(encoding="utf-8")))
}


def find_code_names(page_name):
    return set(re.findall(r"`([\w-]+)`", (DOCS_DIRECTORY / page_name).read_text(encoding="utf-8")))


@pytest.mark.slow
@pytest.mark.parametrize("page_name", PROGRAMS)
def test_examples_run(page_name, tmp_path, request):
    if "mimi" in PROGRAMS[page_name]:
        request.getfixturevalue("mimi_directory")
    (tmp_path / "example.py").write_text(PROGRAMS[page_name], encoding="utf-8")
    result = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr


def test_every_attack_is_documented():
    assert set(ATTACKS) - find_code_names("cli.md") == {"none"}


def test_every_backend_is_documented():
    assert set(BACKENDS) - find_code_names("backends.md") == set()
