"""NeuMark's recipe: six losses, discriminators, and a pool of distortions."""

import math
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from latentmark.losses.spectral import compute_mel_loss
from latentmark.losses.stft import STFTResolution
from latentmark.models.keyless import WINDOW_SECONDS, compute_speech_mask
from latentmark.models.neumark import NeuMark, NeuMarkConfig
from latentmark.training.augmentation import CODEC_ROUND_TRIP
from latentmark.training.discriminators import DiscriminatorEnsemble
from latentmark.training.inputs import RecipeInputs
from latentmark.training.keyless import (
    EncodedBatch,
    KeylessRecipe,
    KeylessRecipeConfig,
    WatermarkedBatch,
    compute_bit_accuracy,
    compute_weighted_sum,
)
from latentmark.training.recipe import WARMUP_STEPS, DeviceContext, Metrics
from latentmark.training.replay_buffer import ReplayBuffer, concatenate_batches

QUALITY_LOSS_WEIGHTS = {"adversarial": 1, "features": 2, "mel": 2, "cosine": 2}
EXTRACTION_LOSS_WEIGHTS = {"message": 10, "presence": 1}
MEL_RESOLUTION_WEIGHTS = {
    STFTResolution(1024, 240): 1.25,
    STFTResolution(512, 120): 0.25,
    STFTResolution(256, 60): 0.25,
    STFTResolution(128, 30): 0.25,
}
ADAM_BETAS = (0.9, 0.99)

SIGNAL_ATTACKS = "bandpass echo white highpass lowpass pink resample smooth fast boost duck".split()
CODEC_ATTACKS = ("encodec:3", "encodec:6", "encodec:12")
MASKING_ATTACKS = ("dropout:0.2", "replace:0.2")  # a fifth of the samples are zeroed, or replaced by the original's

POSITIVE_FEATURE_CAPACITY = 3000
NEGATIVE_FEATURE_CAPACITY = 1500
REPLAY_NOISE_STD = 0.4  # along each whitened principal axis


class QualityReference(StrEnum):
    """The audio with which the quality losses compare the watermarked audio."""

    RECONSTRUCTION = "reconstruction"  # the paper's R-R
    ORIGINAL = "original"  # R-O


class Positives(NamedTuple):
    """The extractor's watermarked examples."""

    features: Tensor  # (batch_size, latent_dim, num_frames)
    speech_mask: Tensor  # (batch_size, num_frames)
    bits: Tensor  # (batch_size, MESSAGE_BITS)


class Negatives(NamedTuple):
    """The extractor's unwatermarked examples, with the shapes of `Positives`."""

    features: Tensor
    speech_mask: Tensor


Examples = TypeVar("Examples", Positives, Negatives)


def _create_paper_distortion_weights() -> dict[str, float]:
    return {"none": 10} | dict.fromkeys([*SIGNAL_ATTACKS, *CODEC_ATTACKS], 1) | dict.fromkeys(MASKING_ATTACKS, 2.5)


@dataclass(frozen=True, kw_only=True)
class NeuMarkRecipeConfig(KeylessRecipeConfig):
    """The defaults are the paper's.

    Attributes:
        quality_reference: The target of the mel and discriminator losses.
        discriminator_width: The number of channels in each discriminator's first layer.
        discriminator_seconds: The duration of the random segment of each clip that the discriminators receive.
        num_negative_clips: Unwatermarked clips per step. None is a whole batch.
        num_replayed_features: Watermarked clips' features from earlier steps, which train only the extractor. Half as
            many unwatermarked ones are added too.
    """

    model: NeuMarkConfig = field(default_factory=NeuMarkConfig)
    default_num_steps: int = 150_000
    batch_size: int = 32
    learning_rate: float = 5e-5
    distortion_weights: dict[str, float] = field(default_factory=_create_paper_distortion_weights)
    quality_reference: QualityReference = QualityReference.RECONSTRUCTION
    discriminator_width: int = 32
    discriminator_seconds: float = WINDOW_SECONDS
    num_negative_clips: int | None = None
    num_replayed_features: int = 0


