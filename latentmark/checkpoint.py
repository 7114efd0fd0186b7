"""Reads and writes checkpoints: directories with `config.json` and `model.safetensors`, and never a key or a codec."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import nn

from latentmark.errors import LatentmarkError
from latentmark.utils.filesystem import write_bytes_atomically
from latentmark.utils.torch_context import isolate_model_construction

CHECKPOINT_VERSION = 1
CONFIG_FILENAME = "config.json"
WEIGHTS_FILENAME = "model.safetensors"
MODEL_CARD_FILENAME = "README.md"
MODEL_CARD_TEMPLATE = """---
library_name: latentmark
tags: [audio, watermarking, {backend}]
---

# A `{backend}` checkpoint for latentmark

```python
from latentmark import Watermarker

watermarker = Watermarker.from_pretrained(directory_or_hub_id{key_argument})
watermarked = watermarker.embed(audio, sample_rate, message=0xBEEF)
detection = watermarker.detect(watermarked, sample_rate)
```

It contains no key and none of a codec's weights.
"""

# The format fixes the names on disk. These tables map the names in the code to them, where the two differ.
# The first applies to each dot-separated component of a state dict key, and the second to every key of the config.
STORED_WEIGHT_NAMES = {
    # WaveformModel
    "chip_estimator": "reader",
    "backbone": "trunk",
    "band_embedding": "place",
    "conv1": "first",
    "conv2": "second",
    # PCA
    "mean": "centre",
    "components": "axes",
    "stds": "deviations",
    # RVQAttentionHead
    "content_weight": "content",
    "codebook_embedding": "stream",
    "query_weight": "query",
    "key_weight": "key",
    "key_bias": "band",
    "gate_input_weight": "mix",
    "gate_output_weight": "out",
    "codebook_logits": "share",
    # KeylessModel
    "latent_pca": "space",
    "presence_head": "detection",
    "null_scores": "unmarked",
    # DeltaMark
    "gated_conv": "gated",
    "output_conv": "out",
    "message_head": "message",
    # NeuMark
    "feature_pca": "heard",
    "input_projection": "inward",
    "output_projection": "outward",
    "symbol_embeddings": "memory",
    "symbol_tokens": "tokens",
    "symbol_weights": "heads",
    "symbol_biases": "biases",
    "presence_classifier": "presence",
}
STORED_CONFIG_NAMES = {
    "mlp_width": "hidden",
    "num_knots": "knots",
    "initial_alpha": "alpha",
    "use_log_mel": "log_mel",
    "stage_widths": "widths",
    "stage_strides": "strides",
    "blocks_per_stage": "blocks",
    "kernel_size": "kernel",
    "codec_config": "codec_sizes",
    "codec_fingerprint": "codec",
    "chip_estimator_fingerprint": "reader",
    # WaveformConfig
    "chip_estimator_width": "reader_width",
    "chip_estimator_dilations": "reader_dilations",
    # CodecConfig
    "hop_length": "hop",
    "latent_dim": "channels",
    "num_codebooks": "codebooks",
    # KeylessConfig and its subclasses
    "num_calibration_clips": "calibration",
}

# A wheel has the checkpoints inside the package, and a source tree has them beside it.
BUNDLED_CHECKPOINTS_DIRECTORY = Path(__file__).parent / "checkpoints"
if not BUNDLED_CHECKPOINTS_DIRECTORY.is_dir():
    BUNDLED_CHECKPOINTS_DIRECTORY = Path(__file__).parents[1] / "checkpoints"

Model = TypeVar("Model", bound=nn.Module)


def save_checkpoint(directory: Path, model: nn.Module, config: dict[str, Any], *, keyed: bool = True) -> None:
    """Write the weights, a model card unless one exists, and lastly the config, whose presence marks completion.

    Args:
        directory: Created if necessary.
        model: Supplies the state dict.
        config: Has at least "backend", "model" (the model's hyperparameters) and "options".
        keyed: Whether the example in the model card passes a key.
    """
    weights = {_to_stored_weight_name(name): tensor.contiguous() for name, tensor in model.state_dict().items()}
    write_bytes_atomically(directory / WEIGHTS_FILENAME, safetensors.torch.save(weights))
    if not (directory / MODEL_CARD_FILENAME).exists():
        model_card = MODEL_CARD_TEMPLATE.format(backend=config["backend"], key_argument=", key=key" if keyed else "")
        write_bytes_atomically(directory / MODEL_CARD_FILENAME, model_card.encode())
    stored_config = {"version": CHECKPOINT_VERSION} | _rename_keys(config, STORED_CONFIG_NAMES)
    write_bytes_atomically(directory / CONFIG_FILENAME, (json.dumps(stored_config, indent=2) + "\n").encode())


def load_checkpoint(directory: Path, build_model: Callable[[dict[str, Any]], Model]) -> Model:
    """Return the frozen model in `directory`, on the CPU. `build_model` constructs it from the "model" config."""
    with _translate_load_errors(directory), isolate_model_construction():
        model = build_model(read_config(directory)["model"])
        names = {_to_stored_weight_name(name): name for name in model.state_dict()}
        stored_weights = safetensors.torch.load((directory / WEIGHTS_FILENAME).read_bytes())
        model.load_state_dict(_rename_keys(stored_weights, names), assign=True)
    return model.eval().requires_grad_(False)


def read_config(directory: Path) -> dict[str, Any]:
    """Return the config of a checkpoint of this or any earlier format version."""
    with _translate_load_errors(directory):
        stored_config = json.loads((directory / CONFIG_FILENAME).read_bytes())
        version = stored_config["version"]
        if version > CHECKPOINT_VERSION:
            raise LatentmarkError(f"{directory} is a version {version} checkpoint; upgrade latentmark to read it")
        config = _rename_keys(stored_config, {stored: name for name, stored in STORED_CONFIG_NAMES.items()})
        return config | {"backend": str(config["backend"]), "options": dict(config["options"])}


def compute_fingerprint(model: nn.Module) -> str:
    """Hash the floating-point weights. Their names, their order and precision beyond bfloat16 do not affect it."""
    digests = []
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            values = tensor.to("cpu", torch.bfloat16).contiguous().flatten()
            digests.append(hashlib.sha256(values.view(torch.int16).numpy()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def _to_stored_weight_name(name: str) -> str:
    return ".".join(STORED_WEIGHT_NAMES.get(component, component) for component in name.split("."))


def _rename_keys(values: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Rename the keys of `values` and of the dicts nested in it."""
    return {
        names.get(key, key): _rename_keys(value, names) if isinstance(value, dict) else value
        for key, value in values.items()
    }


@contextmanager
def _translate_load_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        raise LatentmarkError(f"cannot load the checkpoint in {directory}: {type(error).__name__}: {error}") from error
