"""The acceptance test of a fitted head, on bundled speech that is held out from fitting."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from latentmark import samples
from latentmark.audio.metrics import compute_si_snr
from latentmark.audio.resample import resample
from latentmark.detection.keyed import KeyedDetector
from latentmark.embedding.latent import LatentEmbedder
from latentmark.mark.accumulator import DEFAULT_FALSE_POSITIVE_RATE
from latentmark.mark.code import Code
from latentmark.mark.sync import SpreadingCodeSet
from latentmark.models.heads import Head
from latentmark.models.waveform import ChipEstimator

NUM_CLIPS = 10
CLIP_SECONDS = 3
KEY_BYTES = 32
PAYLOAD_BITS = 16
MIN_DECODED_AFTER_ROUND_TRIP = 8
MIN_SI_SNR_DB = 12.0


@dataclass(frozen=True)
class AcceptanceResult:
    """The measurements on NUM_CLIPS clips.

    Attributes:
        num_decoded: The clips whose message was decoded correctly.
        num_decoded_after_round_trip: The same, after a further pass through the codec with all of its codebooks.
        si_snr_db: The mean SI-SNR against the unwatermarked reconstruction.
    """

    num_decoded: int
    num_decoded_after_round_trip: int
    si_snr_db: float

    @property
    def passed(self) -> bool:
        return (
            self.num_decoded == NUM_CLIPS
            and self.num_decoded_after_round_trip >= MIN_DECODED_AFTER_ROUND_TRIP
            and self.si_snr_db >= MIN_SI_SNR_DB
        )

    def __str__(self) -> str:
        return (
            f"{self.num_decoded} of {NUM_CLIPS} messages decoded ({NUM_CLIPS} required), "
            f"{self.num_decoded_after_round_trip} after a codec round trip ({MIN_DECODED_AFTER_ROUND_TRIP} required), "
            f"SI-SNR {self.si_snr_db:.1f} dB ({MIN_SI_SNR_DB:g} required)"
        )


class AcceptanceTest:
    """The constructor does the work that is independent of the head's weights, which is about 40% of the total."""

    @torch.no_grad()
    def __init__(self, embedder: LatentEmbedder[Head], chip_estimator: ChipEstimator) -> None:
        self._embedder = embedder
        self._chip_estimator = chip_estimator
        codec = embedder.codec
        audio = resample(*samples.speech(samples.CHECKING), codec.sample_rate).to(codec.device)
        clips = audio.split(CLIP_SECONDS * codec.sample_rate, dim=1)[:NUM_CLIPS]
        self._encoded_clips = [embedder.encode(clip) for clip in clips]
        self._references = [codec.decode(encoded.latents) for encoded in self._encoded_clips]

    @torch.no_grad()
    def evaluate_head(self) -> AcceptanceResult:
        """Test the head's current weights. Every call uses the same keys and messages."""
        codec = self._embedder.codec
        rng = np.random.default_rng(0)
        num_decoded = 0
        num_decoded_after_round_trip = 0
        total_si_snr_db = 0.0
        for encoded, reference in zip(self._encoded_clips, self._references, strict=True):
            key = rng.bytes(KEY_BYTES)
            message = int(rng.integers(2**PAYLOAD_BITS))
            chips = Code(key, PAYLOAD_BITS).chips(message)[None].to(codec.device)
            watermarked = codec.decode(self._embedder.add_offset(encoded, chips))
            if self._decode_message(watermarked, key) == message:
                num_decoded += 1
            if self._decode_message(codec.round_trip(watermarked, codec.num_codebooks), key) == message:
                num_decoded_after_round_trip += 1
            total_si_snr_db += compute_si_snr(reference, watermarked)
        return AcceptanceResult(num_decoded, num_decoded_after_round_trip, total_si_snr_db / NUM_CLIPS)

    def _decode_message(self, audio: Tensor, key: bytes) -> int | None:
        detector = KeyedDetector(self._chip_estimator, {None: SpreadingCodeSet(key)}, DEFAULT_FALSE_POSITIVE_RATE)
        detector.process_track([audio], self._embedder.codec.sample_rate)
        return detector.get_detection(CLIP_SECONDS).message
