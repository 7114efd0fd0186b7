"""The waveform backend's embedder and chip estimator: two small convolutional networks over a mel spectrogram."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from latentmark.audio.stft import NUM_MEL_BANDS
from latentmark.checkpoint import BUNDLED_CHECKPOINTS_DIRECTORY, load_checkpoint, save_checkpoint
from latentmark.mark.grid import NUM_SOFT_BANDS

NUM_INPUT_FEATURES = 2
PEAK_WINDOW_FRAMES = 48
MEAN_WINDOW_FRAMES = 12
RELATIVE_POWER_FLOOR = 1e-7  # 70 dB below the recent peak
# These three bring both input features to a range of about -3 to 3.
LOG_POWER_SCALE = 4
LOG_POWER_OFFSET = 1.5
MAX_LOG_POWER_DEVIATION = 3

BACKBONE_STRIDE = 2  # spectrogram frames per hidden frame
NUM_HIDDEN_BANDS = 16
NUM_OUTPUT_MAPS = 2
KERNEL_SIZE = 3

EMBEDDER_LOOKAHEAD = 3  # hidden frames: the 60 ms that remain of the 120 ms limit on streaming delay
INITIAL_DEPTH_LOGIT = 0.5
MAX_DEPTH_LOGIT = 50  # keeps its exponential finite
GAIN_LOGIT_SCALE = 4
FLUX_LAG_FRAMES = 3
MIN_RELATIVE_FLUX = 0.005  # a spectrum that changes by less than this fraction in FLUX_LAG_FRAMES is a sustained note


def compute_input_features(mel_power: Tensor) -> Tensor:
    """Compute two causal features of a mel power spectrogram.

    The first is the log power relative to the recent peak, which is invariant to the audio's level. The second is
    the log power relative to each band's recent mean, which is invariant to a fixed filter as well.

    Args:
        mel_power: Shape (batch_size, num_frames, NUM_MEL_BANDS).

    Returns:
        Shape (batch_size, NUM_INPUT_FEATURES, num_frames, NUM_MEL_BANDS), in the channels-last memory format.
    """
    frame_peaks = F.pad(mel_power.detach().amax(2)[:, None], (PEAK_WINDOW_FRAMES - 1, 0))
    recent_peak = F.max_pool1d(frame_peaks, PEAK_WINDOW_FRAMES, stride=1).mT
    log_power = (mel_power + RELATIVE_POWER_FLOOR * recent_peak).log()

    padded = torch.cat([log_power[:, :1].expand(-1, MEAN_WINDOW_FRAMES - 1, -1), log_power], dim=1)
    bands_as_channels = padded[:, None].mT.transpose(1, 2)
    recent_mean = F.avg_pool2d(bands_as_channels, (1, MEAN_WINDOW_FRAMES), stride=1).squeeze(2).mT

    relative_to_peak = (log_power - recent_peak.log()) / LOG_POWER_SCALE + LOG_POWER_OFFSET
    relative_to_mean = MAX_LOG_POWER_DEVIATION * torch.tanh((log_power - recent_mean) / LOG_POWER_SCALE)
    return torch.stack([relative_to_peak, relative_to_mean], dim=3).permute(0, 3, 1, 2)


def compute_spectral_flux_gate(mel_power: Tensor) -> Tensor:
    """Return a (batch_size, num_frames, 1) factor that is 1, but falls to 0 where the spectrum is stationary.

    Without it, the trained embedder modulates sustained notes of some pitches.
    """
    delayed = F.pad(mel_power, (0, 0, FLUX_LAG_FRAMES, 0))[:, :-FLUX_LAG_FRAMES]
    flux = (mel_power - delayed).abs().sum(2, keepdim=True)
    return (flux / (MIN_RELATIVE_FLUX * mel_power.sum(2, keepdim=True))).clamp(max=1)


def mask_padding(features: Tensor, frame_counts: Tensor | None, stride: int) -> Tensor:
    """Zero the features past the end of each clip, so that a clip's output is the same in a batch as alone.

    Args:
        features: Shape (batch_size, num_channels, length, num_bands).
        frame_counts: Shape (batch_size,). The spectrogram frames of each clip. None means that there is no padding.
        stride: Spectrogram frames per index of `length`.
    """
    if frame_counts is None:
        return features
    is_valid = stride * torch.arange(features.shape[2], device=features.device) < frame_counts[:, None]
    return features * is_valid[:, None, :, None]


class LookaheadConv2d(nn.Module):
    """A 3x3 convolution over (time, frequency) whose receptive field ends `lookahead` hidden frames in the future.

    Its kernel is stored as a matrix, which the Muon optimizer requires.
    """

    def __init__(self, width: int, dilation: int, lookahead: int, init_gain: float) -> None:
        super().__init__()
        self.dilation = dilation
        self.lookahead = lookahead
        self.lookbehind = (KERNEL_SIZE - 1) * dilation - lookahead
        fan_in = KERNEL_SIZE**2 * width
        self.kernel = nn.Parameter(torch.randn(width, fan_in) * init_gain / math.sqrt(fan_in))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, hidden: Tensor) -> Tensor:
        """The input and the output have the shape (batch_size, width, num_hidden_frames, num_bands)."""
        weight = self.kernel.unflatten(1, (KERNEL_SIZE, KERNEL_SIZE, -1)).permute(0, 3, 1, 2)
        padding = (self.lookbehind, KERNEL_SIZE // 2)
        output = F.conv2d(hidden, weight, self.bias, padding=padding, dilation=(self.dilation, 1))
        return output[:, :, : hidden.shape[2]]


class BlockConfig(NamedTuple):
    """The time dilation and the total look-ahead of a residual block, in hidden frames."""

    dilation: int
    lookahead: int


class ResidualBlock(nn.Module):
    def __init__(self, width: int, config: BlockConfig) -> None:
        super().__init__()
        self.conv1 = LookaheadConv2d(width, config.dilation, min(config.lookahead, config.dilation), init_gain=1.4)
        self.conv2 = LookaheadConv2d(width, 1, config.lookahead - self.conv1.lookahead, init_gain=0.3)
        self.lookbehind = self.conv1.lookbehind + self.conv2.lookbehind

    def forward(self, hidden: Tensor, frame_counts: Tensor | None) -> Tensor:
        activations = F.silu(self.conv1(mask_padding(hidden, frame_counts, BACKBONE_STRIDE)), inplace=True)
        return self.conv2(mask_padding(activations, frame_counts, BACKBONE_STRIDE)).add_(hidden)


class Backbone(nn.Module):
    """A strided stem, residual blocks, and a head whose output is interpolated back to the spectrogram's frame rate.

    Attributes:
        context_frames: The earlier spectrogram frames on which an output depends, including through the features.
        lookahead_frames: The spectrogram frames after the end of its own hidden frame on which an output depends.
    """

    def __init__(self, in_channels: int, width: int, block_configs: list[BlockConfig]) -> None:
        super().__init__()
        band_stride = NUM_MEL_BANDS // NUM_HIDDEN_BANDS
        self.stem = nn.Conv2d(
            in_channels,
            width,
            kernel_size=(2 * BACKBONE_STRIDE, 2 * band_stride),
            stride=(BACKBONE_STRIDE, band_stride),
            padding=(BACKBONE_STRIDE, band_stride // 2),
        )
        self.band_embedding = nn.Parameter(torch.zeros(width, 1, NUM_HIDDEN_BANDS))
        blocks = [ResidualBlock(width, config) for config in block_configs]
        self.blocks = nn.ModuleList(blocks)
        self.head = nn.Conv2d(width, NUM_OUTPUT_MAPS * NUM_SOFT_BANDS // NUM_HIDDEN_BANDS, kernel_size=1)

        lookbehind = 2 + sum(block.lookbehind for block in blocks)  # the stem and the interpolation add one each
        self.context_frames = BACKBONE_STRIDE * lookbehind + PEAK_WINDOW_FRAMES + MEAN_WINDOW_FRAMES
        self.lookahead_frames = BACKBONE_STRIDE * sum(config.lookahead for config in block_configs)

    def forward(self, features: Tensor, frame_counts: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Compute two maps of shape (batch_size, num_frames, NUM_SOFT_BANDS).

        Args:
            features: Shape (batch_size, in_channels, num_frames, NUM_MEL_BANDS).
            frame_counts: Shape (batch_size,), if the clips were padded to a common length.
        """
        num_frames = features.shape[2]
        hidden = self.stem(mask_padding(features, frame_counts, stride=1))
        hidden = hidden[:, :, : math.ceil(num_frames / BACKBONE_STRIDE)] + self.band_embedding.to(hidden.dtype)
        for block in self.blocks:
            hidden = block(hidden, frame_counts)

        # To (NUM_OUTPUT_MAPS, batch_size, num_hidden_frames, NUM_SOFT_BANDS).
        maps = self.head(hidden).float().unflatten(1, (NUM_OUTPUT_MAPS, -1)).permute(1, 0, 3, 4, 2).flatten(3)
        # Both axes are interpolated, as independent outputs for adjacent cells learn checkerboard artifacts.
        maps = (2 * maps + F.pad(maps, (1, -1)) + F.pad(maps, (-1, 1))) / 4
        midpoints = (maps + F.pad(maps, (0, 0, 1, -1))) / 2
        upsampled = torch.stack([midpoints, maps], dim=3).flatten(2, 3)[:, :, :num_frames]
        return upsampled[0], upsampled[1]