PAPER_PRESET = NeuMarkRecipeConfig()
SMALL_PRESET = NeuMarkRecipeConfig(
    model=NeuMarkConfig(
        num_calibration_clips=1499, embedder_width=128, embedder_layers=1, extractor_width=192, extractor_layers=2
    ),
    default_num_steps=3000,
    batch_size=4,
    learning_rate=2e-3,
    distortion_weights={
        "none": 2,
        "white": 1,
        "pink": 1,
        "bandpass": 1,
        "highpass": 2,
        "lowpass": 1,
        "smooth": 1.5,
        "resample:8000": 0.5,
        "echo": 1.5,
        "fast": 0.5,
        CODEC_ROUND_TRIP: 1,
        **dict.fromkeys(MASKING_ATTACKS, 0.25),
    },
    clip_seconds=1.44,
    num_validation_clips=12,
    num_pca_clips=160,
    mean_new_clips=0.5,
    num_replayed_clips=2,
    num_replayed_features=24,
    muon_learning_rate=0.003,
    jitter_attack="resample:16000+gain:-3..3",
    shift_probability=0.4,
    disturbance_limits=(1.7, 1.38),
    discriminator_width=2,
    discriminator_seconds=0.16,
    num_negative_clips=1,
)


class NeuMarkRecipe(KeylessRecipe):
    """The embedder, the extractor and the discriminators are all updated in each step, from one backward pass."""

    model_class = NeuMark
    disturbance_weight = 4.0
    model: NeuMark
    config: NeuMarkRecipeConfig

    def __init__(self, config: NeuMarkRecipeConfig, inputs: RecipeInputs, device_context: DeviceContext) -> None:
        super().__init__(config, inputs, device_context)
        self.discriminators = DiscriminatorEnsemble(config.discriminator_width)
        self.positive_feature_buffer = ReplayBuffer(POSITIVE_FEATURE_CAPACITY)
        self.negative_feature_buffer = ReplayBuffer(NEGATIVE_FEATURE_CAPACITY)

    @property
    def embedder_parameters(self) -> list[nn.Parameter]:
        return list(self.model.embedder.parameters())

    def fit_pca(self, encoded: EncodedBatch) -> None:
        super().fit_pca(encoded)
        features = torch.cat([self.compute_features(audio) for audio in encoded.original.split(self.local_batch_size)])
        self.model.feature_pca.fit(features.mT.flatten(0, 1))

    def create_adam(self, parameter_groups: list[list[nn.Parameter]]) -> torch.optim.Optimizer:
        groups = [*parameter_groups, list(self.discriminators.parameters())]
        return torch.optim.Adam([{"params": group} for group in groups], self.config.learning_rate, ADAM_BETAS)

    def compute_learning_rate_factor(self, global_step: int, num_steps: int) -> float:
        """Return a linear warmup, then a cosine decay."""
        warmup = (global_step + 1) / WARMUP_STEPS
        return min(warmup, (1 + math.cos(math.pi * global_step / num_steps)) / 2)

    def compute_features(self, audio: Tensor) -> Tensor:
        with self.device_context.autocast():
            return self.model.compute_features(self.codec, audio)

    def forward(self, rng: np.random.Generator, progress: float) -> tuple[Tensor, Metrics]:
        encoded = self.sample_training_batch(rng)
        watermarked = self.embed_random_bits(encoded, rng)
        batch_size = len(watermarked.bits)
        positives, negatives = self._create_extractor_examples(encoded, watermarked, rng)
        metrics = self._compute_extraction_metrics(positives, negatives, batch_size, rng)
        # The scale keeps the embedder's gradient as it would be with no replay.
        extraction_loss = compute_weighted_sum(metrics, EXTRACTION_LOSS_WEIGHTS) * len(positives.bits) / batch_size

        metrics |= self._compute_quality_losses(encoded, watermarked, rng)
        quality_loss, constraint_metrics = self.apply_distortion_constraint(
            compute_weighted_sum(metrics, QUALITY_LOSS_WEIGHTS), encoded.reconstruction, watermarked.audio, progress
        )
        return extraction_loss + quality_loss + metrics["discriminator"], metrics | constraint_metrics

    def _create_extractor_examples(
        self, encoded: EncodedBatch, watermarked: WatermarkedBatch, rng: np.random.Generator
    ) -> tuple[Positives, Negatives]:
        """Distort the clips and compute their features. In each result, replayed examples follow the current ones."""
        config = self.config
        batch_size = len(watermarked.bits)
        # The paper samples one distortion per batch. A batch that is mostly replayed is too small for that.
        if config.num_replayed_clips:
            distortions = self.sample_distortions(rng, batch_size)
        else:
            distortions = self.sample_distortions(rng, 1) * batch_size
        speech_mask = compute_speech_mask(encoded.original, self.codec.hop_length)
        distorted = self.distortion_layer(watermarked.audio, encoded.original, distortions, rng)
        positives = Positives(self.compute_features(distorted), speech_mask, watermarked.bits)

        with torch.no_grad():
            negative_rows = slice(config.num_negative_clips)
            audio = (encoded.original if rng.random() < 0.5 else encoded.reconstruction)[negative_rows]
            distorted = self.distortion_layer(audio, audio, distortions[negative_rows], rng, config.shift_probability)
            negatives = Negatives(self.compute_features(distorted), speech_mask[negative_rows])

        if config.num_replayed_clips:
            replayed = self.replay_clips(encoded, watermarked, config.distortion_weights, rng)
            replayed_mask = compute_speech_mask(replayed.original, self.codec.hop_length)
            replayed_positives = Positives(replayed.features, replayed_mask, replayed.bits)
            positives = Positives(*concatenate_batches(positives, replayed_positives))
        if count := config.num_replayed_features:
            positives = self._append_replay_features(positives, self.positive_feature_buffer, count, rng)
            negatives = self._append_replay_features(negatives, self.negative_feature_buffer, count // 2, rng)
        return positives, negatives

    def _append_replay_features(
        self, examples: Examples, replay_buffer: ReplayBuffer, count: int, rng: np.random.Generator
    ) -> Examples:
        """Store `examples`, and append `count` from `replay_buffer`, with noise that prevents memorization."""
        replay_buffer.add_batch(examples.features.bfloat16(), *examples[1:])
        features, *targets = replay_buffer.sample_batch(rng, count, self.device_context.device)
        whitened_noise = examples.speech_mask.new_tensor(rng.standard_normal(features.mT.shape, np.float32))
        feature_pca = self.model.feature_pca
        noise = feature_pca.unproject(REPLAY_NOISE_STD * whitened_noise * feature_pca.stds)
        return type(examples)(*concatenate_batches(examples, [features + noise, *targets]))

    def _compute_extraction_metrics(
        self, positives: Positives, negatives: Negatives, num_current_clips: int, rng: np.random.Generator
    ) -> Metrics:
        """Return the message and presence losses, and the bit accuracy of the first `num_current_clips` positives."""
        num_positives = len(positives.bits)
        features = torch.cat([positives.features, negatives.features])
        speech_mask = torch.cat([positives.speech_mask, negatives.speech_mask])
        labels = torch.cat([torch.ones_like(positives.speech_mask), torch.zeros_like(negatives.speech_mask)])
        if self.config.num_replayed_features:
            _splice_examples([features, speech_mask, labels], num_positives, rng)
        with self.device_context.autocast():
            bit_logits, presence_logits = self.model.extract(features)
        message_loss = F.binary_cross_entropy_with_logits(bit_logits[:num_positives], positives.bits)
        presence_loss = F.binary_cross_entropy_with_logits(presence_logits, labels, speech_mask, reduction="sum")
        return {
            "message": message_loss,
            "presence": presence_loss / (speech_mask.sum() + 1e-6),
            "accuracy": compute_bit_accuracy(bit_logits[:num_current_clips], positives.bits[:num_current_clips]),
        }

    def _compute_quality_losses(
        self, encoded: EncodedBatch, watermarked: WatermarkedBatch, rng: np.random.Generator
    ) -> Metrics:
        """Return the losses of QUALITY_LOSS_WEIGHTS, and the discriminators' own."""
        uses_original = self.config.quality_reference == QualityReference.ORIGINAL
        reference = encoded.original if uses_original else encoded.reconstruction
        num_samples = watermarked.audio.shape[1]
        segment_length = min(round(self.config.discriminator_seconds * self.codec.sample_rate), num_samples)
        start_sample = int(rng.integers(num_samples - segment_length + 1))
        segment = slice(start_sample, start_sample + segment_length)
        with self.device_context.autocast():
            gan_losses = self.discriminators.compute_losses(reference[:, segment], watermarked.audio[:, segment])
        watermarked_latents = encoded.latents + watermarked.latent_offset
        return gan_losses | {
            "mel": compute_mel_loss(reference, watermarked.audio, self.codec.sample_rate, MEL_RESOLUTION_WEIGHTS),
            "cosine": 1 - F.cosine_similarity(encoded.latents.flatten(1), watermarked_latents.flatten(1)).mean(),
        }


def _splice_examples(tensors: list[Tensor], num_positives: int, rng: np.random.Generator) -> None:
    """In place, swap the first or last third of the frames between half of the negatives and as many positives.

    Each tensor has the shape (num_positives + num_negatives, ..., num_frames).
    """
    num_pairs = (len(tensors[0]) - num_positives) // 2
    num_swapped_frames = tensors[0].shape[-1] // 3
    frames = slice(num_swapped_frames) if rng.random() < 0.5 else slice(-num_swapped_frames, None)
    rows = torch.cat([torch.arange(num_positives - num_pairs, num_positives), torch.arange(-num_pairs, 0)])
    for tensor in tensors:
        tensor[rows, ..., frames] = tensor[rows.roll(num_pairs), ..., frames]
