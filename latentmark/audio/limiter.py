"""Adds a perturbation to audio without exceeding full scale or disturbing digital silence."""

import torch
import torch.nn.functional as F
from torch import Tensor

from latentmark.audio.buffer import MAX_MAGNITUDE

CELLS_PER_SECOND = 500
CLIPPING_THRESHOLD = 0.9999  # as a fraction of the ceiling

# Floats are on the unit scale, or on that of 16-, 24- or 32-bit PCM. The ceiling of a PCM scale is the largest
# float32 that converts to its integer type without wrapping.
INTEGER_FULL_SCALES = (2.0**15, 2.0**23, 2.0**31)
FULL_SCALES = (1.0, *INTEGER_FULL_SCALES, MAX_MAGNITUDE)
CEILINGS = (1.0, 2.0**15 - 1, 2.0**23 - 1, 2.0**31 - 128, MAX_MAGNITUDE)


class Limiter:
    """Fades the perturbation out and in, in all channels alike, where the sum would exceed full scale.

    The full scale of a row is the smallest of FULL_SCALES that holds all of its input so far. So audio within [-1, 1]
    stays there, louder audio is not limited for its level alone, and the output does not depend on the block size.

    Attributes:
        cell_length: The samples in a cell of 2 ms, over which the fade is linear.
        masking_error: Shape (batch_size, 1, 1), or 0. The norm of what the last call removed from the perturbation to
            keep digital silence, as a fraction of the perturbation's norm.
        limiting_error: The same, for what it removed to stay within full scale.
    """

    def __init__(self, sample_rate: int) -> None:
        self.cell_length = sample_rate // CELLS_PER_SECOND
        self.masking_error: Tensor | float = 0.0
        self.limiting_error: Tensor | float = 0.0
        self._peak: Tensor | float = 0.0  # of the input of earlier calls

    def add_perturbation(self, audio: Tensor, perturbation: Tensor) -> Tensor:
        """Return the limited sum of the next block.

        Args:
            audio: Shape (batch_size, num_channels, num_cells * cell_length). The first and last cell are context.
            perturbation: The same shape.

        Returns:
            Shape (batch_size, num_channels, (num_cells - 2) * cell_length), without the context.
        """
        magnitude = audio.abs()
        masked_perturbation = _mask_digital_silence(perturbation, magnitude)
        watermarked = unlimited = audio + masked_perturbation
        if unlimited.amax() > 1 or unlimited.amin() < -1:
            watermarked = self._limit_sum(audio, masked_perturbation, unlimited)
        self._peak = magnitude[..., : -self.cell_length].amax((1, 2), keepdim=True).clamp(min=self._peak)
        self.masking_error = self._measure_error(perturbation, masked_perturbation, perturbation)
        self.limiting_error = self._measure_error(unlimited, watermarked, perturbation)
        return watermarked[..., self.cell_length : -self.cell_length]

    def _limit_sum(self, audio: Tensor, perturbation: Tensor, unlimited: Tensor) -> Tensor:
        """Limit `unlimited`, which is `audio + perturbation`. If no sample is too large, return it itself."""
        cell_shape = (-1, self.cell_length)
        magnitude = audio.abs().unflatten(2, cell_shape)
        cell_ceilings = self._select_ceilings(magnitude)
        ceiling = torch.maximum(magnitude, cell_ceilings).flatten(2)
        overshoots = unlimited.abs() > ceiling
        if not overshoots.any():
            return unlimited

        headroom = ceiling - audio * perturbation.sign()
        max_gains = (headroom / perturbation.abs()).where(overshoots, 1.0).unflatten(2, cell_shape).amin(3)
        # Audio that is already clipped has no headroom at all, so it is watermarked and clipped again.
        is_clipped = (magnitude >= CLIPPING_THRESHOLD * cell_ceilings).sum(3) > 1
        cell_gains = max_gains.masked_fill(is_clipped, 1.0).amin(1, keepdim=True)

        boundary_gains = F.pad(torch.minimum(cell_gains[..., 1:], cell_gains[..., :-1]), (1, 1))[..., None]
        ramp = torch.arange(self.cell_length, dtype=audio.dtype, device=audio.device) / self.cell_length
        gains = torch.lerp(boundary_gains[:, :, :-1], boundary_gains[:, :, 1:], ramp).flatten(2)
        return (audio + gains * perturbation).clamp(-ceiling, ceiling)

    def _measure_error(self, before: Tensor, after: Tensor, perturbation: Tensor) -> Tensor | float:
        """Return each row's norm of `after - before`, without the context, relative to that of `perturbation`."""
        if after is before:
            return 0.0
        error = (after - before)[..., self.cell_length : -self.cell_length]
        error_norms = torch.linalg.vector_norm(error, dim=(1, 2), keepdim=True)
        perturbation_norms = torch.linalg.vector_norm(perturbation, dim=(1, 2), keepdim=True)
        return (error_norms / perturbation_norms).float().nan_to_num()

    def _select_ceilings(self, magnitude: Tensor) -> Tensor:
        """Map (batch_size, num_channels, num_cells, cell_length) magnitudes to (batch_size, 1, num_cells, 1)."""
        running_peaks = magnitude.amax(3).amax(1, keepdim=True).cummax(2).values.clamp(min=self._peak)
        scale_indices = torch.bucketize(running_peaks, magnitude.new_tensor(FULL_SCALES[:-1]))
        return magnitude.new_tensor(CEILINGS)[scale_indices][..., None]


def _mask_digital_silence(perturbation: Tensor, magnitude: Tensor) -> Tensor:
    """Zero the perturbation on each run of three or more samples whose `magnitude` is zero."""
    triple_sums = (magnitude[..., :-2] + magnitude[..., 1:-1]).add_(magnitude[..., 2:])
    if triple_sums.amin() > 0:
        return perturbation
    is_silent = triple_sums == 0
    return perturbation * ~(F.pad(is_silent, (2, 0)) | F.pad(is_silent, (1, 1)) | F.pad(is_silent, (0, 2)))
