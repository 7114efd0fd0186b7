"""Causal convolutions in the channels-last memory format, which are faster on a CPU than those of transformers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class CausalConv(nn.Module):
    """The polyphase form of a frozen, zero-padded causal `Conv1d` or `ConvTranspose1d`.

    It has a stride of 1. The phases of the original stride are stacked in the input channels or, for a transposed
    convolution, in the output channels. The kernel size must be a multiple of the stride.
    """

    def __init__(self, conv: Any) -> None:
        super().__init__()
        [stride] = conv.stride
        [self.dilation] = conv.dilation
        polyphase_weight = conv.weight.unflatten(2, (-1, stride))
        if conv.transposed:
            self.downsampling_factor = 1
            self.upsampling_factor = stride
            weight = polyphase_weight.flip(2).permute(3, 1, 2, 0).flatten(0, 1)
            bias = conv.bias.repeat(stride)
        else:
            self.downsampling_factor = stride
            self.upsampling_factor = 1
            weight = polyphase_weight.permute(0, 2, 3, 1).flatten(2)
            bias = conv.bias
        self.weight = nn.Parameter(weight.contiguous(), requires_grad=False)  # (out_channels, num_taps, in_channels)
        self.bias = nn.Parameter(bias.contiguous(), requires_grad=False)

    def forward(self, hidden: Tensor) -> Tensor:
        """The input and the output have the shape (batch_size, num_channels, length)."""
        batch_size, num_channels, length = hidden.shape
        num_taps = self.weight.shape[1]
        if num_taps == self.downsampling_factor == self.upsampling_factor == 1:
            return F.linear(hidden.mT, self.weight[:, 0], self.bias).mT

        left_padding = hidden.new_zeros(
            batch_size, (num_taps - 1) * self.dilation * self.downsampling_factor, num_channels
        )
        right_padding = hidden.new_zeros(batch_size, -length % self.downsampling_factor, num_channels)
        padded = torch.cat([left_padding, hidden.mT, right_padding], dim=1)
        stacked = padded.reshape(batch_size, -1, num_channels * self.downsampling_factor)
        output = F.conv2d(_view_as_2d(stacked), _view_as_2d(self.weight), self.bias, dilation=(1, self.dilation))
        output = output[:, :, 0].mT
        return output.reshape(batch_size, output.shape[1] * self.upsampling_factor, -1).mT


def replace_cpu_convolutions(model: nn.Module) -> None:
    """Replace each zero-padded causal convolution of a transformers model by a `CausalConv`, if it is on the CPU."""
    layer_lists: list[Any] = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    for layers in layer_lists:
        for index, layer in enumerate(layers):
            is_zero_padded = getattr(layer, "pad_mode", None) == "constant"
            is_right_trimmed = getattr(layer, "trim_right_ratio", None) == 1  # the transposed equivalent
            if (is_zero_padded or is_right_trimmed) and layer.causal and layer.conv.weight.is_cpu:
                layers[index] = CausalConv(layer.conv)


def _view_as_2d(tensor: Tensor) -> Tensor:
    """View (size, length, num_channels) as channels-last (size, num_channels, 1, length)."""
    return tensor[:, None].permute(0, 3, 1, 2)
