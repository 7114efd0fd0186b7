"""Validates the arguments of the public API. No error message quotes a string, since it could be a misplaced key."""

from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

from torch import Tensor

from latentmark.errors import LatentmarkError
from latentmark.mark.code import PAYLOAD_BIT_COUNTS

MAX_STRENGTH = 4.0
MAX_QUOTED_INTEGER_BITS = 128  # a larger integer could be a key


def validate_bits(bits: object) -> int:
    if not isinstance(bits, Integral) or bits not in PAYLOAD_BIT_COUNTS:
        raise LatentmarkError(f"bits must be 16, 32 or 64, not {describe_value(bits)}")
    return int(bits)


def validate_strength(strength: object) -> float:
    if not isinstance(strength, Real) or not 0 < float(strength) <= MAX_STRENGTH:
        raise LatentmarkError(f"strength must be above 0 and at most {MAX_STRENGTH:g}, not {describe_value(strength)}")
    return float(strength)


def validate_message(message: object, bits: int) -> int:
    number = to_integer(message)
    if number is None or not 0 <= number < 2**bits:
        raise LatentmarkError(
            f"the message must be an integer from 0 to {2**bits - 1:#x} for bits={bits}, not {describe_value(message)}"
        )
    return number


def parse_message(text: str, bits: int) -> int:
    """Parse a message in decimal, or in hexadecimal with the prefix 0x."""
    base = 16 if text.strip().lower().startswith("0x") else 10
    try:
        return validate_message(int(text, base), bits)
    except (ValueError, LatentmarkError):
        raise LatentmarkError(
            f"the message must be a number from 0 to {2**bits - 1} (0x{2**bits - 1:X}) for {bits} bits"
        ) from None


def validate_false_positive_rate(false_positive_rate: object, default: float) -> float:
    if false_positive_rate is None:
        return default
    if not isinstance(false_positive_rate, Real) or not 0 < float(false_positive_rate) < 1:
        raise LatentmarkError(
            f"false_positive_rate must be above 0 and below 1, not {describe_value(false_positive_rate)}"
        )
    return float(false_positive_rate)


def validate_iterable(values: Iterable[Any], parameter_name: str) -> Iterable[Any]:
    if not isinstance(values, Iterable) or isinstance(values, str | bytes):
        raise LatentmarkError(f"{parameter_name} must be a list, not {describe_value(values)}")
    return values


def validate_clips(clips: Iterable[Any]) -> Iterable[Any]:
    """Accept a list of clips or a (batch_size, num_channels, num_samples) array, but not a single clip."""
    if getattr(clips, "ndim", 3) != 3:
        raise LatentmarkError("clips must be a list of clips; an array of one or two axes is a single clip")
    return validate_iterable(clips, "clips")


def to_integer(value: object) -> int | None:
    """Convert a Python, NumPy or scalar tensor integer to int. Return None for anything else, including bool."""
    if isinstance(value, Tensor) and value.ndim == 0:
        value = value.item()
    return int(value) if isinstance(value, Integral) and not isinstance(value, bool) else None


def describe_value(value: object) -> str:
    """Format an invalid argument for an error message: a number as itself, and anything else by its type."""
    could_be_key = isinstance(value, int) and value.bit_length() > MAX_QUOTED_INTEGER_BITS
    return str(value) if isinstance(value, Real) and not could_be_key else f"this {type(value).__name__}"
