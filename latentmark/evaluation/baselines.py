"""Adapters for third-party watermarks, which run through their own packages."""

import sys
import warnings
from abc import abstractmethod
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentmark.audio.resample import pad_or_trim, resample, resample_to_mono
from latentmark.codecs.loading import get_weights_source
from latentmark.errors import LatentmarkError, get_first_line, require_extra
from latentmark.evaluation.adapters import TrialDetection, WatermarkAdapter
from latentmark.evaluation.dataset import AudioClip
from latentmark.models.keyless import MESSAGE_BITS, decode_message, unpack_bits
from latentmark.utils.torch_context import disable_torchscript, inference_context, isolate_model_construction

DECISION_THRESHOLD = 0.5  # on a probability or a bit, in each of these packages
WAVMARK_MIN_SECONDS = 1.1
AWARE_PADDING_BITS = (0, 1, 0, 1)  # AWARE carries 20 bits, of which the first 16 are scored


class BaselineOutput(NamedTuple):
    presence_probability: float
    detected: bool
    best_guess: int


class BaselineAdapter(WatermarkAdapter):
    """A package that watermarks the mono mix. Its prints go to standard error, so that they stay out of the report.

    Attributes:
        name: The value of `--model`. The variable LATENTMARK_<NAME> can point to local weights.
        native_sample_rate: The only sample rate that it accepts, or None if it accepts any.
    """

    name: ClassVar[str]
    native_sample_rate: ClassVar[int | None] = 16_000
    bits = MESSAGE_BITS

    def __init__(self, device: torch.device) -> None:
        self.device = device
        try:
            with redirect_stdout(sys.stderr), isolate_model_construction():
                self._load_model(get_weights_source(self.name))
        except LatentmarkError:
            raise
        except Exception as error:  # each package propagates its own downloader's exception types
            raise LatentmarkError(f"{self.name}'s weights could not be loaded ({get_first_line(error)})") from error

    def embed(self, clip: AudioClip, message: int, clip_index: int) -> AudioClip:
        sample_rate = self.native_sample_rate or clip.sample_rate
        message_bits = unpack_bits(torch.tensor([message])).int()
        with inference_context(self.device), redirect_stdout(sys.stderr):
            mono = resample_to_mono(clip.waveform, clip.sample_rate, sample_rate)
            watermarked = self._embed_mono(mono, sample_rate, message_bits)
        watermarked = resample(watermarked.float().cpu(), sample_rate, clip.sample_rate)
        return AudioClip(pad_or_trim(watermarked, clip.waveform.shape[1]), clip.sample_rate)

    def detect(self, clip: AudioClip, clip_index: int) -> TrialDetection:
        sample_rate = self.native_sample_rate or clip.sample_rate
        with inference_context(self.device):
            output = self._detect_mono(resample_to_mono(clip.waveform, clip.sample_rate, sample_rate), sample_rate)
        payload = (output.best_guess, self.bits) if output.detected else None
        return TrialDetection(output.detected, output.presence_probability, output.best_guess, payload)

    @abstractmethod
    def _load_model(self, weights_source: str | None) -> None:
        """Import the package and load its weights. None selects the package's own."""

    @abstractmethod
    def _embed_mono(self, waveform: Tensor, sample_rate: int, message_bits: Tensor) -> Tensor:
        """Embed `message_bits`, of shape (1, MESSAGE_BITS), in `waveform`, of shape (1, num_samples)."""

    @abstractmethod
    def _detect_mono(self, waveform: Tensor, sample_rate: int) -> BaselineOutput:
        """Run the package's detector on `waveform`, of shape (1, num_samples)."""


class AudioSealAdapter(BaselineAdapter):
    """Its weights are a directory with generator_base.pth and detector_base.pth. The majority of frames decides."""

    name = "audioseal"

    def _load_model(self, weights_source: str | None) -> None:
        with require_extra("peers"), disable_torchscript():
            import audioseal
            from audioseal.libs.moshi.utils.compile import no_compile
        self._disable_compilation: Any = no_compile  # otherwise it recompiles for each audio length
        generator, detector = self._create_networks(audioseal, weights_source)
        self.generator = generator.to(self.device).eval()
        self.detector = detector.to(self.device).eval()

    def _create_networks(self, package: Any, weights_source: str | None) -> tuple[Any, Any]:
        """Return the generator and the detector."""
        generator_source = "audioseal_wm_16bits"
        detector_source = "audioseal_detector_16bits"
        if weights_source:
            generator_source = str(Path(weights_source, "generator_base.pth"))
            detector_source = str(Path(weights_source, "detector_base.pth"))
        generator = package.AudioSeal.load_generator(generator_source, MESSAGE_BITS)
        return generator, package.AudioSeal.load_detector(detector_source, MESSAGE_BITS)

    def _embed_mono(self, waveform: Tensor, sample_rate: int, message_bits: Tensor) -> Tensor:
        with self._disable_compilation():
            return self.generator(waveform[None].to(self.device), message=message_bits.to(self.device))[0]

    def _detect_mono(self, waveform: Tensor, sample_rate: int) -> BaselineOutput:
        with self._disable_compilation():
            class_probabilities, bit_probabilities = self.detector(waveform[None].to(self.device))
        frame_probabilities = class_probabilities[0, 1].numpy(force=True)  # class 1 is "watermarked"
        watermarked_fraction = (frame_probabilities > DECISION_THRESHOLD).mean()
        return BaselineOutput(
            presence_probability=float(frame_probabilities.mean()),
            detected=bool(watermarked_fraction > DECISION_THRESHOLD),
            best_guess=decode_message(bit_probabilities[0].numpy(force=True) - DECISION_THRESHOLD),
        )


