"""DeltaMark (Brulec, Karawade and Kinzinger, 2026): a latent offset that depends on the message alone."""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from latentmark.audio.stft import NUM_MEL_BANDS, compute_mel_power, compute_power_spectrogram
from latentmark.codecs.base import Codec
from latentmark.codecs.config import CodecConfig
from latentmark.mark.grid import interpolate_over_time
from latentmark.models.keyless import MESSAGE_BITS, WINDOW_SECONDS, ExtractorOutput, KeylessConfig, KeylessModel
from latentmark.models.waveform import NUM_INPUT_FEATURES, compute_input_features

DILATION_BASE = 3
PRESENCE_HEAD_WIDTH = 128
# In this time unit, a period of any number of milliseconds and half of any frame are both integers.
TICKS_PER_SAMPLE = 2000
STD_EPSILON = 1e-9


@dataclass(frozen=True)
class DeltaMarkConfig(KeylessConfig):
    """The defaults are those of the `paper` training preset.

    Attributes:
        mlp_width: The hidden width of the network that maps the message to the offset.
        num_knots: The number of latent vectors that are interpolated over the frames of one period.
        period_ms: The period of the offset.
        initial_alpha: The initial RMS of the offset, relative to the standard deviation of the latents.
        use_log_mel: Whether the extractor takes log-mel features instead of the waveform.
        stage_widths: The number of channels in each stage of the extractor.
        stage_strides: The downsampling factor of each stage.
        blocks_per_stage: The number of residual blocks in each stage.
        kernel_size: Of the residual blocks.
    """

    mlp_width: int = 256
    num_knots: int = 64
    period_ms: int = 1000 * WINDOW_SECONDS
    initial_alpha: float = 0.3
    use_log_mel: bool = False
    stage_widths: list[int] = field(default_factory=lambda: [32, 64, 128, 256])
    stage_strides: list[int] = field(default_factory=lambda: [4, 4, 4, 4])
    blocks_per_stage: int = 2
    kernel_size: int = 7


class ChannelsLastConv1d(nn.Module):
    """A centered convolution over (batch_size, length, num_channels).

    Its kernel is stored as a matrix, which the Muon optimizer requires.
    """

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int, *, stride: int = 1, dilation: int = 1
    ) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.stride = stride
        self.dilation = dilation
        fan_in = kernel_size * in_channels
        self.kernel = nn.Parameter(torch.randn(out_channels, fan_in) / math.sqrt(fan_in))
        self.bias = nn.Parameter(torch.zeros(out_channels))

    def forward(self, hidden: Tensor) -> Tensor:
        # The channels-last memory format is the fastest, and only conv2d has it, so the input gets a height of 1.
        output = F.conv2d(
            hidden[:, None].permute(0, 3, 1, 2),
            self.kernel.unflatten(1, (1, self.kernel_size, -1)).permute(0, 3, 1, 2),
            self.bias,
            stride=(1, self.stride),
            padding=(0, self.dilation * (self.kernel_size // 2)),
            dilation=(1, self.dilation),
        )
        return output[:, :, 0].mT


class GatedResidualBlock(nn.Module):
    """Mean pooling over time discards phase, so the bits must be read from products of filter outputs."""

    def __init__(self, width: int, kernel_size: int, dilation: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.output_conv = ChannelsLastConv1d(width, width, kernel_size=1)
        self.gated_conv = ChannelsLastConv1d(width, 2 * width, kernel_size, dilation=dilation)

    def forward(self, hidden: Tensor) -> Tensor:
        value, gate = self.gated_conv(self.norm(hidden)).chunk(2, dim=2)
        return hidden + self.output_conv(value * F.silu(gate)) / 2


class DeltaMark(KeylessModel):
    """The embedder is `mlp` and `log_alpha`. The extractor is `stages`, with a message head and a presence head."""

    method = "deltamark"
    requires_codes = False
    needs_alignment = False
    config_class = DeltaMarkConfig
    config: DeltaMarkConfig

    def __init__(self, config: DeltaMarkConfig, codec_config: CodecConfig) -> None:
        super().__init__(config, codec_config)
        self.mlp = nn.Sequential(
            nn.Linear(MESSAGE_BITS, config.mlp_width),
            nn.GELU(),
            nn.Linear(config.mlp_width, config.mlp_width),
            nn.GELU(),
            nn.Linear(config.mlp_width, self.latent_pca.rank * config.num_knots),
        )
        self.log_alpha = nn.Parameter(torch.tensor(math.log(config.initial_alpha)))

        self.stages = nn.Sequential()
        num_channels = NUM_INPUT_FEATURES * NUM_MEL_BANDS if config.use_log_mel else 1
        for width, stride in zip(config.stage_widths, config.stage_strides, strict=True):
            stage = nn.Sequential(ChannelsLastConv1d(num_channels, width, 2 * stride + 1, stride=stride))
            for index in range(config.blocks_per_stage):
                stage.append(GatedResidualBlock(width, config.kernel_size, dilation=DILATION_BASE**index))
            self.stages.append(stage)
            num_channels = width
        self.norm = nn.LayerNorm(num_channels)
        self.message_head = nn.Linear(num_channels, MESSAGE_BITS)
        self.presence_head = nn.Sequential(
            nn.Linear(num_channels, PRESENCE_HEAD_WIDTH), nn.GELU(), nn.Linear(PRESENCE_HEAD_WIDTH, 1)
        )

    def compute_offset(
        self, pattern: Tensor, start_frame: int, num_frames: int, rvq_embeddings: Tensor | None = None
    ) -> Tensor:
        knots = self.mlp(2 * pattern - 1).float().unflatten(1, (self.config.num_knots, -1))
        knots = knots / knots.square().mean((1, 2), keepdim=True).sqrt()  # so that alpha alone sets the magnitude
        positions = self._compute_knot_positions(start_frame, num_frames, pattern.device)
        coefficients = interpolate_over_time(knots, positions.expand(len(pattern), -1))
        return self.log_alpha.exp() * self.latent_pca.rms_std * self.latent_pca.unproject(coefficients)

    def compute_features(self, codec: Codec, audio: Tensor) -> Tensor:
        if self.config.use_log_mel:
            mel_power = compute_mel_power(compute_power_spectrogram(audio, codec.sample_rate))
            return compute_input_features(mel_power).mT.flatten(1, 2)
        return (audio / (audio.std(1, keepdim=True) + STD_EPSILON))[:, None]

    def pool_features(self, features: Tensor) -> Tensor:
        """Return the input of both heads: the last stage's mean over time, of shape (batch_size, stage_widths[-1])."""
        return self.norm(self.stages(features.mT.contiguous())).float().mean(1)

    def extract(self, features: Tensor) -> ExtractorOutput:
        pooled = self.pool_features(features)
        return ExtractorOutput(self.message_head(pooled).float(), self.presence_head(pooled).float())

    def _compute_knot_positions(self, start_frame: int, num_frames: int, device: torch.device) -> Tensor:
        """Return the fractional knot index of each frame's center. Integer ticks keep it exact for any start_frame."""
        period_ticks = TICKS_PER_SAMPLE * self.config.period_ms * self.codec_config.sample_rate // 1000
        hop_ticks = TICKS_PER_SAMPLE * self.codec_config.hop_length
        first_center = start_frame * hop_ticks % period_ticks + hop_ticks // 2
        centers = (first_center + torch.arange(num_frames, device=device) * hop_ticks) % period_ticks
        num_knots = self.config.num_knots
        return (centers * (num_knots / period_ticks) - 0.5).clamp(0, num_knots - 1)
