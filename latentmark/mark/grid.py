"""The time-frequency grid of chips, and its mappings to and from spectrogram frames and bands."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from latentmark.audio.stft import NUM_MEL_BANDS, compute_band_centers, compute_band_weights

NUM_CHIP_BANDS = 16
FRAMES_PER_SLOT = 3  # a slot is one time step of the grid, with one chip in each band
PERIOD_SLOTS = 60
PERIOD_FRAMES = PERIOD_SLOTS * FRAMES_PER_SLOT
NUM_SOFT_BANDS = 32  # the chip estimator's resolution: finer than the grid, so that a pitch shift can be undone


def interpolate_over_time(sequence: Tensor, positions: Tensor) -> Tensor:
    """Interpolate linearly along axis 1, treating the sequence as zero outside its ends.

    Args:
        sequence: Shape (batch_size, length, num_features).
        positions: Shape (batch_size, num_positions). Fractional indices into axis 1.

    Returns:
        Shape (batch_size, num_positions, num_features).
    """
    _, length, num_features = sequence.shape
    padded = F.pad(sequence, (0, 0, 1, 2))
    padded_positions = (positions + 1).clamp(0, length + 1)[..., None]
    lower_indices = padded_positions.long().expand(-1, -1, num_features)
    return torch.lerp(padded.gather(1, lower_indices), padded.gather(1, lower_indices + 1), padded_positions.frac())


def upsample_chips(chips: Tensor, frame_indices: Tensor) -> Tensor:
    """Interpolate chips to the mel spectrogram's resolution. Slot 0 is centered on frame 0.

    Args:
        chips: Shape (batch_size, num_slots, NUM_CHIP_BANDS).
        frame_indices: Shape (num_frames,).

    Returns:
        Shape (batch_size, num_frames, NUM_MEL_BANDS).
    """
    slot_positions = (frame_indices.float() / FRAMES_PER_SLOT).expand(len(chips), -1)
    return interpolate_over_time(chips, slot_positions) @ _get_band_upsampling_matrix(chips.device)


def upsample_chip_period(chips: Tensor) -> Tensor:
    """Interpolate one period of chips cyclically, so that its last slot leads into its first.

    Args:
        chips: Shape (batch_size, PERIOD_SLOTS, NUM_CHIP_BANDS).

    Returns:
        Shape (batch_size, PERIOD_FRAMES, NUM_MEL_BANDS).
    """
    return _get_time_upsampling_matrix(chips.device) @ (chips @ _get_band_upsampling_matrix(chips.device))


def compute_band_projection(pitch_factors: Tensor) -> Tensor:
    """Compute the matrices that sample the chip bands from the soft chips of pitch-shifted audio.

    Args:
        pitch_factors: Shape (num_factors,). The factor by which every frequency was multiplied.

    Returns:
        Shape (num_factors, NUM_SOFT_BANDS, NUM_CHIP_BANDS).
    """
    shifted_centers = pitch_factors[:, None] * compute_band_centers(NUM_CHIP_BANDS)
    return compute_band_weights(shifted_centers, NUM_SOFT_BANDS).mT


# Training reuses the cached matrices, so they must not be inference tensors.
@cache
@torch.inference_mode(False)
def _get_time_upsampling_matrix(device: torch.device) -> Tensor:
    """Return shape (PERIOD_FRAMES, PERIOD_SLOTS)."""
    cyclic_identity = torch.eye(PERIOD_SLOTS, dtype=torch.float32)[torch.arange(PERIOD_SLOTS + 1) % PERIOD_SLOTS]
    slot_positions = torch.arange(PERIOD_FRAMES, dtype=torch.float32) / FRAMES_PER_SLOT
    return interpolate_over_time(cyclic_identity[None], slot_positions[None])[0].to(device)


@cache
@torch.inference_mode(False)
def _get_band_upsampling_matrix(device: torch.device) -> Tensor:
    """Return shape (NUM_CHIP_BANDS, NUM_MEL_BANDS)."""
    return compute_band_weights(compute_band_centers(NUM_MEL_BANDS), NUM_CHIP_BANDS).T.to(device)