class EmbedderNetwork(nn.Module):
    """Computes the gain of each time-frequency cell from the audio and the chips."""

    def __init__(self, width: int, dilations: list[int], max_gain_db: float) -> None:
        super().__init__()
        self.max_gain_db = max_gain_db
        block_configs = [
            BlockConfig(dilation, lookahead=1 if index < EMBEDDER_LOOKAHEAD else 0)
            for index, dilation in enumerate(dilations)
        ]
        self.backbone = Backbone(NUM_INPUT_FEATURES + 1, width, block_configs)
        nn.init.zeros_(self.backbone.head.weight)

    def forward(self, mel_power: Tensor, chips: Tensor) -> Tensor:
        """Return gains in dB. Both inputs and the output have the shape (batch_size, num_frames, NUM_MEL_BANDS)."""
        features = torch.cat([compute_input_features(mel_power), chips[:, None]], dim=1)
        maps = self.backbone(features.contiguous(memory_format=torch.channels_last))
        # The bias lets the network cancel the host audio's own contribution to the estimated chips.
        depth_logits, bias = (F.interpolate(output, NUM_MEL_BANDS, mode="linear") for output in maps)
        depth_logits = (depth_logits + INITIAL_DEPTH_LOGIT).clamp(max=MAX_DEPTH_LOGIT)
        modulation_depth = (1 + depth_logits.exp()).log()  # five times as fast as F.softplus
        gain_limit = self.max_gain_db * compute_spectral_flux_gate(mel_power)
        return gain_limit * torch.tanh(torch.addcmul(bias, modulation_depth, chips) / GAIN_LOGIT_SCALE)


