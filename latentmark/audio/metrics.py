"""Signal-level measures of distortion."""

from torch import Tensor


def compute_si_snr(reference: Tensor, estimate: Tensor) -> float:
    """Return the scale-invariant signal-to-noise ratio in dB, over all rows of two (..., num_samples) signals."""
    reference = _center_and_flatten(reference)
    estimate = _center_and_flatten(estimate)
    projection = reference * (reference @ estimate) / (reference @ reference)
    noise = estimate - projection
    return 10 * (projection.square().sum() / noise.square().sum()).log10().item()


def _center_and_flatten(audio: Tensor) -> Tensor:
    return (audio - audio.mean(-1, keepdim=True)).flatten().double()
