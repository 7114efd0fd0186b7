"""The interface between `Watermarker` and a watermarking method."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from latentmark.detection.base import Detector
from latentmark.embedding.base import BlockEmbedder, EmbeddingOptions
from latentmark.errors import LatentmarkError
from latentmark.utils.hub import HubOptions

if TYPE_CHECKING:
    from latentmark.backends.codec import CodecBackend


@dataclass(frozen=True)
class BackendSpec:
    """One row of the registry.

    Attributes:
        name: What users pass to `Watermarker` and to `--backend`.
        backend_class: The implementation.
        description: One line for the command line's help and the demo.
        codec_name: The key in `CODECS` of the codec that it uses, if any.
        network_class: The `LatentNetwork` that it runs on that codec, if any.
    """

    name: str
    backend_class: type["Backend"]
    description: str
    codec_name: str | None = None
    network_class: Any = None

    @property
    def checkpoint_type(self) -> str:
        """The "backend" entry in the config of this backend's checkpoints."""
        return self.backend_class.get_checkpoint_type(self)


@dataclass(frozen=True)
class LoadOptions:
    """Where a backend's weights come from, and where they run.

    Attributes:
        device: Runs the networks.
        checkpoint_directory: None selects the weights that are bundled or cached under the backend's name.
        codec_source: A Hub id, a directory or a loaded model. None selects the publisher's weights.
        hub_options: For downloading the codec.
    """

    device: torch.device
    checkpoint_directory: Path | None = None
    codec_source: object = None
    hub_options: HubOptions = field(default_factory=HubOptions)


class Backend(ABC):
    """A method's networks. It holds no key, payload size or strength, so any number of `Watermarker`s can share it.

    Attributes:
        keyed: Whether a watermark depends on a secret key. If so, its p-value is a bound and not an estimate.
        payload_bit_counts: The message sizes that it can embed.
        default_false_positive_rate: Used where the caller passes none.
        min_false_positive_rate: The lowest rate that `create_detector` accepts.
        supports_streaming: Whether its `BlockEmbedder` has the bounded delay that `Stream` promises.
        supports_batching: Whether padding the end of a clip leaves its output unchanged, so that clips of different
            lengths can share a batch.
        resynthesizes: Whether embedding replaces the audio with a codec's reconstruction of it.
    """

    keyed: ClassVar[bool]
    payload_bit_counts: ClassVar[tuple[int, ...]]
    default_false_positive_rate: ClassVar[float]
    min_false_positive_rate: float = 0.0
    supports_streaming: ClassVar[bool] = False
    supports_batching: ClassVar[bool] = False
    resynthesizes: ClassVar[bool] = False

    def __init__(self, spec: BackendSpec, options: LoadOptions) -> None:
        """Subclasses load what detection needs here. What only embedding needs can wait for `load_embedder`."""
        self.spec = spec
        self.device = options.device

    @classmethod
    def get_checkpoint_type(cls, spec: BackendSpec) -> str:
        return spec.name

    def load_embedder(self) -> object:
        """Load, download or train whatever embedding needs and the constructor deferred."""
        return None

    @property
    def readback_false_positive_rate(self) -> float:
        """The rate of the detection behind `WeakMarkWarning`: the default, or the nearest that is accepted."""
        return max(self.default_false_positive_rate, self.min_false_positive_rate)

    def require_codec(self, feature: str) -> "CodecBackend":
        """Return this backend if it works through a codec. Otherwise raise an error that names `feature`."""
        raise LatentmarkError(f"{feature} needs a codec backend, and {self.spec.name} uses no codec")

    @abstractmethod
    def save(self, output_directory: Path, options: dict[str, Any]) -> None:
        """Write a checkpoint whose config has `options`."""

    @classmethod
    @abstractmethod
    def expand_key(cls, key: object) -> Any:
        """Validate a caller's key, and derive from it the `spreading_codes` that the methods below take."""

    @abstractmethod
    def encode_messages(self, messages: Sequence[int], bits: int, spreading_codes: Any) -> Tensor:
        """Return the patterns to embed, on `device`, with one row for each message."""

    @abstractmethod
    def create_embedder(self, patterns: Tensor, options: EmbeddingOptions) -> BlockEmbedder:
        """Return an embedder for one batch of audio, with a row for each row of `patterns`."""

    @abstractmethod
    def create_detector(self, spreading_codes: Mapping[str | None, Any], false_positive_rate: float) -> Detector:
        """Return a detector for one recording. `spreading_codes` maps key names to the results of `expand_key`."""
