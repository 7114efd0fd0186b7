"""The architecture that EnCodec and SpeechTokenizer share: a SEANet encoder and decoder around a plain RVQ."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from latentmark.codecs.base import Codec, Encoded


class SeanetCodec(Codec):
    """`_configure` reads the module layout of the `encodec` package, which `speechtokenizer` copied."""

    _quantizers: Sequence[Any]  # one vector quantizer for each codebook

    def encode(self, audio: Tensor, num_codebooks: int = 1) -> Encoded:
        latents = self.model.encoder(audio[:, None])
        residual = latents
        codes = []
        for quantizer in self._quantizers[:num_codebooks]:
            codes.append(quantizer.encode(residual))
            residual = residual - quantizer.decode(codes[-1])
        return Encoded(latents, torch.stack(codes, dim=1))

    def get_rvq_embeddings(self, codes: Tensor) -> Tensor:
        stages = zip(self._quantizers, codes.unbind(1), strict=False)
        return torch.stack([quantizer.decode(stage_codes) for quantizer, stage_codes in stages], dim=1)

    def decode(self, latents: Tensor) -> Tensor:
        return self.model.decoder(latents)[:, 0]

    def _configure(self) -> None:
        self._quantizers = list(self.model.quantizer.vq.layers)
        self.sample_rate = self.model.sample_rate
        self.hop_length = int(self.model.encoder.hop_length)
        self.num_codebooks = len(self._quantizers)
        self.codebook_size, self.latent_dim = self._quantizers[0].codebook.shape

    def _has_trained_codebooks(self) -> bool:
        """In both packages, `inited` is false until the k-means initialization at the start of training."""
        codebooks = [quantizer._codebook for quantizer in self._quantizers if hasattr(quantizer, "_codebook")]
        return all(codebook.inited for codebook in codebooks) and super()._has_trained_codebooks()
