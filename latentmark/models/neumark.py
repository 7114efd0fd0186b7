"""NeuMark: each RVQ embedding attends to a memory of the message, and the extractor reads the codec's features."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from latentmark.codecs.base import Codec, Encoded
from latentmark.codecs.config import CodecConfig
from latentmark.models.keyless import (
    MESSAGE_BITS,
    WINDOW_SECONDS,
    ExtractorOutput,
    KeylessConfig,
    KeylessModel,
    unpack_bits,
)
from latentmark.models.pca import PCA

BITS_PER_SYMBOL = 4
SYMBOLS_PER_MESSAGE = MESSAGE_BITS // BITS_PER_SYMBOL
ALPHABET_SIZE = 2**BITS_PER_SYMBOL


@dataclass(frozen=True)
class NeuMarkConfig(KeylessConfig):
    """The widths and depths of the two transformers. The defaults are those of the `paper` training preset."""

    embedder_width: int = 256
    embedder_layers: int = 4
    extractor_width: int = 512
    extractor_layers: int = 8


class NeuMarkEmbedder(nn.Module):
    """A transformer decoder whose memory has one vector for each message symbol. All codebooks share it."""

    def __init__(self, num_channels: int, width: int, num_layers: int) -> None:
        super().__init__()
        self.symbol_embeddings = _create_symbol_table(width)
        self.layers = _create_transformer_layers(nn.TransformerDecoderLayer, width, num_layers)
        self.input_projection = nn.Linear(num_channels, width)
        self.output_projection = nn.Linear(width, num_channels)

    def forward(self, embeddings: Tensor, bits: Tensor) -> Tensor:
        """Return a residual for each RVQ embedding, of the same shape.

        Args:
            embeddings: Shape (batch_size, num_codebooks, num_frames, num_channels).
            bits: Shape (batch_size, MESSAGE_BITS).
        """
        symbol_bits = bits.view(-1, SYMBOLS_PER_MESSAGE, 1, BITS_PER_SYMBOL)
        one_hot_symbols = (symbol_bits == _unpack_alphabet(bits.device)).all(3).float()
        memory = torch.einsum("bsv,svw->bsw", one_hot_symbols, self.symbol_embeddings)
        memory = memory.repeat_interleave(embeddings.shape[1], dim=0)

        hidden = self.input_projection(embeddings.flatten(0, 1))
        for layer in self.layers:
            hidden = layer(hidden, memory)
        return self.output_projection(hidden).view(embeddings.shape)


class NeuMarkExtractor(nn.Module):
    """A transformer encoder over the frames and one learned token for each message symbol."""

    def __init__(self, num_channels: int, width: int, num_layers: int) -> None:
        super().__init__()
        self.input_projection = nn.Linear(num_channels, width)
        self.symbol_tokens = nn.Parameter(torch.randn(SYMBOLS_PER_MESSAGE, width) / 10)
        self.layers = _create_transformer_layers(nn.TransformerEncoderLayer, width, num_layers)
        self.presence_classifier = nn.Linear(width, 1)
        self.symbol_weights = _create_symbol_table(width)
        self.symbol_biases = nn.Parameter(torch.zeros(SYMBOLS_PER_MESSAGE, ALPHABET_SIZE))

    def forward(self, features: Tensor) -> ExtractorOutput:
        """`features` has the shape (batch_size, num_frames, num_channels)."""
        hidden = torch.cat([self.symbol_tokens.expand(len(features), -1, -1), self.input_projection(features)], dim=1)
        for layer in self.layers:
            hidden = layer(hidden)
        width = hidden.shape[2]
        hidden = F.layer_norm(hidden, (width,))

        symbol_scores = torch.einsum("bsw,svw->bsv", hidden[:, :SYMBOLS_PER_MESSAGE], self.symbol_weights).float()
        bit_logits = _marginalize_to_bits(symbol_scores / width**0.5 + self.symbol_biases)
        presence_logits = self.presence_classifier(hidden[:, SYMBOLS_PER_MESSAGE:])[..., 0].float()
        return ExtractorOutput(bit_logits, presence_logits)


class NeuMark(KeylessModel):
    """Embeds in the quantized latents, and extracts from the output of the frozen codec's encoder."""

    method = "neumark"
    requires_codes = True
    needs_alignment = True
    config_class = NeuMarkConfig
    config: NeuMarkConfig

    def __init__(self, config: NeuMarkConfig, codec_config: CodecConfig) -> None:
        super().__init__(config, codec_config)
        latent_dim = codec_config.latent_dim
        self.max_chunk_frames = math.ceil(WINDOW_SECONDS * codec_config.sample_rate / codec_config.hop_length)
        self.feature_pca = PCA(latent_dim, rank=latent_dim)
        self.embedder = NeuMarkEmbedder(self.latent_pca.rank, config.embedder_width, config.embedder_layers)
        self.extractor = NeuMarkExtractor(latent_dim, config.extractor_width, config.extractor_layers)

    def encode(self, codec: Codec, audio: Tensor) -> Encoded:
        codes = codec.encode(audio, codec.num_codebooks).codes
        return Encoded(codec.dequantize(codes), codes)

    def compute_offset(
        self, pattern: Tensor, start_frame: int, num_frames: int, rvq_embeddings: Tensor | None = None
    ) -> Tensor:
        assert rvq_embeddings is not None
        pca = self.latent_pca
        normalized_embeddings = rvq_embeddings.mT @ pca.components.T / pca.rms_std
        residuals = self.embedder(normalized_embeddings, pattern.expand(len(rvq_embeddings), -1)).float()
        # The mean, unlike the sum, gives the same watermark strength for any number of codebooks.
        return pca.rms_std * pca.unproject(residuals.mean(1))

    def compute_features(self, codec: Codec, audio: Tensor) -> Tensor:
        return codec.extract_features(codec.pad_to_frames(audio * codec.compute_level_gain(audio))).float()

    def extract(self, features: Tensor) -> ExtractorOutput:
        return self.extractor(self.feature_pca.whiten(features))


