"""Maps a key and a message to one period of chips. docs/format.md specifies the mapping, which must not change."""

import hmac
from collections.abc import Iterable
from functools import cached_property
from hashlib import shake_256

import numpy as np
import torch
from torch import Tensor

from latentmark.mark.grid import NUM_CHIP_BANDS, PERIOD_SLOTS

NUM_SECTIONS_BY_BITS = {16: 5, 32: 6, 64: 10}
PAYLOAD_BIT_COUNTS = tuple(NUM_SECTIONS_BY_BITS)
CHIPS_PER_PERIOD = PERIOD_SLOTS * NUM_CHIP_BANDS
NUM_SYMBOLS = 256  # a data section carries one byte

_KEY_DERIVATION_SALT = b"latentmark/1"
# Domain separation labels of the keystreams.
_INTERLEAVER_LABEL = b"L"
_SCRAMBLER_LABEL = b"M"
_CODEWORD_LABEL = b"T"

_CHIPS_BY_BYTE = 1 - 2 * np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype(np.float32)


class Code:
    """The spreading code of one key and one payload size.

    A period is split into equal, interleaved sections: the pilot, one data section for each message
    byte, and check sections. It is a tree code: a section's chips depend on every byte up to its
    own. Two messages therefore have the same chips up to their first differing byte and independent
    chips from there on, and parts of two watermarks never combine into a third.
    """

    def __init__(self, key: bytes, bits: int) -> None:
        self.bits = bits
        self.num_bytes = bits // 8
        self.num_sections = NUM_SECTIONS_BY_BITS[bits]
        self.chips_per_section = CHIPS_PER_PERIOD // self.num_sections
        self._seed = hmac.digest(_KEY_DERIVATION_SALT, key, "sha256") + bytes([bits])
        self._codeword_tables: dict[int, Tensor] = {}

    def chips(self, message: int) -> Tensor:
        """Return the message's chips, +1 or -1, with shape (PERIOD_SLOTS, NUM_CHIP_BANDS)."""
        return self._interleave_sections(self.encode_sections(message))

    def generate_pilot(self) -> Tensor:
        """Return the chips that all messages share and zeros elsewhere, with shape (PERIOD_SLOTS, NUM_CHIP_BANDS)."""
        return self._interleave_sections(self.generate_scrambling_sequences(0, [b""]))

    def encode_sections(self, message: int) -> np.ndarray:
        """Return the message's chips before interleaving, with shape (num_sections, chips_per_section)."""
        payload = message.to_bytes(self.num_bytes, "big")
        sections = np.concatenate(
            [
                self.generate_scrambling_sequences(section_index, [payload[: max(section_index - 1, 0)]])
                for section_index in range(self.num_sections)
            ]
        )
        for section_index, symbol in enumerate(payload, start=1):
            sections[section_index] *= self.get_codeword_table(section_index).numpy()[symbol]
        return sections

    def select_distinctive_chips(self, message: int, rivals: Iterable[int]) -> np.ndarray:
        """Return the message's chips, with zeros in every section that it shares with a different message in rivals.

        Returns:
            Shape (PERIOD_SLOTS, NUM_CHIP_BANDS).
        """
        common_bit_counts = [self.bits - (message ^ rival).bit_length() for rival in rivals if rival != message]
        # Two messages share the pilot, and one section for each common leading byte.
        num_shared_sections = max((1 + count // 8 for count in common_bit_counts), default=0)
        return self.chips(message).numpy() * (self.section_indices >= num_shared_sections)

    def generate_scrambling_sequences(self, section_index: int, prefixes: list[bytes]) -> np.ndarray:
        """Generate a section's scrambling sequence for each prefix: the message bytes that precede the section.

        Returns:
            Shape (len(prefixes), chips_per_section), +1 or -1.
        """
        section_seed = self._seed + _SCRAMBLER_LABEL + bytes([section_index])
        num_bytes = self.chips_per_section // 8
        keystreams = [shake_256(section_seed + prefix).digest(num_bytes) for prefix in prefixes]
        return _unpack_chips(b"".join(keystreams), len(prefixes))

    def get_codeword_table(self, section_index: int) -> Tensor:
        """Return a data section's codewords before scrambling, with shape (NUM_SYMBOLS, chips_per_section)."""
        if section_index not in self._codeword_tables:
            label = _CODEWORD_LABEL + bytes([section_index])
            keystream = self._generate_keystream(label, NUM_SYMBOLS * self.chips_per_section // 8)
            self._codeword_tables[section_index] = torch.from_numpy(_unpack_chips(keystream, NUM_SYMBOLS))
        return self._codeword_tables[section_index]

    @cached_property
    def section_indices(self) -> np.ndarray:
        """Shape (PERIOD_SLOTS, NUM_CHIP_BANDS). The section that each chip belongs to."""
        keystream = self._generate_keystream(_INTERLEAVER_LABEL, self.chips_per_section)
        # In each band, every group of num_sections slots cycles through the sections from a keyed rotation.
        rotations = np.frombuffer(keystream, np.uint8).reshape(-1, NUM_CHIP_BANDS).repeat(self.num_sections, axis=0)
        return ((rotations + np.arange(PERIOD_SLOTS)[:, None]) % self.num_sections).astype(np.uint8)

    @cached_property
    def interleaver_indices(self) -> np.ndarray:
        """Shape (num_sections, chips_per_section). The index of each section's chips in the flattened period."""
        return self.section_indices.ravel().argsort(kind="stable").reshape(self.num_sections, -1)

    def _generate_keystream(self, label: bytes, num_bytes: int) -> bytes:
        return shake_256(self._seed + label).digest(num_bytes)

    def _interleave_sections(self, leading_sections: np.ndarray) -> Tensor:
        chips = np.zeros(CHIPS_PER_PERIOD, np.float32)
        chips[self.interleaver_indices[: len(leading_sections)]] = leading_sections
        return torch.from_numpy(chips.reshape(PERIOD_SLOTS, NUM_CHIP_BANDS))


def _unpack_chips(keystream: bytes, num_rows: int) -> np.ndarray:
    """Map bit 0 to +1 and bit 1 to -1, most significant bit first. The result has shape (num_rows, -1)."""
    return _CHIPS_BY_BYTE.take(np.frombuffer(keystream, np.uint8), axis=0).reshape(num_rows, -1)
