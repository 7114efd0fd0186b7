"""Kyutai's Mimi, through transformers."""

from pathlib import Path

import torch
from torch import Tensor, nn

from latentmark.codecs.base import Codec, Encoded
from latentmark.codecs.causal_conv import replace_cpu_convolutions
from latentmark.codecs.loading import HubRepository, copy_transformers_model, load_transformers_model

# Both count the decoder transformer's frames, of which there are 25 per second.
DECODER_CHUNK_FRAMES = 250
DECODER_CONTEXT_FRAMES = 8  # covers the receptive field of the decoder's convolutions


class Mimi(Codec):
    repository = HubRepository("Mimi", "kyutai/mimi", "89091b3e466eb6a9d11e537bf26b144f194978f7")

    def encode(self, audio: Tensor, num_codebooks: int = 1) -> Encoded:
        """Project the encoder's output to the decoder's input space, bypassing only the acoustic quantizer.

        The semantic quantizer has a single codebook, so the decoder never saw a vector between two of its entries.
        """
        features = self.extract_features(audio)
        codes = self.model.quantizer.encode(features, num_codebooks).transpose(0, 1)
        semantic_latents = self.dequantize(codes[:, :1])
        acoustic_latents = self._acoustic_rvq.output_proj(self._acoustic_rvq.input_proj(features))
        return Encoded(semantic_latents + acoustic_latents, codes)

    def extract_features(self, audio: Tensor) -> Tensor:
        return self.model.encoder(audio[:, None]).latents

    def get_rvq_embeddings(self, codes: Tensor) -> Tensor:
        stages = [(rvq, layer) for rvq in (self._semantic_rvq, self._acoustic_rvq) for layer in rvq.layers]
        embeddings = [
            rvq.output_proj.weight[..., 0] @ layer.decode(layer_codes)
            for (rvq, layer), layer_codes in zip(stages, codes.unbind(1), strict=False)
        ]
        return torch.stack(embeddings, dim=1)

    def dequantize(self, codes: Tensor) -> Tensor:
        return self.model.quantizer.decode(codes)

    def decode(self, latents: Tensor) -> Tensor:
        """Decode in chunks. The result is that of one call to the library, whose attention mask is quadratic."""
        decoder = self.model.decoder
        upsampled = decoder.upsample(latents).mT
        use_cache = upsampled.shape[1] > DECODER_CHUNK_FRAMES
        cache = None
        context = upsampled[:, :0]
        audio_chunks = []
        for chunk in upsampled.split(DECODER_CHUNK_FRAMES, dim=1):
            transformer_output = decoder.decoder_transformer(chunk, cache=cache, use_cache=use_cache)
            cache = transformer_output.cache
            hidden = torch.cat([context, transformer_output.last_hidden_state], dim=1)
            audio = decoder.decoder_seanet(hidden.mT)[:, 0]
            samples_per_frame = audio.shape[1] // hidden.shape[1]
            audio_chunks.append(audio[:, context.shape[1] * samples_per_frame :])
            context = hidden[:, -DECODER_CONTEXT_FRAMES:]
        return torch.cat(audio_chunks, dim=1)

    def _load_model(self, directory: Path) -> nn.Module:
        return load_transformers_model("MimiModel", directory)

    def _copy_model(self, model: nn.Module) -> nn.Module | None:
        return copy_transformers_model("MimiModel", model)

    def _configure(self) -> None:
        replace_cpu_convolutions(self.model)
        config = self.model.config
        self.sample_rate = config.sampling_rate
        self.hop_length = round(config.sampling_rate / config.frame_rate)
        self.latent_dim = config.hidden_size
        self.num_codebooks = config.num_quantizers
        self.codebook_size = config.codebook_size
        self._semantic_rvq = self.model.quantizer.semantic_residual_vector_quantizer
        self._acoustic_rvq = self.model.quantizer.acoustic_residual_vector_quantizer
