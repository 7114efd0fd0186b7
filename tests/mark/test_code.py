import hashlib
import hmac

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latentmark.mark.code import CHIPS_PER_PERIOD, PAYLOAD_BIT_COUNTS, Code


def generate_reference_chips(key, bits, message):
    """Follow docs/format.md step by step, sharing no code with the package."""
    seed = hmac.new(b"latentmark/1", key, hashlib.sha256).digest() + bytes([bits])
    payload = message.to_bytes(bits // 8, "big")
    num_sections = {16: 5, 32: 6, 64: 10}[bits]
    section_size = 960 // num_sections

    def generate_signs(label, count):
        keystream = hashlib.shake_256(seed + label).digest(count // 8)
        return [-1 if byte >> (7 - bit) & 1 else 1 for byte in keystream for bit in range(8)]

    sections = []
    for index in range(num_sections):
        section = generate_signs(b"M" + bytes([index]) + payload[: max(index - 1, 0)], section_size)
        if 1 <= index <= len(payload):
            table = generate_signs(b"T" + bytes([index]), 256 * section_size)
            codeword = table[payload[index - 1] * section_size :][:section_size]
            section = [scrambling * chip for scrambling, chip in zip(section, codeword, strict=True)]
        sections.append(iter(section))
    rotations = hashlib.shake_256(seed + b"L").digest(section_size)
    return [
        [next(sections[(rotations[slot // num_sections * 16 + band] + slot) % num_sections]) for band in range(16)]
        for slot in range(60)
    ]


@given(st.binary(min_size=1, max_size=40), st.sampled_from(PAYLOAD_BIT_COUNTS), st.integers(0, 2**64 - 1))
def test_chips_match_specification(key, bits, message):
    message %= 2**bits
    assert Code(key, bits).chips(message).tolist() == generate_reference_chips(key, bits, message)


@pytest.mark.parametrize(
    ("bits", "message", "rivals", "num_shared_sections"),
    [
        (16, 0x0100, [], 0),
        (16, 0x0100, [0x0100], 0),
        (16, 0x0100, [0x00FF], 1),
        (16, 0x0100, [0x00FF, 0x0180], 2),
        (32, 1000, [1001], 4),
        (64, 1000, [1001], 8),
        (64, 255, [256], 7),
    ],
)
def test_distinctive_chips_exclude_shared_sections(bits, message, rivals, num_shared_sections):
    code = Code(b"key", bits)
    chips = code.chips(message).numpy()
    distinctive_chips = code.select_distinctive_chips(message, rivals)
    is_kept = distinctive_chips != 0
    assert is_kept.sum() == CHIPS_PER_PERIOD - num_shared_sections * code.chips_per_section
    np.testing.assert_array_equal(distinctive_chips[is_kept], chips[is_kept])
    if rivals:
        np.testing.assert_array_equal(code.chips(rivals[-1]).numpy()[~is_kept], chips[~is_kept])
