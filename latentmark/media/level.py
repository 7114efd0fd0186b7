"""Finds the gain for float audio that exceeds full scale, when the output's format would clip it."""

from collections.abc import Callable, Iterable, Iterator

from torch import Tensor

from latentmark.audio.limiter import INTEGER_FULL_SCALES

MAX_OVERSHOOT = 10 ** (1 / 20)  # 1 dB, since a float file may hold decoded audio
# A lossy decoder's overshoot can be far higher, but is confined to isolated samples.
MAX_CLIPPED_ENERGY_FRACTION = 0.03
MIN_INTEGER_SCALE_FRACTION = 1 / 64  # a lower peak is no evidence of that scale


class ClippingError(Exception):
    """The audio is too loud for the output. The pipeline catches this, and starts again with a gain.

    Attributes:
        peak: The largest magnitude in the whole audio.
    """

    def __init__(self, peak: float) -> None:
        super().__init__(f"the peak of {peak:.3g} exceeds full scale")
        self.peak = peak


def exceeds_full_scale(block: Tensor, *, is_lossy_source: bool) -> bool:
    """Return whether block exceeds full scale by more than ordinary overshoot, which is clipped as in any player."""
    if measure_peak(block) <= MAX_OVERSHOOT:
        return False
    clipped_energy = (block - block.clamp(-1, 1)).square().sum()
    return not is_lossy_source or bool(clipped_energy > MAX_CLIPPED_ENERGY_FRACTION * block.square().sum())


def check_level(blocks: Iterable[Tensor], needs_scaling: Callable[[Tensor], bool]) -> Iterator[Tensor]:
    """Yield blocks until one needs scaling. If one does, read the others and raise ClippingError."""
    peak = 0.0
    is_clipping = False
    for block in blocks:
        peak = max(peak, measure_peak(block))
        is_clipping = is_clipping or needs_scaling(block)
        if not is_clipping:
            yield block
    if is_clipping:
        raise ClippingError(peak)


def measure_peak(block: Tensor) -> float:
    """Return the largest magnitude in block, or 0 if it is empty."""
    return max(block.amax().item(), -block.amin().item()) if block.numel() else 0.0


def compute_normalization_gain(peak: float) -> float:
    """Return the gain that undoes the integer scale that peak suggests, or else brings peak to full scale."""
    for full_scale in INTEGER_FULL_SCALES:
        if MIN_INTEGER_SCALE_FRACTION * full_scale < peak <= full_scale:
            return 1 / full_scale
    return 1 / peak