def _unpack_alphabet(device: torch.device | None = None) -> Tensor:
    """Return the bits of every value of a symbol, with shape (ALPHABET_SIZE, BITS_PER_SYMBOL)."""
    return unpack_bits(torch.arange(ALPHABET_SIZE, device=device))[:, -BITS_PER_SYMBOL:]


def _marginalize_to_bits(symbol_logits: Tensor) -> Tensor:
    """Convert (batch_size, SYMBOLS_PER_MESSAGE, ALPHABET_SIZE) logits to (batch_size, MESSAGE_BITS) log-odds."""
    alphabet_bits = _unpack_alphabet(symbol_logits.device)
    log_mass_of_ones = (symbol_logits[..., None] + alphabet_bits.log()).logsumexp(2)
    log_mass_of_zeros = (symbol_logits[..., None] + (1 - alphabet_bits).log()).logsumexp(2)
    return (log_mass_of_ones - log_mass_of_zeros).flatten(1)


def _create_symbol_table(width: int) -> nn.Parameter:
    """Return a parameter of shape (SYMBOLS_PER_MESSAGE, ALPHABET_SIZE, width).

    It is initialized as a linear function of each value's bits, so that values with common bits share what they learn.
    """
    return nn.Parameter((_unpack_alphabet() - 0.5) @ torch.randn(SYMBOLS_PER_MESSAGE, BITS_PER_SYMBOL, width))


def _create_transformer_layers(layer_class: type[nn.Module], width: int, num_layers: int) -> nn.ModuleList:
    return nn.ModuleList(
        layer_class(
            width, nhead=1, dim_feedforward=2 * width, dropout=0.0, activation="gelu", batch_first=True, norm_first=True
        )
        for _ in range(num_layers)
    )
