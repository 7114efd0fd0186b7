import pytest
import torch

from latentmark.media.level import ClippingError, check_level, compute_normalization_gain, exceeds_full_scale


@pytest.mark.parametrize(
    ("peak", "expected_gain"),
    [
        (1.5, 1 / 1.5),
        (100, 1 / 100),
        (3000, 2**-15),
        (32_768, 2**-15),
        (40_000, 1 / 40_000),
        (4e6, 2**-23),
        (1e9, 2**-31),
    ],
)
def test_gain_is_the_integer_scale_or_the_peak(peak, expected_gain):
    assert compute_normalization_gain(peak) == expected_gain


def test_clipping_error_has_the_peak_of_all_blocks():
    blocks = check_level(torch.tensor([0.5, 2.0, -8.0, 0.1]), lambda block: block > 1)
    assert next(blocks).item() == 0.5
    with pytest.raises(ClippingError) as error_info:
        next(blocks)
    assert error_info.value.peak == 8


@pytest.mark.parametrize(
    ("amplitude", "peak", "is_lossy_source", "expected"),
    [(0.9, 1.1, False, False), (0.9, 1.5, False, True), (0.9, 3.0, True, False), (2.0, 2.0, True, True)],
)
def test_overshoot_is_distinguished_from_a_higher_level(amplitude, peak, is_lossy_source, expected):
    block = amplitude * torch.arange(1000).sin()
    block[0] = peak
    assert exceeds_full_scale(block, is_lossy_source=is_lossy_source) == expected
