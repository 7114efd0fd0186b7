"""WavTokenizer, through transformers."""

from pathlib import Path

import torch
from torch import Tensor, nn

from latentmark.codecs.base import Codec, Encoded
from latentmark.codecs.loading import HubRepository, load_transformers_model


class WavTokenizer(Codec):
    # The revision is not pinned, as no commit hash of this repository has been verified.
    repository = HubRepository("WavTokenizer", "swiss-ai/wavtokenizer-large-unify-40token", "main")

    def encode(self, audio: Tensor, num_codebooks: int = 1) -> Encoded:
        latents = self.model.encoder_model.encoder(audio[:, None])
        return Encoded(latents, self.model.encoder_model.quantizer.encode(latents)[:, None])

    def get_rvq_embeddings(self, codes: Tensor) -> Tensor:
        return self.model.encoder_model.quantizer.decode(codes[:, 0])[:, None]

    def decode(self, latents: Tensor) -> Tensor:
        bandwidth_id = torch.zeros(1, dtype=torch.long, device=latents.device)
        return self.model.head(self.model.backbone(latents, bandwidth_id))[:, 0]

    def _load_model(self, directory: Path) -> nn.Module:
        return load_transformers_model("WavTokenizerModel", directory)

    def _configure(self) -> None:
        self.sample_rate = self.model.config.sampling_rate
        self.hop_length = self.model.hop_length
        self.num_codebooks = 1
        self.codebook_size, self.latent_dim = self.model.encoder_model.quantizer.codebook.embed.shape
