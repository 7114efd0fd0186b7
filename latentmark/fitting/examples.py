"""Draws the augmented speech clips, and their encodings, on which a head is trained."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from latentmark import samples
from latentmark.codecs.base import Encoded
from latentmark.embedding.latent import LatentEmbedder
from latentmark.media.dataset import RandomCropDataset
from latentmark.utils.torch_context import autocast_bfloat16

CLIP_SECONDS = 1.6
SPEED_RANGE = (0.85, 1.2)
RMS_RANGE = (0.03, 0.1)
STD_EPSILON = 1e-6
NOISE_PROBABILITY = 0.5  # recordings have a noise floor, and synthetic speech has none
NOISE_SNR_RANGE_DB = (30, 55)
QUANTIZATION_PROBABILITY = 0.25  # these examples stand for a TTS model's tokens, which have few codebooks
NUM_TTS_CODEBOOKS = 8


@dataclass(frozen=True)
class Example:
    """One encoded clip, and its unwatermarked reconstruction of shape (1, num_samples)."""

    encoded: Encoded
    reference: Tensor


class ExampleSampler:
    """Draws from the media files in `data_paths`, or from the bundled speech if there are none."""

    def __init__(
        self, embedder: LatentEmbedder, data_paths: Sequence[Path], rng: np.random.Generator, *, bf16: bool
    ) -> None:
        self._embedder = embedder
        self._dataset = RandomCropDataset(data_paths or [samples.FITTING], embedder.codec.sample_rate)
        self._rng = rng
        self._bf16 = bf16

    def draw_clip(self) -> Tensor:
        """Return audio of shape (1, num_samples) on the codec's device, at a random speed and level."""
        codec = self._embedder.codec
        speed = self._rng.uniform(*SPEED_RANGE)
        audio = self._dataset.sample_crop(self._rng, round(CLIP_SECONDS * codec.sample_rate), speed)[None]
        audio = audio / (audio.std() + STD_EPSILON)
        if self._rng.random() < NOISE_PROBABILITY:
            snr_db = self._rng.uniform(*NOISE_SNR_RANGE_DB)
            audio = audio + 10 ** (-snr_db / 20) * draw_noise_like(audio, self._rng)
        return (audio * self._rng.uniform(*RMS_RANGE)).to(codec.device)

    @torch.no_grad()
    def draw_example(self) -> Example:
        codec = self._embedder.codec
        audio = self.draw_clip()
        with autocast_bfloat16(codec.device, enabled=self._bf16):
            if self._rng.random() < QUANTIZATION_PROBABILITY:
                codes = codec.encode(codec.pad_to_frames(audio), min(codec.num_codebooks, NUM_TTS_CODEBOOKS)).codes
                encoded = self._embedder.dequantize(codes)
            else:
                encoded = self._embedder.encode(audio)
            latents = encoded.latents.float()
            return Example(Encoded(latents, encoded.codes), codec.decode(latents).float())


def draw_noise_like(audio: Tensor, rng: np.random.Generator) -> Tensor:
    """Return unit-variance Gaussian noise with the shape, dtype and device of `audio`."""
    return audio.new_tensor(rng.standard_normal(audio.shape, np.float32))
