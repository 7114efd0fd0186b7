import pytest


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """An empty head cache for one test. It does not exist yet."""
    monkeypatch.setenv("LATENTMARK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
