"""Paths, and the handling of tools and models that a machine may lack."""

import os
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]
MINIATURES_DIRECTORY = REPOSITORY_ROOT / "tests" / "miniatures"
# CI sets this, so that a test that needs Mimi or Chromium fails there instead of being skipped.
IS_STRICT = bool(os.environ.get("LATENTMARK_TEST_STRICT"))


def skip_or_fail(reason):
    if IS_STRICT:
        pytest.fail(reason)
    pytest.skip(reason)
