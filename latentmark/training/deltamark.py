"""DeltaMark's recipe: five losses, a curriculum of four stages, and a detection head that is trained afterwards."""

import copy
import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from latentmark.losses.spectral import compute_loudness_loss, compute_masked_stft_loss, compute_mel_loss
from latentmark.losses.stft import STFTResolution
from latentmark.models.deltamark import DeltaMark, DeltaMarkConfig
from latentmark.models.keyless import WINDOW_SECONDS
from latentmark.training.augmentation import CODEC_CYCLE, STFT_BATCH_SIZE, sample_by_weight
from latentmark.training.inputs import RecipeInputs
from latentmark.training.keyless import (
    EncodedBatch,
    KeylessRecipe,
    KeylessRecipeConfig,
    WatermarkedBatch,
    compute_bit_accuracy,
    compute_weighted_sum,
)
from latentmark.training.recipe import DeviceContext, Metrics

QUALITY_LOSS_WEIGHTS = {"energy": 0.5, "mel": 0.5, "loudness": 0.005, "masking": 0.5}  # the message loss has weight 1
MEL_RESOLUTION_WEIGHTS = {STFTResolution(1024, 256): 1.0}
MASKING_RESOLUTIONS = (STFTResolution(2048, 512), STFTResolution(1024, 256), STFTResolution(256, 64))
PAPER_ATTACKS = (
    "none",
    "noise:15..40",
    "pink:0.005..0.03",
    "lowpass:3500..8000",
    "highpass:100..600",
    "bandpass",
    "echo",
    "resample:8000..32000",
    "smooth",
    "gain",
    "clip:0.3..0.9",
    "dropout:0..0.02",
)
CHANCE_BIT_ERROR_RATE = 0.5

HEAD_EPOCHS = 10
HEAD_BATCH_SIZE = 32
HEAD_LEARNING_RATE = 3e-3


@dataclass(frozen=True)
class Stage:
    """A stage of the curriculum.

    Attributes:
        uses_distortions: Whether its clips are distorted.
        quality_weight: Scales the four quality losses, unless a Lagrange multiplier does.
        learning_rate_factor: Scales the learning rate.
        target_accuracy: The validation bit accuracy that ends the stage. It is the mean over all distortions if the
            stage uses them, and otherwise that of undistorted clips.
    """

    name: str
    uses_distortions: bool
    quality_weight: float
    learning_rate_factor: float
    target_accuracy: float


STAGES = (
    Stage("bootstrap", uses_distortions=False, quality_weight=0.0, learning_rate_factor=1.0, target_accuracy=0.7),
    Stage("generalization", uses_distortions=False, quality_weight=0.3, learning_rate_factor=1.0, target_accuracy=0.9),
    Stage("robustness", uses_distortions=True, quality_weight=0.3, learning_rate_factor=1.0, target_accuracy=0.92),
    Stage("refinement", uses_distortions=True, quality_weight=1.0, learning_rate_factor=0.5, target_accuracy=math.inf),
)


@dataclass(frozen=True, kw_only=True)
class DeltaMarkRecipeConfig(KeylessRecipeConfig):
    """The defaults are the paper's.

    Attributes:
        max_validations_without_improvement: The early stopping criterion of the last stage. None runs every step.
        num_head_clips: Clips for training the detection head. Each is used with and without a watermark.
    """

    model: DeltaMarkConfig = field(default_factory=DeltaMarkConfig)
    default_num_steps: int = 125_000  # 500 epochs of 16,000 clips
    batch_size: int = 64
    learning_rate: float = 1e-3
    distortion_weights: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys([*PAPER_ATTACKS, CODEC_CYCLE], 1.0)
    )
    max_validations_without_improvement: int | None = 20
    num_head_clips: int = 16_000


def _create_small_distortion_weights() -> dict[str, float]:
    # The log-mel features are invariant to level, so the telephone band replaces `gain`.
    attacks = ["resample:8000" if attack == "gain" else attack for attack in PAPER_ATTACKS]
    return dict.fromkeys([*attacks, "white:0..0.002", "fast", CODEC_CYCLE], 1.0) | {"resample:8000": 2.0}