class ChipEstimator(nn.Module):
    """Estimates the chips in any audio, weighted by its confidence. It does not depend on the key."""

    def __init__(self, width: int, dilations: list[int]) -> None:
        super().__init__()
        centered_blocks = [BlockConfig(dilation, lookahead=dilation + 1) for dilation in dilations]
        self.backbone = Backbone(NUM_INPUT_FEATURES, width, centered_blocks)

    def forward(self, mel_power: Tensor, frame_counts: Tensor | None = None) -> Tensor:
        """Return soft chips from -1 to 1, of shape (batch_size, num_frames, NUM_SOFT_BANDS).

        Args:
            mel_power: Shape (batch_size, num_frames, NUM_MEL_BANDS).
            frame_counts: Shape (batch_size,), if the clips were padded to a common length.
        """
        chip_logits, confidence_logits = self.backbone(compute_input_features(mel_power), frame_counts)
        return torch.tanh(chip_logits) * torch.sigmoid(confidence_logits)


@dataclass(frozen=True)
class WaveformConfig:
    """A width is a number of hidden channels, and each dilation adds one residual block."""

    embedder_width: int = 32
    embedder_dilations: list[int] = field(default_factory=lambda: [1, 1, 2])
    chip_estimator_width: int = 32
    chip_estimator_dilations: list[int] = field(default_factory=lambda: [1, 1, 2, 4, 1, 1])
    max_gain_db: float = 8.0


class WaveformModel(nn.Module):
    """An embedder, and the chip estimator that was trained jointly with it."""

    def __init__(self, config: WaveformConfig) -> None:
        super().__init__()
        self.config = config
        self.embedder = EmbedderNetwork(config.embedder_width, config.embedder_dilations, config.max_gain_db)
        self.chip_estimator = ChipEstimator(config.chip_estimator_width, config.chip_estimator_dilations)

    def save(self, directory: Path, options: dict[str, Any] | None = None) -> None:
        """Write a checkpoint. `options` become the defaults of a `Watermarker` that loads it."""
        config = {"backend": "waveform", "model": asdict(self.config), "options": options or {}}
        save_checkpoint(directory, self, config)

    @classmethod
    def load(cls, directory: Path | None = None) -> Self:
        """Load a checkpoint, by default the bundled one."""
        directory = directory or BUNDLED_CHECKPOINTS_DIRECTORY / "waveform"
        return load_checkpoint(directory, lambda hyperparameters: cls(WaveformConfig(**hyperparameters)))
