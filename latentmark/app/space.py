"""Builds a Hugging Face Space of the demo, and uploads it."""

import shutil
from collections.abc import Callable
from importlib.metadata import requires
from pathlib import Path

import huggingface_hub

from latentmark.backends.registry import create_head_store, get_backends_with_heads
from latentmark.checkpoint import BUNDLED_CHECKPOINTS_DIRECTORY, CONFIG_FILENAME, WEIGHTS_FILENAME
from latentmark.codecs import Mimi
from latentmark.codecs.loading import DownloadError
from latentmark.errors import LatentmarkError
from latentmark.utils.torch_context import resolve_device

# ZeroGPU supports only certain versions of Python and torch. These also work on a CPU Space.
PYTHON_VERSION = "3.12.12"
TORCH_VERSION = "2.11.0"
GRADIO_VERSION = "6.34.0"
EXTRAS = ("app", "bench", "codecs", "speechtokenizer")
# torch is pinned, the Space's builder installs Gradio, and the package itself is copied.
OMITTED_REQUIREMENT_PREFIXES = ("torch", "gradio", "latentmark")

APP_SCRIPT = "from latentmark.app import launch\n\nlaunch()\n"
SPACE_CARD = f"""---
title: latentmark
emoji: 🔏
colorFrom: green
colorTo: indigo
sdk: gradio
sdk_version: {GRADIO_VERSION}
python_version: "{PYTHON_VERSION}"
app_file: app.py
short_description: An audio watermark that survives neural codecs
license: mit
models:
  - {Mimi.repository.repo_id}
preload_from_hub:
  - {Mimi.repository.repo_id} {",".join(Mimi.repository.filenames)} {Mimi.repository.revision}
---

The demo of latentmark, a keyed audio watermark. It uses Kyutai's Mimi codec (CC BY 4.0).
"""


def build_space(output_directory: Path, report_warning: Callable[[str], object]) -> None:
    """Write the files of a Space, including a fitted head for each backend whose codec can be downloaded.

    A Space installs its requirements before it copies the other files, so the package cannot be one of them. It is
    copied beside app.py instead.
    """
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise LatentmarkError(f"{output_directory} must be a new or empty directory")
    package_directory = output_directory / "latentmark"
    checkpoints_directory = package_directory / "checkpoints"
    ignore = shutil.ignore_patterns("__pycache__", "checkpoints")
    shutil.copytree(Path(__file__).parents[1], package_directory, ignore=ignore)
    shutil.copytree(BUNDLED_CHECKPOINTS_DIRECTORY, checkpoints_directory)

    for backend in get_backends_with_heads():
        if not (checkpoints_directory / backend).is_dir():
            try:
                _export_head(backend, checkpoints_directory / backend)
            except DownloadError as error:
                report_warning(f"The Space will lack the {backend} backend: {error.problem}")

    texts = {"README.md": SPACE_CARD, "app.py": APP_SCRIPT, "requirements.txt": format_requirements()}
    for filename, text in texts.items():
        (output_directory / filename).write_text(text, encoding="utf-8")


def format_requirements() -> str:
    """Return a requirements.txt with the package's core dependencies and those of EXTRAS."""
    requirements = {f"torch=={TORCH_VERSION}", f"torchaudio=={TORCH_VERSION}"}  # speechtokenizer requires torchaudio
    for line in requires("latentmark") or ():
        requirement, _, marker = line.replace('"', "'").partition(";")
        is_selected = not marker or any(f"'{extra}'" in marker for extra in EXTRAS)
        if is_selected and not requirement.startswith(OMITTED_REQUIREMENT_PREFIXES):
            requirements.add(requirement.strip())
    return "".join(f"{requirement}\n" for requirement in sorted(requirements))


def upload_space(directory: Path, space_id: str, hardware: str | None, *, private: bool) -> str:
    """Create the Space unless it exists, upload `directory` to it, and return its URL."""
    try:
        api = huggingface_hub.HfApi()
        url = api.create_repo(
            space_id,
            repo_type="space",
            space_sdk="gradio",
            space_hardware=huggingface_hub.SpaceHardware(hardware) if hardware else None,
            private=private,
            exist_ok=True,
        )
        api.upload_folder(repo_id=url.repo_id, repo_type="space", folder_path=directory, delete_patterns="latentmark/*")
    except Exception as error:  # the Hub client lets the errors of its HTTP library through
        raise LatentmarkError(
            f"the Space {space_id} could not be uploaded; to sign in, run `hf auth login`: {error}"
        ) from error
    return str(url)


def _export_head(backend: str, output_directory: Path) -> None:
    """Copy the head for the publisher's codec weights from the cache, fitting it first if necessary."""
    _, head_directory = create_head_store(backend, None, resolve_device(None)).load_or_fit()
    output_directory.mkdir()
    for filename in CONFIG_FILENAME, WEIGHTS_FILENAME:
        shutil.copy(head_directory / filename, output_directory)
