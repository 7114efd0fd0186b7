"""A differentiable approximation of STOI, the short-time objective intelligibility measure."""

import torch
import torch.nn.functional as F
from torch import Tensor

from latentmark.losses.stft import STFTResolution, compute_stft_power

SAMPLE_RATE = 16_000
FFT_SIZE = 512
RESOLUTION = STFTResolution(410, 205, FFT_SIZE, center=False)  # STOI's window of 25.6 ms
NUM_BANDS = 15
LOWEST_BAND_CENTER_HZ = 150
SILENCE_POWER_RATIO = 1e-4  # a frame is silent at 40 dB below the loudest frame
SEGMENT_FRAMES = 30  # 0.38 s
SEGMENT_STRIDE = 3


def compute_stoi_loss(reference: Tensor, watermarked: Tensor) -> Tensor:
    """Approximate 1 - STOI, from the correlation of third-octave envelopes within segments of non-silent frames.

    Args:
        reference: Shape (batch_size, num_samples), at 16 kHz.
        watermarked: The same shape.

    Returns:
        Shape (batch_size,).
    """
    reference_power = compute_stft_power(reference, RESOLUTION, floor=0).mT.contiguous()
    watermarked_power = compute_stft_power(watermarked, RESOLUTION, floor=0).mT.contiguous()
    frame_power = reference_power.sum(2, keepdim=True)
    peak_power = frame_power.amax(1, keepdim=True) + 1e-12
    # Clips have different numbers of silent frames, so those are sorted to the end and masked instead of removed.
    is_silent, frame_order = (frame_power <= SILENCE_POWER_RATIO * peak_power).float().sort(dim=1, stable=True)
    filterbank = _create_third_octave_filterbank().to(reference.device)

    def compute_centered_segments(power: Tensor) -> Tensor:
        envelopes = (power @ filterbank / peak_power + 1e-10).sqrt().take_along_dim(frame_order, 1)
        segments = envelopes.unfold(1, SEGMENT_FRAMES, SEGMENT_STRIDE)
        return segments - segments.mean(3, keepdim=True)

    reference_segments = compute_centered_segments(reference_power)
    watermarked_segments = compute_centered_segments(watermarked_power)
    correlations = F.cosine_similarity(reference_segments, watermarked_segments, dim=3, eps=1e-12).mean(2)
    is_active = 1 - is_silent[:, SEGMENT_FRAMES - 1 :: SEGMENT_STRIDE, 0]  # by each segment's last frame
    return ((1 - correlations) * is_active).sum(1) / (is_active.sum(1) + 1e-3)


def _create_third_octave_filterbank() -> Tensor:
    """Return rectangular filters of shape (num_bins, NUM_BANDS)."""
    frequencies = SAMPLE_RATE / FFT_SIZE * torch.arange(FFT_SIZE // 2 + 1)
    band_indices = (3 * (frequencies / LOWEST_BAND_CENTER_HZ).log2()).round()
    return (band_indices[:, None] == torch.arange(NUM_BANDS)).float()
