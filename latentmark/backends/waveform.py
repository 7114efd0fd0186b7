"""The default backend: keyed gains on the audio's own spectrogram."""

import math
from pathlib import Path
from typing import Any

from torch import Tensor

from latentmark import samples
from latentmark.backends.base import BackendSpec, LoadOptions
from latentmark.backends.keyed import KeyedBackend
from latentmark.checkpoint import compute_fingerprint
from latentmark.embedding.base import EmbeddingOptions
from latentmark.embedding.screening import ReadabilityScreen
from latentmark.embedding.waveform import WaveformEmbedder
from latentmark.errors import LatentmarkError
from latentmark.keys import PUBLIC_KEY
from latentmark.models.waveform import WaveformModel

SELF_TEST_SECONDS = 3
SELF_TEST_BITS = 16
SELF_TEST_MESSAGE = 0xBEEF
MIN_DETECTOR_TO_SCREEN_RATIO = 1.25  # of their z-scores in the self-test

_self_test_results: dict[str, bool] = {}  # by the fingerprint of the weights


class WaveformBackend(KeyedBackend):
    supports_streaming = True
    supports_batching = True

    def __init__(self, spec: BackendSpec, options: LoadOptions) -> None:
        super().__init__(spec, options)
        if options.codec_source is not None:
            raise LatentmarkError(f"the {spec.name} backend uses no codec; omit codec= and --codec")
        model = WaveformModel.load(options.checkpoint_directory)
        self._fingerprint = compute_fingerprint(model)
        self.model = model.to(self.device)

    def save(self, output_directory: Path, options: dict[str, Any]) -> None:
        self.model.save(output_directory, options)

    def create_embedder(self, patterns: Tensor, options: EmbeddingOptions) -> WaveformEmbedder:
        screen = _create_screen(patterns, options) if self.is_screen_valid() else None
        return WaveformEmbedder(
            self.model.embedder, patterns, options.sample_rate, options.strength, options.quantization_step, screen
        )

    def is_screen_valid(self) -> bool:
        """Return whether these weights detect far better than `ReadabilityScreen`, as its thresholds assume.

        If not, as with an undertrained checkpoint, every output is checked by the detector.
        """
        if self._fingerprint not in _self_test_results:
            _self_test_results[self._fingerprint] = self._run_self_test()
        return _self_test_results[self._fingerprint]

    def _run_self_test(self) -> bool:
        """Embed a message in the bundled speech, and compare the detector's z-score with the screen's."""
        speech, sample_rate = samples.speech()
        spreading_codes = self.expand_key(PUBLIC_KEY)
        chips = self.encode_messages([SELF_TEST_MESSAGE], SELF_TEST_BITS, spreading_codes)
        options = EmbeddingOptions(
            sample_rate, strength=1.0, quantization_step=0.0, bits=SELF_TEST_BITS, spreading_codes=spreading_codes
        )
        screen = _create_screen(chips, options)
        embedder = WaveformEmbedder(self.model.embedder, chips, sample_rate, options.strength, screen=screen)
        watermarked = embedder.flush(speech[None, :, : SELF_TEST_SECONDS * sample_rate])

        detector = self.create_detector({None: spreading_codes}, self.default_false_positive_rate)
        detector.process_track([watermarked[0]], sample_rate)
        detection = detector.get_detection(SELF_TEST_SECONDS)
        min_z_score = MIN_DETECTOR_TO_SCREEN_RATIO * screen.score_last_window(0).message
        return detection.message == SELF_TEST_MESSAGE and detection.p_value <= math.exp(-(min_z_score**2) / 2)


def _create_screen(chips: Tensor, options: EmbeddingOptions) -> ReadabilityScreen:
    return ReadabilityScreen(chips, options.spreading_codes.pilots, options.bits, options.quantization_step)
