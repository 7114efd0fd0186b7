"""The Descript Audio Codec, through transformers."""

import math
from pathlib import Path

import torch
from torch import Tensor, nn

from latentmark.audio.resample import pad_or_trim
from latentmark.codecs.base import Codec, Encoded
from latentmark.codecs.loading import HubRepository, load_transformers_model


class Dac(Codec):
    """The architecture. Its subclasses differ only in their published weights."""

    def encode(self, audio: Tensor, num_codebooks: int = 1) -> Encoded:
        latents = self.model.encoder(audio[:, None])
        _, codes, *_ = self.model.quantizer(latents, num_codebooks)
        return Encoded(latents, codes)

    def get_rvq_embeddings(self, codes: Tensor) -> Tensor:
        stages = zip(self.model.quantizer.quantizers, codes.unbind(1), strict=False)
        embeddings = [quantizer.out_proj(quantizer.codebook(stage_codes).mT) for quantizer, stage_codes in stages]
        return torch.stack(embeddings, dim=1)

    def decode(self, latents: Tensor) -> Tensor:
        audio = self.model.decoder(latents)[:, 0]  # a few samples shorter than the frames
        return pad_or_trim(audio, self.hop_length * latents.shape[2])

    def _load_model(self, directory: Path) -> nn.Module:
        return load_transformers_model("DacModel", directory)

    def _configure(self) -> None:
        config = self.model.config
        self.sample_rate = config.sampling_rate
        self.hop_length = math.prod(config.downsampling_ratios)
        self.latent_dim = config.hidden_size
        self.num_codebooks = config.n_codebooks
        self.codebook_size = config.codebook_size


class Dac16(Dac):
    repository = HubRepository("DAC", "descript/dac_16khz", "7c2fc5e759f1f501aefc6e7a0265cc57f5d17ba7")


class Dac24(Dac):
    repository = HubRepository("DAC", "descript/dac_24khz", "6ba020b5ba7d9d8076fb90db7e67f27e31980f6e")
