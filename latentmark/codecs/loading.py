"""Locates, loads, copies and freezes a codec's model."""

import copy
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from latentmark.errors import LatentmarkError, require_extra
from latentmark.utils.hub import HubError, HubOptions, download_files, parse_hub_id

MAX_LISTED_KEYS = 3


class DownloadError(LatentmarkError):
    """A codec could not be downloaded from the Hub."""

    @property
    def problem(self) -> str:
        """The message without its remedy, for callers whose users cannot pass `codec`."""
        return self.args[0]

    def __str__(self) -> str:
        return f"{self.problem}. Pass a directory with its files, or a loaded model, as codec= (--codec in a command)"


@dataclass(frozen=True)
class HubRepository:
    """Where a codec's weights are published.

    Attributes:
        name: The codec's name in messages.
        repo_id: `owner/name` on the Hub.
        revision: A commit hash, where one is known.
        subfolder: The directory in the repository that contains `filenames`.
        filenames: The files to download.
    """

    name: str
    repo_id: str
    revision: str
    subfolder: str = ""
    filenames: tuple[str, ...] = ("config.json", "model.safetensors")


def get_weights_source(name: str) -> str | None:
    """Return the directory or Hub id in the environment variable LATENTMARK_<NAME>, if it is set."""
    return os.environ.get(f"LATENTMARK_{name.upper()}") or None


def resolve_codec_directory(
    repository: HubRepository, source: str | os.PathLike[str] | None, hub_options: HubOptions | None = None
) -> Path:
    """Return the directory with a codec's files, from a path or from a Hub id that may end in `@revision`."""
    if source is not None and (path := Path(source).expanduser()).is_dir():
        return path / repository.subfolder if (path / repository.subfolder).is_dir() else path
    if (hub_id := parse_hub_id(repository.repo_id if source is None else source)) is None:
        raise LatentmarkError(f"the codec {source} is neither a directory nor a Hub id")
    repo_id, revision = hub_id
    if revision is None and repo_id == repository.repo_id:
        revision = repository.revision
    filenames = [Path(repository.subfolder, filename).as_posix() for filename in repository.filenames]
    try:
        return download_files(repo_id, filenames, revision, hub_options or HubOptions()) / repository.subfolder
    except HubError as error:
        raise DownloadError(f"the codec {error}") from error


def import_transformers_class(class_name: str) -> Any:
    with require_extra("codecs"):
        import transformers

        if not hasattr(transformers, class_name):
            raise ImportError(f"transformers {transformers.__version__} has no {class_name}")
        return getattr(transformers, class_name)


def load_transformers_model(class_name: str, directory: Path) -> nn.Module:
    """Load a model strictly. `from_pretrained` alone would initialize missing weights at random."""
    model_class = import_transformers_class(class_name)
    config, _ = model_class.config_class.get_config_dict(directory)
    if config.get("model_type") != model_class.config_class.model_type:
        raise LatentmarkError(
            f"{directory} has no config.json for {class_name}: model_type is {config.get('model_type')!r}"
        )
    model, loading_info = model_class.from_pretrained(directory, dtype=torch.float32, output_loading_info=True)
    mismatches = [
        f"{len(keys)} {category} keys, such as {sorted(map(str, keys))[:MAX_LISTED_KEYS]}"
        for category in ("missing", "unexpected", "mismatched")
        if (keys := loading_info[f"{category}_keys"])
    ]
    if mismatches:
        raise LatentmarkError(f"state dict mismatch for {class_name} in {directory}: {'; '.join(mismatches)}")
    return model


def copy_transformers_model(class_name: str, model: Any) -> nn.Module | None:
    """Return a float32 copy without the model's hooks and caches, or None unless it is a `class_name`."""
    if not isinstance(model, import_transformers_class(class_name)):
        return None
    model_copy = type(model)(copy.deepcopy(model.config)).float()
    model_copy.load_state_dict(model.state_dict())
    return model_copy


def freeze_model(model: nn.Module) -> nn.Module:
    """Disable training, and fold weight normalization into the weights, which is faster and allows pickling."""
    for module in list(model.eval().modules()):
        if parametrize.is_parametrized(module, "weight"):
            parametrize.remove_parametrizations(module, "weight")
            module._load_state_dict_pre_hooks.clear()
        elif hasattr(module, "weight_g"):
            nn.utils.remove_weight_norm(module)
        if isinstance(module, nn.LSTM) and not module.dropout:
            module.train()  # cuDNN has no backward pass for an LSTM in eval mode
    return model.requires_grad_(False)


def copy_package_model(qualified_class_name: str, model: nn.Module) -> nn.Module | None:
    """Return a float32 copy of a model of the `encodec` or `speechtokenizer` package, or None if it has another type.

    Types are compared by name, since importing either package needs torchaudio.
    """
    class_names = (f"{base.__module__}.{base.__name__}" for base in type(model).__mro__)
    if not any(qualified_class_name in class_name for class_name in class_names):
        return None
    # Hook-based weight normalization stores non-leaf tensors as attributes, which deepcopy rejects.
    attributes = (value for module in model.modules() for value in vars(module).values())
    memo = {id(value): value.detach() for value in attributes if isinstance(value, Tensor)}
    return copy.deepcopy(model, memo).float()