PAPER_PRESET = DeltaMarkRecipeConfig()
SMALL_PRESET = DeltaMarkRecipeConfig(
    model=DeltaMarkConfig(
        rank=256,
        num_calibration_clips=1999,
        mlp_width=128,
        num_knots=3,
        period_ms=240,
        initial_alpha=0.9,
        use_log_mel=True,
        stage_widths=[96, 128, 128, 160],
        stage_strides=[2, 1, 2, 1],
        blocks_per_stage=1,
        kernel_size=5,
    ),
    default_num_steps=4100,
    batch_size=4,
    distortion_weights=_create_small_distortion_weights(),
    clip_seconds=1.44,
    num_validation_clips=16,
    num_pca_clips=120,
    mean_new_clips=0.5,
    num_replayed_clips=28,
    muon_learning_rate=0.005,
    jitter_attack="crop:0..0.24",
    disturbance_limits=(1.7, 1.33),
    max_validations_without_improvement=None,
    num_head_clips=600,
)


class DeltaMarkRecipe(KeylessRecipe):
    """Validation drives the curriculum, the sampling weights of the distortions, and early stopping.

    Attributes:
        bit_error_rates: Shape (num_distortions,), from the last validation.
        best_model: The weights with the lowest validation loss in the last stage.
    """

    model_class = DeltaMark
    disturbance_weight = 0.6
    model: DeltaMark
    config: DeltaMarkRecipeConfig
    stage_index: Tensor
    bit_error_rates: Tensor
    best_loss: Tensor
    validations_without_improvement: Tensor

    def __init__(self, config: DeltaMarkRecipeConfig, inputs: RecipeInputs, device_context: DeviceContext) -> None:
        super().__init__(config, inputs, device_context)
        self.model.presence_head.requires_grad_(False)
        self.best_model = copy.deepcopy(self.model).requires_grad_(False)
        self.register_buffer("stage_index", torch.tensor(0))
        self.register_buffer("bit_error_rates", torch.full((len(config.distortion_weights),), CHANCE_BIT_ERROR_RATE))
        self.register_buffer("best_loss", torch.tensor(math.inf))
        self.register_buffer("validations_without_improvement", torch.tensor(0))

    @property
    def stage(self) -> Stage:
        return STAGES[self.stage_index]

    @property
    def embedder_parameters(self) -> list[nn.Parameter]:
        return [*self.model.mlp.parameters(), self.model.log_alpha]

    @property
    def uses_early_stopping(self) -> bool:
        return self.config.max_validations_without_improvement is not None

    @property
    def should_stop(self) -> bool:
        limit = self.config.max_validations_without_improvement
        return limit is not None and int(self.validations_without_improvement) >= limit

    @property
    def adaptive_distortion_weights(self) -> dict[str, float]:
        """About half of the draws follow the configured weights, and half are weighted by the bit error rate."""
        factors = (self.bit_error_rates + self.bit_error_rates.mean() + 1e-4).tolist()
        return {
            distortion: weight * factor
            for (distortion, weight), factor in zip(self.config.distortion_weights.items(), factors, strict=True)
        }

    def compute_learning_rate_factor(self, global_step: int, num_steps: int) -> float:
        if self.uses_early_stopping:  # the last step is unknown, so there is nothing to decay towards
            return self.stage.learning_rate_factor
        return self.stage.learning_rate_factor * super().compute_learning_rate_factor(global_step, num_steps)

    def compute_features(self, audio: Tensor) -> Tensor:
        return torch.cat([self.model.compute_features(self.codec, batch) for batch in audio.split(STFT_BATCH_SIZE)])

    def forward(self, rng: np.random.Generator, progress: float) -> tuple[Tensor, Metrics]:
        encoded = self.sample_training_batch(rng)
        watermarked = self.embed_random_bits(encoded, rng)
        batch_size = len(watermarked.bits)
        distortion_weights = self.adaptive_distortion_weights if self.stage.uses_distortions else {"none": 1.0}
        distortions = sample_by_weight(distortion_weights, rng, batch_size)
        features = self.compute_features(self.distortion_layer(watermarked.audio, watermarked.audio, distortions, rng))
        target_bits = watermarked.bits
        if self.config.num_replayed_clips:
            replayed = self.replay_clips(encoded, watermarked, distortion_weights, rng)
            features = torch.cat([features, replayed.features])
            target_bits = torch.cat([target_bits, replayed.bits])
        with self.device_context.autocast():
            bit_logits = self.model.extract(features).bit_logits
        # Dividing by the number of current bits keeps the embedder's gradient as it would be with no replay.
        message_loss = F.binary_cross_entropy_with_logits(bit_logits, target_bits, reduction="sum")
        message_loss = message_loss / watermarked.bits.numel()

        quality_losses = self._compute_quality_losses(encoded, watermarked)
        quality_loss, constraint_metrics = self.apply_distortion_constraint(
            compute_weighted_sum(quality_losses, QUALITY_LOSS_WEIGHTS),
            encoded.reconstruction,
            watermarked.audio,
            progress,
        )
        quality_weight = 1.0 if self.config.disturbance_limits else self.stage.quality_weight
        metrics = {
            "message": message_loss * batch_size / len(target_bits),
            "accuracy": compute_bit_accuracy(bit_logits[:batch_size], watermarked.bits),
            "alpha": self.model.log_alpha.exp(),
            "stage": self.stage_index,
        }
        return message_loss + quality_weight * quality_loss, constraint_metrics | metrics | quality_losses

    def score_validation_batch(
        self, encoded: EncodedBatch, watermarked: WatermarkedBatch, bit_logits: Tensor
    ) -> Metrics:
        message_loss = F.binary_cross_entropy_with_logits(bit_logits, watermarked.bits.expand_as(bit_logits))
        quality_loss = compute_weighted_sum(self._compute_quality_losses(encoded, watermarked), QUALITY_LOSS_WEIGHTS)
        return super().score_validation_batch(encoded, watermarked, bit_logits) | {"loss": message_loss + quality_loss}

    def on_validation_end(self, metrics: Metrics) -> None:
        super().on_validation_end(metrics)
        accuracies = torch.stack([metrics[distortion] for distortion in self.config.distortion_weights])
        self.bit_error_rates.copy_(1 - accuracies)
        if self.stage is not STAGES[-1]:
            accuracy = accuracies.mean() if self.stage.uses_distortions else metrics["none"]
            if accuracy >= self.stage.target_accuracy:
                self.stage_index += 1
        elif metrics["loss"] < self.best_loss:
            self.best_model.load_state_dict(self.model.state_dict())
            self.best_loss.copy_(metrics["loss"])
            self.validations_without_improvement.zero_()
        else:
            self.validations_without_improvement += 1

    def export_checkpoint(self, output_directory: Path, rng: np.random.Generator) -> None:
        if self.uses_early_stopping and self.best_loss.isfinite():
            self.model.load_state_dict(self.best_model.state_dict())
        self._train_detection_head(*self._collect_head_examples(rng))
        super().export_checkpoint(output_directory, rng)

    def _compute_quality_losses(self, encoded: EncodedBatch, watermarked: WatermarkedBatch) -> Metrics:
        reference = encoded.reconstruction
        sample_rate = self.codec.sample_rate
        return {
            "energy": (watermarked.latent_offset / self.model.latent_pca.rms_std).square().mean(),
            "mel": compute_mel_loss(reference, watermarked.audio, sample_rate, MEL_RESOLUTION_WEIGHTS),
            "loudness": compute_loudness_loss(reference, watermarked.audio, sample_rate),
            "masking": compute_masked_stft_loss(reference, watermarked.audio, MASKING_RESOLUTIONS),
        }

    @torch.no_grad()
    def _collect_head_examples(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Run the frozen extractor on distorted clips, of which half are watermarked.

        Returns:
            The pooled features, of shape (num_examples, width), and labels of shape (num_examples, 1).
        """
        pooled_features = []
        labels = []
        for encoded in self.iter_encoded_batches(
            self.training_dataset, rng, self.config.num_head_clips, WINDOW_SECONDS, "pooling"
        ):
            watermarked = self.embed_random_bits(encoded, rng).audio
            examples = [(watermarked, 1.0), (encoded.original, 0.0), (watermarked, 1.0), (encoded.reconstruction, 0.0)]
            for audio, label in examples:
                distorted = self.distortion_layer(audio, audio, self.sample_distortions(rng, len(audio)), rng)
                pooled_features.append(self.model.pool_features(self.compute_features(distorted)))
                labels.append(audio.new_full((len(audio), 1), label))
        return torch.cat(pooled_features), torch.cat(labels)

    def _train_detection_head(self, pooled_features: Tensor, labels: Tensor) -> None:
        head = self.model.presence_head.requires_grad_(True)
        optimizer = torch.optim.AdamW(head.parameters(), HEAD_LEARNING_RATE)
        for _ in range(HEAD_EPOCHS):
            for indices in torch.randperm(len(labels), device=labels.device).split(HEAD_BATCH_SIZE):
                optimizer.zero_grad()
                F.binary_cross_entropy_with_logits(head(pooled_features[indices]), labels[indices]).backward()
                optimizer.step()
