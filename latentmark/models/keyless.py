"""What the two published methods have in common: a 16-bit message, no key, and a calibrated extractor."""

import math
from abc import abstractmethod
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentmark.codecs.base import Codec
from latentmark.codecs.config import CodecConfig
from latentmark.models.base import LatentNetwork
from latentmark.models.pca import PCA

MESSAGE_BITS = 16
WINDOW_SECONDS = 3  # the clip duration of both papers; longer audio is processed in windows of this duration
CALIBRATED_SECONDS = (0.75, 1.5, 3.0)  # scores vary more on shorter audio, so each duration has its own null scores
SPEECH_RANGE_DB = 35


@dataclass(frozen=True)
class KeylessConfig:
    """The hyperparameters that both methods have.

    Attributes:
        rank: The number of principal components of the latents that the offset spans. None selects all.
        num_calibration_clips: The number of unwatermarked clips whose scores form the null distribution.
    """

    rank: int | None = None
    num_calibration_clips: int = 5000

    @property
    def min_p_value(self) -> float:
        """The empirical p-value of a score above that of every calibration clip."""
        return 1 / (self.num_calibration_clips + 1)


class ExtractorOutput(NamedTuple):
    """The logits of an extractor.

    Attributes:
        bit_logits: Shape (batch_size, MESSAGE_BITS). Positive where a bit is 1.
        presence_logits: Shape (batch_size, num_frames). Positive where a watermark is present.
    """

    bit_logits: Tensor
    presence_logits: Tensor


def unpack_bits(messages: Tensor) -> Tensor:
    """Convert (batch_size,) integers to (batch_size, MESSAGE_BITS) float bits, most significant first."""
    shifts = torch.arange(MESSAGE_BITS - 1, -1, -1, device=messages.device)
    return ((messages[:, None] >> shifts) & 1).float()


def decode_message(bit_logits: np.ndarray) -> int:
    """Return the hard decision on (MESSAGE_BITS,) logits, most significant first."""
    return sum(1 << (MESSAGE_BITS - 1 - index) for index, logit in enumerate(bit_logits.tolist()) if logit > 0)


def compute_speech_mask(audio: Tensor, hop_length: int) -> Tensor:
    """Return 1 for each frame within SPEECH_RANGE_DB of its clip's loudest frame, and 0 for the others.

    `audio` has the shape (batch_size, num_frames * hop_length), and the mask (batch_size, num_frames).
    """
    frame_power = audio.unflatten(1, (-1, hop_length)).var(2)
    threshold = 10 ** (-SPEECH_RANGE_DB / 10) * frame_power.amax(1, keepdim=True)
    return (frame_power > threshold).float()


class KeylessModel(LatentNetwork):
    """An embedder, an extractor, and the null distribution of the extractor's scores. It does not contain the codec.

    Attributes:
        method: The "backend" entry of its checkpoints.
        config_class: The type of `config`.
        needs_alignment: Whether its bits can be read only from audio that starts on a codec frame boundary.
        null_scores: Shape (len(CALIBRATED_SECONDS), num_calibration_clips). The sorted scores of attacked,
            unwatermarked clips of each duration.
    """

    method: ClassVar[str]
    config_class: ClassVar[type[KeylessConfig]]
    needs_alignment: ClassVar[bool]
    null_scores: Tensor

    def __init__(self, config: KeylessConfig, codec_config: CodecConfig) -> None:
        super().__init__()
        self.config = config
        self.codec_config = codec_config
        latent_dim = codec_config.latent_dim
        self.latent_pca = PCA(latent_dim, rank=min(config.rank or latent_dim, latent_dim))
        shape = (len(CALIBRATED_SECONDS), config.num_calibration_clips)
        self.register_buffer("null_scores", torch.full(shape, math.inf, dtype=torch.float32))

    @abstractmethod
    def compute_features(self, codec: Codec, audio: Tensor) -> Tensor:
        """Compute the extractor's input, with no trainable parameters.

        `audio` has the shape (batch_size, num_samples), at the codec's sample rate. The result has the shape
        (batch_size, num_channels, length).
        """

    @abstractmethod
    def extract(self, features: Tensor) -> ExtractorOutput:
        """Run the extractor on the result of `compute_features`."""

    def compute_score(self, output: ExtractorOutput) -> Tensor:
        """Return the detection statistic of each clip: its mean presence logit."""
        return output.presence_logits.mean(1)

    def compute_p_value(self, scores: Tensor, seconds: float) -> Tensor:
        """Return the empirical p-values of (batch_size,) scores of clips that last `seconds`.

        A p-value is the fraction of the calibration clips, plus the tested clip, that score at least as high. Between
        two calibrated durations it is the larger of their two p-values, and below the shortest it is 1.
        """
        if seconds < CALIBRATED_SECONDS[0]:
            return torch.ones_like(scores)
        shorter_index = bisect_right(CALIBRATED_SECONDS, seconds) - 1
        longer_index = bisect_left(CALIBRATED_SECONDS, seconds)
        null_scores = self.null_scores[shorter_index : longer_index + 1]
        num_lower = torch.searchsorted(null_scores, scores.expand(len(null_scores), -1).contiguous()).amin(0)
        num_clips = self.config.num_calibration_clips + 1
        return (num_clips - num_lower).double() / num_clips