class UntrainedAudioSealAdapter(AudioSealAdapter):
    """AudioSeal's architecture with random weights. It needs no download, and is valid only for timing."""

    def _create_networks(self, package: Any, weights_source: str | None) -> tuple[Any, Any]:
        from omegaconf import OmegaConf

        def load_config(card_name: str, schema: type) -> Any:
            settings = OmegaConf.to_container(package.loader.load_local_model_config(card_name))
            return package.AudioSeal.parse_config(settings, schema)

        builder = package.builder
        generator = builder.create_generator(load_config("audioseal_wm_16bits", builder.AudioSealWMConfig))
        detector = builder.create_detector(load_config("audioseal_detector_16bits", builder.AudioSealDetectorConfig))
        return generator, detector


class WavMarkAdapter(BaselineAdapter):
    """Its weights are one file. It detects when it finds its 16 synchronization bits, and otherwise has no guess."""

    name = "wavmark"

    def _load_model(self, weights_source: str | None) -> None:
        with require_extra("peers"):
            import wavmark
        self._package = wavmark
        self._model = wavmark.load_model(weights_source or "default").to(self.device)

    def _embed_mono(self, waveform: Tensor, sample_rate: int, message_bits: Tensor) -> Tensor:
        if waveform.shape[1] < WAVMARK_MIN_SECONDS * sample_rate:
            raise LatentmarkError(f"WavMark needs clips of at least {WAVMARK_MIN_SECONDS} s")
        watermarked, _ = self._package.encode_watermark(self._model, waveform[0].numpy(), message_bits[0].numpy())
        return torch.from_numpy(watermarked)[None]

    def _detect_mono(self, waveform: Tensor, sample_rate: int) -> BaselineOutput:
        message_bits, _ = self._package.decode_watermark(self._model, waveform[0].numpy())
        if message_bits is None:
            return BaselineOutput(0.0, False, 0)
        return BaselineOutput(1.0, True, decode_message(np.asarray(message_bits)))


class PerthAdapter(BaselineAdapter):
    """Its package includes its weights. It carries no message, and detects when its score rounds to 1."""

    name = "perth"
    native_sample_rate = None
    bits = 0

    def _load_model(self, weights_source: str | None) -> None:
        with require_extra("peers"), warnings.catch_warnings(action="ignore"):  # its own imports are deprecated
            from perth.perth_net import PerthImplicitWatermarker
        self._model = PerthImplicitWatermarker(device=self.device)

    def _embed_mono(self, waveform: Tensor, sample_rate: int, message_bits: Tensor) -> Tensor:
        return torch.from_numpy(self._model.apply_watermark(waveform[0].numpy(), sample_rate))[None]

    def _detect_mono(self, waveform: Tensor, sample_rate: int) -> BaselineOutput:
        score = float(self._model.get_watermark(waveform[0].numpy(), sample_rate, round=False))
        return BaselineOutput(score, score > DECISION_THRESHOLD, 0)


class AwareAdapter(BaselineAdapter):
    """It embeds by gradient descent on each clip, and detects at a confidence of 0.5."""

    name = "aware"

    def _load_model(self, weights_source: str | None) -> None:
        try:
            from aware import service
            from aware.utils.models import load
        except ImportError as error:
            raise LatentmarkError('AWARE needs: pip install ".[peers]" && pip install --no-deps aware') from error
        self._service = service
        self._embedder, self._detector = load(name="AWARE")

    def _embed_mono(self, waveform: Tensor, sample_rate: int, message_bits: Tensor) -> Tensor:
        padded_bits = np.concatenate([message_bits[0].numpy(), AWARE_PADDING_BITS]).astype(np.int32)
        try:
            with torch.enable_grad():
                watermarked = self._service.embed_watermark(
                    waveform[0].numpy(), sample_rate, padded_bits, self._embedder
                )
        except ValueError as error:
            raise LatentmarkError(f"AWARE rejected a clip: {error}") from error
        return torch.from_numpy(watermarked)[None]

    def _detect_mono(self, waveform: Tensor, sample_rate: int) -> BaselineOutput:
        padded_bits, confidence = self._service.detect_watermark(waveform[0].numpy(), sample_rate, self._detector)
        best_guess = decode_message(padded_bits[:MESSAGE_BITS] - DECISION_THRESHOLD)
        return BaselineOutput(float(confidence), bool(confidence >= DECISION_THRESHOLD), best_guess)


BASELINES: dict[str, type[BaselineAdapter]] = {
    adapter_class.name: adapter_class
    for adapter_class in (AudioSealAdapter, WavMarkAdapter, PerthAdapter, AwareAdapter)
}
