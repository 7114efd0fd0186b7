"""Downloads checkpoints and codecs from the Hugging Face Hub."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import huggingface_hub

from latentmark.errors import LatentmarkError, get_first_line

HUB_ID_PATTERN = re.compile(r"(?P<repo_id>\w[\w.-]*/[\w.-]+)(?:@(?P<revision>.+))?")
COMMIT_HASH_PATTERN = re.compile(r"[0-9a-f]{40}")
CONNECTION_TIMEOUT_SECONDS = 10


class HubError(LatentmarkError):
    """A download from the Hub failed."""


@dataclass(frozen=True)
class HubOptions:
    """Arguments that are passed unchanged to the Hub client."""

    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | os.PathLike[str] | None = None


def parse_hub_id(name: object) -> tuple[str, str | None] | None:
    """Split `owner/name` or `owner/name@revision` into (repo_id, revision). Return None for anything else."""
    match = HUB_ID_PATTERN.fullmatch(name) if isinstance(name, str) else None
    return (match["repo_id"], match["revision"]) if match else None


def download_files(repo_id: str, filenames: Sequence[str], revision: str | None, options: HubOptions) -> Path:
    """Return a local snapshot directory with `filenames`. Cached files of a commit hash need no network.

    Raises:
        HubError: The repository cannot be reached.
    """
    cache_dir = None if options.cache_dir is None else Path(options.cache_dir).expanduser()
    is_commit = COMMIT_HASH_PATTERN.fullmatch(revision or "") is not None
    try:
        is_cached = is_commit and all(
            isinstance(huggingface_hub.try_to_load_from_cache(repo_id, filename, cache_dir, revision), str)
            for filename in filenames
        )
        if is_commit and not is_cached:
            # With no connection this fails at once, where the download of a commit would retry for half a minute.
            with suppress(huggingface_hub.errors.HfHubHTTPError):
                url = huggingface_hub.hf_hub_url(repo_id, filenames[0], revision=revision)
                huggingface_hub.get_hf_file_metadata(url, token=options.token, timeout=CONNECTION_TIMEOUT_SECONDS)
        directory = huggingface_hub.snapshot_download(
            repo_id,
            revision=revision,
            allow_patterns=list(filenames),
            token=options.token,
            cache_dir=cache_dir,
            local_files_only=is_cached,
        )
    except Exception as error:  # the Hub client lets the errors of its HTTP library through
        raise HubError(f"{repo_id} could not be downloaded ({get_first_line(error)})") from error
    return Path(directory)
