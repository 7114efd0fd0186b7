"""What all keyed backends share: one spread-spectrum code, and one detector for it."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from latentmark.backends.base import Backend
from latentmark.detection.keyed import KeyedDetector
from latentmark.keys import encode_key
from latentmark.mark.accumulator import DEFAULT_FALSE_POSITIVE_RATE
from latentmark.mark.code import PAYLOAD_BIT_COUNTS
from latentmark.mark.sync import SpreadingCodeSet
from latentmark.models.waveform import WaveformModel


class KeyedBackend(Backend):
    """Its patterns are chips of shape (batch_size, PERIOD_SLOTS, NUM_CHIP_BANDS).

    Attributes:
        model: Has the chip estimator, which is all that detection needs.
    """

    keyed = True
    payload_bit_counts = PAYLOAD_BIT_COUNTS
    default_false_positive_rate = DEFAULT_FALSE_POSITIVE_RATE
    model: WaveformModel

    @classmethod
    def expand_key(cls, key: object) -> SpreadingCodeSet:
        return SpreadingCodeSet(encode_key(key))

    def encode_messages(self, messages: Sequence[int], bits: int, spreading_codes: SpreadingCodeSet) -> Tensor:
        code = spreading_codes.codes[bits]
        return torch.stack([code.chips(message) for message in messages]).to(self.device)

    def create_detector(
        self, spreading_codes: Mapping[str | None, SpreadingCodeSet], false_positive_rate: float
    ) -> KeyedDetector:
        return KeyedDetector(self.model.chip_estimator, spreading_codes, false_positive_rate)
