import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from huggingface_hub import SpaceCard
from support.environment import MINIATURES_DIRECTORY, REPOSITORY_ROOT

from latentmark.app import space
from latentmark.codecs import Encodec
from latentmark.codecs.loading import DownloadError

GOLDEN_HEAD_DIRECTORY = REPOSITORY_ROOT / "tests" / "golden" / "v1" / "encodec"  # for the EnCodec miniature
SPACE_PROGRAM = """
import json
import latentmark
from latentmark.app import layout, service
from latentmark.fitting import cache

cache.fit_head = None  # a Space must never train
layout.build_page()
watermarker = service.prepare_embedding("encodec", "k")
watermarker.save_pretrained("loaded_head")
try:
    service.prepare_embedding("speechtokenizer", "k")
except latentmark.LatentmarkError as error:
    print(json.dumps({"package": latentmark.__file__, "device": str(watermarker.device), "error": str(error)}))
"""


@pytest.fixture(autouse=True)
def stub_head_stores(monkeypatch):
    """The cache has a head for EnCodec, and SpeechTokenizer cannot be downloaded."""

    def create_head_store(backend, codec_source, device):
        if backend == "speechtokenizer":
            raise DownloadError("connection refused")
        return SimpleNamespace(load_or_fit=lambda: (None, GOLDEN_HEAD_DIRECTORY))

    monkeypatch.setattr(space, "create_head_store", create_head_store)


def create_hub_cache(directory):
    """Make the EnCodec miniature the cached download of the publisher's weights."""
    repository_directory = directory / f"models--{Encodec.repository.repo_id.replace('/', '--')}"
    shutil.copytree(MINIATURES_DIRECTORY / "encodec", repository_directory / "snapshots" / Encodec.repository.revision)
    return directory


def test_space_command_writes_card_and_reports_missing_backend(run_cli, tmp_path):
    result = run_cli("space", "--out", tmp_path)
    assert result.status == 0, result.stderr
    assert "lack the speechtokenizer backend" in result.stdout
    card = SpaceCard.load(tmp_path / "README.md").data.to_dict()
    assert card["sdk"] == "gradio"
    assert card["python_version"] == "3.12.12"
    assert len(card["short_description"]) <= 60  # the Hub's limit
    assert (tmp_path / "requirements.txt").read_text() == space.format_requirements()


@pytest.mark.parametrize("requirement", ["torch==2.11.0", "transformers", "pesq", "av"])
def test_requirements_include_runtime_dependency(requirement):
    assert any(line.startswith(requirement) for line in space.format_requirements().splitlines())


@pytest.mark.parametrize("requirement", ["gradio", "latentmark", "pytest", "mkdocs"])
def test_requirements_omit_package(requirement):
    assert requirement not in space.format_requirements()


def test_nonempty_output_directory_is_rejected(run_cli, tmp_path):
    (tmp_path / "app.py").write_text("existing")
    assert run_cli("space", "--out", tmp_path).status == 2
    assert (tmp_path / "app.py").read_text() == "existing"


@pytest.mark.slow
def test_space_loads_its_own_package_and_head(tmp_path):
    space_directory = tmp_path / "space"
    space.build_space(space_directory, print)
    environment = os.environ | {
        "SPACE_ID": "owner/name",
        "HF_HUB_CACHE": str(create_hub_cache(tmp_path / "hub")),
        "HF_HUB_OFFLINE": "1",
        "LATENTMARK_CACHE": str(tmp_path / "empty"),
    }

    output = subprocess.check_output([sys.executable, "-c", SPACE_PROGRAM], cwd=space_directory, env=environment)

    result = json.loads(output)
    assert result["package"] == str(space_directory / "latentmark" / "__init__.py")
    assert result["device"] == "cpu"
    assert "no head for speechtokenizer" in result["error"]
    loaded_weights = (space_directory / "loaded_head" / "model.safetensors").read_bytes()
    assert loaded_weights == (GOLDEN_HEAD_DIRECTORY / "model.safetensors").read_bytes()


def test_space_command_creates_and_uploads_space(run_cli, monkeypatch):
    calls = {}

    def create_repo(repo_id, space_sdk, space_hardware, **options):
        calls["create"] = (repo_id, space_sdk, space_hardware)
        return SimpleNamespace(repo_id=repo_id)

    def upload_folder(repo_id, folder_path, **options):
        calls["upload"] = (repo_id, sorted(path.name for path in folder_path.iterdir()))

    api = SimpleNamespace(create_repo=create_repo, upload_folder=upload_folder)
    monkeypatch.setattr("huggingface_hub.HfApi", lambda: api)
    assert run_cli("space", "me/demo", "--hardware", "zero-a10g").status == 0
    assert calls == {
        "create": ("me/demo", "gradio", "zero-a10g"),
        "upload": ("me/demo", ["README.md", "app.py", "latentmark", "requirements.txt"]),
    }
