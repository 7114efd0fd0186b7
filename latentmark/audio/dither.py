"""Quantization that preserves a perturbation smaller than 1 LSB."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

DITHER_PERIOD = 2**17  # in samples
DITHER_AMPLITUDE = 0.49  # in LSB


@cache
def _get_dither_sequence() -> np.ndarray:
    return np.random.default_rng(0).uniform(-DITHER_AMPLITUDE, DITHER_AMPLITUDE, DITHER_PERIOD).astype(np.float32)


def quantize_with_dither(waveform: Tensor, quantization_step: float, start_sample: int) -> Tensor:
    """Quantize with rectangular dither. Plain rounding would erase the watermark from quiet integer audio.

    The dither is under 0.5 LSB, so samples that are already quantized are unchanged. It is a function of the absolute
    sample index, so the output does not depend on the block size.

    Args:
        waveform: Shape (..., num_samples), with full scale at 1.
        quantization_step: 1 LSB, such as 2**-15. 0 disables quantization.
        start_sample: The absolute index of waveform[..., 0].

    Returns:
        Shape (..., num_samples), in multiples of quantization_step.
    """
    if quantization_step == 0:
        return waveform
    dither = np.resize(np.roll(_get_dither_sequence(), -start_sample), waveform.shape[-1])
    levels = waveform / quantization_step + torch.from_numpy(dither).to(waveform.device)
    return levels.round_().mul_(quantization_step)
