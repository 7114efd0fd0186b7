"""Meta's EnCodec, through transformers or as a loaded model of the `encodec` package."""

import math
from pathlib import Path

from torch import nn

from latentmark.codecs.loading import (
    HubRepository,
    copy_package_model,
    copy_transformers_model,
    load_transformers_model,
)
from latentmark.codecs.seanet import SeanetCodec
from latentmark.errors import LatentmarkError


class Encodec(SeanetCodec):
    repository = HubRepository("EnCodec", "facebook/encodec_24khz", "c1dbe2ae3f1de713481a3b3e7c47f357092ee040")

    def _load_model(self, directory: Path) -> nn.Module:
        return load_transformers_model("EncodecModel", directory)

    def _copy_model(self, model: nn.Module) -> nn.Module | None:
        return copy_package_model("encodec.model.EncodecModel", model) or copy_transformers_model("EncodecModel", model)

    def _configure(self) -> None:
        config = getattr(self.model, "config", None)  # only the transformers model has one
        if config is None:
            super()._configure()
            is_supported = self.model.channels == 1
        else:
            self._quantizers = list(self.model.quantizer.layers)
            self.sample_rate = config.sampling_rate
            self.hop_length = math.prod(config.upsampling_ratios)
            self.latent_dim = config.hidden_size
            self.num_codebooks = len(self._quantizers)
            self.codebook_size = config.codebook_size
            is_supported = config.audio_channels == 1 and not config.normalize
        if not is_supported:
            raise LatentmarkError("only a mono EnCodec without input normalization is supported; use the 24 kHz model")
