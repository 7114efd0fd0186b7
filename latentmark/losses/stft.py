"""The STFT of the losses and discriminators, at any resolution. `latentmark.audio.stft` has the watermark's own."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class STFTResolution:
    """The parameters of an STFT with a Hann window.

    Attributes:
        window_length: In samples.
        hop_length: In samples.
        fft_size: Frames are zero-padded to this length. The default is `window_length`.
        center: Zero-pad the audio so that frame i is centered on sample i * hop_length. Otherwise frame i starts at
            that sample, and only complete windows are used.
    """

    window_length: int
    hop_length: int
    fft_size: int | None = None
    center: bool = True


def compute_stft(audio: Tensor, resolution: STFTResolution) -> Tensor:
    """Transform (batch_size, num_samples) audio to a complex spectrogram, (batch_size, num_bins, num_frames)."""
    fft_size = resolution.fft_size or resolution.window_length
    left_padding = resolution.window_length // 2 if resolution.center else 0
    frame_padding = fft_size - resolution.window_length
    window = F.pad(torch.hann_window(resolution.window_length, device=audio.device), (0, frame_padding))
    padded = F.pad(audio, (left_padding, left_padding + frame_padding))
    return torch.stft(padded, fft_size, resolution.hop_length, window=window, center=False, return_complex=True)


def compute_stft_power(audio: Tensor, resolution: STFTResolution, floor: float = 1e-12) -> Tensor:
    """Return the squared magnitude of `compute_stft`, plus `floor`, which keeps the gradient of its root finite."""
    return torch.view_as_real(compute_stft(audio, resolution)).square().sum(3) + floor
