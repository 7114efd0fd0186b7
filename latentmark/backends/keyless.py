"""DeltaMark and NeuMark as published: an embedder and an extractor of their own on a frozen codec, with no key."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

import torch
from torch import Tensor

from latentmark.backends.base import BackendSpec, LoadOptions
from latentmark.backends.codec import CodecBackend
from latentmark.checkpoint import BUNDLED_CHECKPOINTS_DIRECTORY, load_checkpoint, read_config
from latentmark.codecs import CODECS, Codec
from latentmark.codecs.config import CodecConfig
from latentmark.detection.calibrated import CALIBRATED_FALSE_POSITIVE_RATE, CalibratedDetector
from latentmark.embedding.latent import LatentEmbedder, verify_codec_fingerprint
from latentmark.errors import LatentmarkError
from latentmark.models.keyless import MESSAGE_BITS, WINDOW_SECONDS, KeylessModel, unpack_bits


class KeylessBackend(CodecBackend):
    """Its patterns are message bits of shape (batch_size, MESSAGE_BITS). Detection uses the codec too."""

    keyed = False
    payload_bit_counts = (MESSAGE_BITS,)
    default_false_positive_rate = CALIBRATED_FALSE_POSITIVE_RATE

    def __init__(self, spec: BackendSpec, options: LoadOptions) -> None:
        super().__init__(spec, options)
        directory = options.checkpoint_directory or BUNDLED_CHECKPOINTS_DIRECTORY / spec.name
        config = read_config(directory)
        codec_name = str(config.get("codec_name"))
        if codec_name not in CODECS:
            raise LatentmarkError(f"codec_name in the config of {directory} must be one of {', '.join(CODECS)}")

        def build_model(hyperparameters: dict[str, object]) -> KeylessModel:
            model_config = spec.network_class.config_class(**hyperparameters)
            return spec.network_class(model_config, CodecConfig(**config["codec_config"]))

        self.model = load_checkpoint(directory, build_model).to(self.device)
        codec = CODECS[codec_name](options.codec_source, self.device, options.hub_options)
        verify_codec_fingerprint(directory, config, codec)
        self.min_false_positive_rate = self.model.config.min_p_value
        self._embedder = create_keyless_embedder(codec, self.model)

    @classmethod
    def get_checkpoint_type(cls, spec: BackendSpec) -> str:
        """A checkpoint names its method, and its codec separately, so one row serves a method on any codec."""
        return spec.network_class.method

    @property
    def codec(self) -> Codec:
        return self._embedder.codec

    def load_embedder(self) -> LatentEmbedder:
        return self._embedder

    @classmethod
    def expand_key(cls, key: object) -> None:
        if key is not None:
            raise LatentmarkError(
                "this backend has no key: anyone with its weights can detect and embed its watermark. "
                "Omit the key, or choose a keyed backend such as waveform"
            )

    def encode_messages(self, messages: Sequence[int], bits: int, spreading_codes: None) -> Tensor:
        return unpack_bits(torch.tensor(messages, device=self.device))

    def create_detector(
        self, spreading_codes: Mapping[str | None, None], false_positive_rate: float
    ) -> CalibratedDetector:
        return CalibratedDetector(self.model, self.codec, false_positive_rate)

    def is_clearly_readable(self, audio: Tensor, pattern: Tensor, sample_rate: int) -> bool:
        """Run the detector on the first window only: on all of the audio, it would cost as much as embedding."""
        window = audio[:, : WINDOW_SECONDS * sample_rate]
        detector = self.create_detector({}, self.readback_false_positive_rate)
        detector.process_track([window], sample_rate)
        message = detector.get_detection(window.shape[1] / sample_rate).message
        return message is not None and torch.equal(self.encode_messages([message], MESSAGE_BITS, None)[0], pattern)


def create_keyless_embedder(codec: Codec, model: KeylessModel) -> LatentEmbedder:
    """Pair `model` with `codec`, so that saving it writes a checkpoint that `KeylessBackend` can load."""
    codec_name = next(name for name, codec_class in CODECS.items() if type(codec) is codec_class)
    checkpoint_config = {"backend": model.method, "codec_name": codec_name, "codec_config": asdict(codec.config)}
    return LatentEmbedder(codec, model, checkpoint_config, keyed=False)
