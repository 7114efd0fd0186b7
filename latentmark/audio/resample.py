"""Differentiable resampling, for codecs, attacks and metrics. The waveform backend and keyed detection need none."""

from typing import Any

import soxr
import torch
import torch.nn.functional as F
from torch import Tensor


class _Resample(torch.autograd.Function):
    """The adjoint of resampling is resampling in the other direction, since both use one symmetric filter."""

    @staticmethod
    def forward(context: Any, audio: Tensor, sample_rate: float, target_sample_rate: float) -> Tensor:
        context.sample_rate = sample_rate
        context.target_sample_rate = target_sample_rate
        context.num_samples = audio.shape[1]
        resampled = soxr.resample(audio.numpy(force=True).T, sample_rate, target_sample_rate).T
        return torch.from_numpy(resampled).to(audio.device)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        gradient = resample(gradients[0], context.target_sample_rate, context.sample_rate)
        rate_ratio = context.target_sample_rate / context.sample_rate
        return pad_or_trim(gradient, context.num_samples) * rate_ratio, None, None


def resample(audio: Tensor, sample_rate: float, target_sample_rate: float) -> Tensor:
    """Resample audio of shape (num_channels, num_samples). If the rates are equal, return `audio` itself."""
    if sample_rate == target_sample_rate:
        return audio
    return _Resample.apply(audio, sample_rate, target_sample_rate)


def resample_to_mono(audio: Tensor, sample_rate: float, target_sample_rate: float) -> Tensor:
    """Resample the mean of the channels of (num_channels, num_samples) audio. The result has one channel."""
    return resample(audio.mean(0, keepdim=True), sample_rate, target_sample_rate)


def pad_or_trim(audio: Tensor, num_samples: int) -> Tensor:
    """Give the last axis a length of `num_samples`, by appending zeros or removing the end."""
    return F.pad(audio, (0, num_samples - audio.shape[-1]))
