import pytest
from support.audio import KEY
from support.environment import MINIATURES_DIRECTORY

from latentmark import LatentmarkError, Watermarker

TOKEN = "hf_secret"


@pytest.fixture
def hub_calls(monkeypatch, watermarker, tmp_path):
    """Replace the Hub client by one that serves a saved checkpoint or a miniature codec, and records its arguments."""
    watermarker.save_pretrained(tmp_path / "checkpoint")
    directories = {"team/mark": tmp_path / "checkpoint", "team/codec": MINIATURES_DIRECTORY / "encodec"}
    calls = []

    def download_snapshot(repo_id, **options):
        calls.append((repo_id, options["revision"], options["token"], options["cache_dir"]))
        if repo_id not in directories:
            raise ConnectionError("404 Not Found\nmore detail")
        return str(directories[repo_id])

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    return calls


@pytest.mark.parametrize(("name", "revision"), [("team/mark", "v2"), ("team/mark@v2", None)])
def test_from_pretrained_passes_hub_options(hub_calls, tmp_path, name, revision):
    Watermarker.from_pretrained(name, key=KEY, revision=revision, token=TOKEN, cache_dir=tmp_path)
    assert hub_calls == [("team/mark", "v2", TOKEN, tmp_path)]


@pytest.mark.slow
def test_codec_download_gets_token_and_cache_directory(hub_calls, tmp_path):
    watermarker = Watermarker.from_pretrained(
        "encodec", key=KEY, codec="team/codec@v3", token=TOKEN, cache_dir=tmp_path
    )
    assert watermarker.codec_sample_rate == 24_000
    assert hub_calls == [("team/codec", "v3", TOKEN, tmp_path)]


def test_failed_download_raises_with_cause(hub_calls):
    with pytest.raises(LatentmarkError, match=r"team/missing could not be downloaded \(404 Not Found\)"):
        Watermarker.from_pretrained("team/missing", key=KEY)
