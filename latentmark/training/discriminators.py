"""NeuMark's least-squares GAN discriminators: multi-period, multi-scale, and multi-scale STFT."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from latentmark.losses.stft import STFTResolution, compute_stft

PERIODS = (2, 3, 5, 7, 11)
POOLING_FACTORS = (1, 2, 4)
FFT_SIZES = (2048, 1024, 512, 256, 128)
LEAKY_RELU_SLOPE = 0.1
CHANNELS_PER_GROUP = 32


class SubDiscriminator(nn.Module):
    """A stack of weight-normalized convolutions."""

    def __init__(self, *layers: nn.Conv2d) -> None:
        super().__init__()
        self.layers = nn.ModuleList(weight_norm(layer) for layer in layers)

    def forward(self, inputs: Tensor) -> list[Tensor]:
        """Return each layer's output for (batch_size, num_channels, time, width) inputs. The last is the score map."""
        outputs = [self.layers[0](inputs)]
        for layer in self.layers[1:]:
            outputs.append(layer(F.leaky_relu(outputs[-1], LEAKY_RELU_SLOPE)))
        return outputs


class DiscriminatorEnsemble(nn.Module):
    """One sub-discriminator for each period, pooling factor and FFT size, whose first layer has `width` channels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.discriminators = nn.ModuleList(
            [
                *(_create_period_discriminator(width) for _ in PERIODS),
                *(_create_scale_discriminator(width) for _ in POOLING_FACTORS),
                *(_create_stft_discriminator(width) for _ in FFT_SIZES),
            ]
        )

    def forward(self, audio: Tensor) -> list[list[Tensor]]:
        """Return each sub-discriminator's layer outputs for (batch_size, num_samples) audio."""
        waveform = audio[:, None]
        inputs = []
        for period in PERIODS:
            inputs.append(F.pad(waveform, (0, -audio.shape[1] % period)).unflatten(2, (-1, period)))
        for pooling_factor in POOLING_FACTORS:
            inputs.append(F.avg_pool1d(waveform, pooling_factor)[..., None])
        for fft_size in FFT_SIZES:
            spectrogram = compute_stft(audio, STFTResolution(fft_size, fft_size // 4))
            inputs.append(torch.view_as_real(spectrogram).permute(0, 3, 2, 1) / math.sqrt(fft_size))
        return [discriminator(tensor) for discriminator, tensor in zip(self.discriminators, inputs, strict=True)]

    def compute_losses(self, reference: Tensor, watermarked: Tensor) -> dict[str, Tensor]:
        """Compute the scalar losses of both players, for audio of shape (batch_size, num_samples).

        Returns:
            "discriminator", which has a gradient only for these networks, and "adversarial" and "features" (feature
            matching), which have a gradient only for `watermarked`. One backward pass on their sum trains both.
        """
        real_outputs = self(reference)
        fake_outputs = self(watermarked.detach())
        frozen_parameters = {name: parameter.detach() for name, parameter in self.named_parameters()}
        generator_outputs = torch.func.functional_call(self, frozen_parameters, (watermarked,))
        feature_matching_loss = _compute_feature_matching_loss(generator_outputs, real_outputs)
        return {
            "discriminator": _compute_score_loss(real_outputs, 1) + _compute_score_loss(fake_outputs, 0),
            "adversarial": _compute_score_loss(generator_outputs, 1),
            "features": feature_matching_loss,
        }


def _compute_score_loss(outputs: list[list[Tensor]], target: float) -> Tensor:
    """Return the mean squared error of the score maps, averaged over the sub-discriminators."""
    return torch.stack([(layer_outputs[-1].float() - target).square().mean() for layer_outputs in outputs]).mean()


def _compute_feature_matching_loss(outputs: list[list[Tensor]], real_outputs: list[list[Tensor]]) -> Tensor:
    """Return the L1 distance of the hidden layers, summed over layers and averaged over the sub-discriminators."""
    losses = []
    for layer_outputs, real_layer_outputs in zip(outputs, real_outputs, strict=True):
        pairs = zip(layer_outputs[:-1], real_layer_outputs[:-1], strict=True)
        losses.append(torch.stack([F.l1_loss(output, target.detach()).float() for output, target in pairs]).sum())
    return torch.stack(losses).mean()


def _create_conv(
    in_channels: int,
    out_channels: int,
    kernel_size: tuple[int, int],
    *,
    stride: tuple[int, int] = (1, 1),
    time_dilation: int = 1,
    groups: int = 1,
) -> nn.Conv2d:
    padding = (time_dilation * (kernel_size[0] // 2), kernel_size[1] // 2)
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, (time_dilation, 1), groups)


def _create_waveform_output_layers(num_channels: int) -> list[nn.Conv2d]:
    return [_create_conv(num_channels, num_channels, (5, 1)), _create_conv(num_channels, 1, (3, 1))]


def _create_period_discriminator(width: int) -> SubDiscriminator:
    channel_counts = [1, width, 4 * width, 16 * width, 32 * width]
    strided_layers = [
        _create_conv(in_channels, out_channels, (5, 1), stride=(3, 1))
        for in_channels, out_channels in pairwise(channel_counts)
    ]
    return SubDiscriminator(*strided_layers, *_create_waveform_output_layers(channel_counts[-1]))


def _create_scale_discriminator(width: int) -> SubDiscriminator:
    channel_counts = [width, 2 * width, 8 * width, 32 * width, 32 * width]
    output_layers = _create_waveform_output_layers(channel_counts[-1])
    layers = [_create_conv(1, width, (15, 1))]
    for in_channels, out_channels in pairwise(channel_counts):
        groups = max(in_channels // CHANNELS_PER_GROUP, 1)
        layers.append(_create_conv(in_channels, out_channels, (41, 1), stride=(4, 1), groups=groups))
    return SubDiscriminator(*layers, *output_layers)


def _create_stft_discriminator(width: int) -> SubDiscriminator:
    return SubDiscriminator(
        _create_conv(2, width, (3, 9)),
        *(_create_conv(width, width, (3, 9), stride=(1, 2), time_dilation=dilation) for dilation in (1, 2, 4)),
        _create_conv(width, width, (3, 3)),
        _create_conv(width, 1, (3, 3)),
    )
