"""What the DeltaMark and NeuMark recipes share: batches, replay, a distortion constraint, validation, calibration."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from latentmark.backends.keyless import create_keyless_embedder
from latentmark.losses.pesq import compute_pesq_disturbance
from latentmark.media.dataset import RandomCropDataset
from latentmark.models.keyless import CALIBRATED_SECONDS, MESSAGE_BITS, WINDOW_SECONDS, KeylessConfig, KeylessModel
from latentmark.training.augmentation import CODEC_CYCLE, CODEC_ROUND_TRIP, DistortionLayer, sample_by_weight
from latentmark.training.constraints import LagrangeMultiplier
from latentmark.training.inputs import RecipeInputs
from latentmark.training.recipe import DeviceContext, Metrics, Recipe, RecipeConfig, exclude_parameters
from latentmark.training.replay_buffer import ReplayBuffer, concatenate_batches

VALIDATION_FRACTION = 0.1  # of the files, held out for validation and calibration
REPLAY_CAPACITY = 400
MAX_START_FRAME = 10_000
MUON_WEIGHT_DECAY = 0.05
MUON_MOMENTUM = 0.9

ANNEALING_FRACTION = 0.6
INITIAL_LOG_MULTIPLIER = -1.5
MIN_LOG_MULTIPLIER = -7.0
MAX_LOG_MULTIPLIER = 3.0
MAX_CONSTRAINT_VIOLATION = 1.0


@dataclass(frozen=True, kw_only=True)
class KeylessRecipeConfig(RecipeConfig):
    """The attributes from `mean_new_clips` on depart from the papers, to make training on a CPU feasible.

    Attributes:
        model: The network's hyperparameters.
        batch_size: Clips per step, summed over the processes.
        distortion_weights: Sampling weights of attack chains, CODEC_CYCLE and CODEC_ROUND_TRIP.
        clip_seconds: The duration of a training clip.
        num_validation_clips: Summed over the processes.
        num_pca_clips: Clips on which the PCA of the latents is fitted.
        mean_new_clips: If set, only this many clips are encoded per step on average, and batches come from a cache.
        num_replayed_clips: Watermarked clips of earlier steps, which are distorted again and train only the extractor.
        muon_learning_rate: If set, Muon trains the extractor's weight matrices.
        jitter_attack: An attack chain that follows every distortion.
        shift_probability: The probability that a clip that trains only the extractor starts within a codec frame.
        disturbance_limits: If set, the initial and final limit of a constraint on the mean PESQ disturbance.
    """

    model: KeylessConfig
    batch_size: int
    distortion_weights: dict[str, float]
    clip_seconds: float = WINDOW_SECONDS
    num_validation_clips: int = 256
    num_pca_clips: int = 400
    mean_new_clips: float | None = None
    num_replayed_clips: int = 0
    muon_learning_rate: float | None = None
    jitter_attack: str = "none"
    shift_probability: float = 0.0
    disturbance_limits: tuple[float, float] | None = None


class EncodedBatch(NamedTuple):
    original: Tensor  # (batch_size, num_samples)
    reconstruction: Tensor  # the same shape: `latents`, decoded with no watermark
    latents: Tensor  # (batch_size, latent_dim, num_frames)
    codes: Tensor  # (batch_size, num_codebooks, num_frames)


class WatermarkedBatch(NamedTuple):
    bits: Tensor  # (batch_size, MESSAGE_BITS), of zeros and ones
    latent_offset: Tensor  # (batch_size, latent_dim, num_frames)
    audio: Tensor  # (batch_size, num_samples)


class ReplayedBatch(NamedTuple):
    features: Tensor  # the extractor's input
    original: Tensor  # (batch_size, num_samples)
    bits: Tensor  # (batch_size, MESSAGE_BITS)


class KeylessRecipe(Recipe):
    """Trains a `KeylessModel` around a frozen codec. All audio is at the codec's sample rate.

    Attributes:
        model_class: Constructed with `config.model` and the codec's config.
        disturbance_weight: The weight of the PESQ disturbance, relative to the paper's quality losses.
    """

    model_class: ClassVar[type[KeylessModel]]
    disturbance_weight: ClassVar[float]
    config: KeylessRecipeConfig

    def __init__(self, config: KeylessRecipeConfig, inputs: RecipeInputs, device_context: DeviceContext) -> None:
        super().__init__(config, inputs, device_context)
        self.codec = inputs.load_codec(device_context.device)
        self.identity["codec"] = self.codec.fingerprint
        self.model = self.model_class(config.model, self.codec.config)
        dataset = RandomCropDataset(inputs.data_directories, self.codec.sample_rate)
        self.training_dataset, self.validation_dataset = dataset.split(VALIDATION_FRACTION)
        self.distortion_layer = DistortionLayer(self.codec, device_context, config.jitter_attack)
        self.encoding_cache = ReplayBuffer(REPLAY_CAPACITY)
        self.replay_buffer = ReplayBuffer(REPLAY_CAPACITY)
        self.multiplier = LagrangeMultiplier(
            INITIAL_LOG_MULTIPLIER,
            min_log_value=MIN_LOG_MULTIPLIER,
            max_log_value=MAX_LOG_MULTIPLIER,
            max_violation=MAX_CONSTRAINT_VIOLATION,
        )
        self._validation_batches: list[EncodedBatch] = []

    @property
    @abstractmethod
    def embedder_parameters(self) -> list[nn.Parameter]:
        """The parameters that determine the latent offset. The model's other parameters are the extractor's."""

    @abstractmethod
    def compute_features(self, audio: Tensor) -> Tensor:
        """Return the extractor's input for (batch_size, num_samples) audio, at the precision that suits it."""

    @property
    def local_batch_size(self) -> int:
        return self.device_context.get_local_batch_size(self.config.batch_size)

    def on_train_start(self, rng: np.random.Generator) -> None:
        # Run each distortion once, so that a codec that cannot be loaded fails before training.
        for distortion in self.config.distortion_weights:
            clip = self.sample_clips(self.training_dataset, rng, num_clips=1, seconds=1)
            self.distortion_layer(clip, clip, [distortion], rng)
        batches = self.iter_encoded_batches(
            self.training_dataset, rng, self.config.num_pca_clips, self.config.clip_seconds, "fitting PCA"
        )
        encoded = EncodedBatch(*concatenate_batches(*batches))
        self.fit_pca(encoded)
        if self.config.mean_new_clips:
            self.encoding_cache.add_batch(*encoded)

    def fit_pca(self, encoded: EncodedBatch) -> None:
        self.model.latent_pca.fit(encoded.latents.mT.flatten(0, 1))

    def create_optimizers(self) -> list[torch.optim.Optimizer]:
        trainable_parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        extractor_parameters = exclude_parameters(trainable_parameters, self.embedder_parameters)
        if not self.config.muon_learning_rate:
            return [self.create_adam([self.embedder_parameters, extractor_parameters])]
        # Muon is for hidden layers. The output layers have at most MESSAGE_BITS rows.
        matrices = [
            parameter
            for parameter in extractor_parameters
            if parameter.ndim == 2 and min(parameter.shape) > MESSAGE_BITS
        ]
        return [
            self.create_adam([self.embedder_parameters, exclude_parameters(extractor_parameters, matrices)]),
            torch.optim.Muon(
                matrices, self.config.muon_learning_rate, weight_decay=MUON_WEIGHT_DECAY, momentum=MUON_MOMENTUM
            ),
        ]

    def create_adam(self, parameter_groups: list[list[nn.Parameter]]) -> torch.optim.Optimizer:
        """Return the paper's variant of Adam. The trainer clips the gradient of each group separately."""
        return torch.optim.AdamW([{"params": group} for group in parameter_groups], self.config.learning_rate)

    def sample_clips(
        self, dataset: RandomCropDataset, rng: np.random.Generator, num_clips: int, seconds: float
    ) -> Tensor:
        """Return (num_clips, num_samples) audio of whole codec frames, at a level that suits the codec."""
        num_frames = math.ceil(seconds * self.codec.sample_rate / self.codec.hop_length)
        clips = [dataset.sample_crop(rng, num_frames * self.codec.hop_length) for _ in range(num_clips)]
        audio = torch.stack(clips).to(self.device_context.device)
        return audio * self.codec.compute_level_gain(audio)

    @torch.no_grad()
    def sample_encoded_batch(
        self, dataset: RandomCropDataset, rng: np.random.Generator, num_clips: int, seconds: float
    ) -> EncodedBatch:
        audio = self.sample_clips(dataset, rng, num_clips, seconds)
        with self.device_context.autocast():
            latents, codes = self.model.encode(self.codec, audio)
            return EncodedBatch(audio, self.codec.decode(latents).float(), latents.float(), codes)

    def iter_encoded_batches(
        self, dataset: RandomCropDataset, rng: np.random.Generator, num_clips: int, seconds: float, description: str
    ) -> Iterator[EncodedBatch]:
        """Yield `num_clips` clips in batches of `local_batch_size`, with `description` on a progress bar."""
        for start in tqdm(range(0, num_clips, self.local_batch_size), description, disable=None, leave=False):
            yield self.sample_encoded_batch(dataset, rng, min(self.local_batch_size, num_clips - start), seconds)

    def sample_training_batch(self, rng: np.random.Generator) -> EncodedBatch:
        """Return this process's part of a step's batch."""
        seconds = self.config.clip_seconds
        if not self.config.mean_new_clips:
            return self.sample_encoded_batch(self.training_dataset, rng, self.local_batch_size, seconds)
        num_new_clips = int(self.config.mean_new_clips + rng.random())  # stochastic rounding
        if num_new_clips > 0:
            self.encoding_cache.add_batch(
                *self.sample_encoded_batch(self.training_dataset, rng, num_new_clips, seconds)
            )
        return EncodedBatch(*self.encoding_cache.sample_batch(rng, self.local_batch_size, self.device_context.device))

    def embed_random_bits(self, encoded: EncodedBatch, rng: np.random.Generator) -> WatermarkedBatch:
        batch_size, _, num_frames = encoded.latents.shape
        bits = encoded.latents.new_tensor(rng.integers(2, size=(batch_size, MESSAGE_BITS)))
        start_frame = 0 if self.config.clip_seconds == WINDOW_SECONDS else int(rng.integers(MAX_START_FRAME))
        with self.device_context.autocast():
            rvq_embeddings = self.codec.get_rvq_embeddings(encoded.codes) if self.model.requires_codes else None
            latent_offset = self.model.compute_offset(bits, start_frame, num_frames, rvq_embeddings).float()
            return WatermarkedBatch(bits, latent_offset, self.codec.decode(encoded.latents + latent_offset).float())

    def sample_distortions(self, rng: np.random.Generator, count: int) -> list[str]:
        return sample_by_weight(self.config.distortion_weights, rng, count)

    @torch.no_grad()
    def replay_clips(
        self,
        encoded: EncodedBatch,
        watermarked: WatermarkedBatch,
        distortion_weights: Mapping[str, float],
        rng: np.random.Generator,
    ) -> ReplayedBatch:
        """Store this step's clips. Return a sample of the replay buffer after new distortions, none by the codec."""
        self.replay_buffer.add_batch(watermarked.audio, encoded.original, watermarked.bits)
        num_clips = self.config.num_replayed_clips
        audio, original, bits = self.replay_buffer.sample_batch(rng, num_clips, self.device_context.device)
        attack_weights = {
            distortion: weight
            for distortion, weight in distortion_weights.items()
            if distortion not in (CODEC_CYCLE, CODEC_ROUND_TRIP)
        }
        distortions = sample_by_weight(attack_weights, rng, num_clips)
        distorted = self.distortion_layer(audio, original, distortions, rng, self.config.shift_probability)
        return ReplayedBatch(self.compute_features(distorted), original, bits)

    def apply_distortion_constraint(
        self, quality_loss: Tensor, reference: Tensor, watermarked: Tensor, progress: float
    ) -> tuple[Tensor, Metrics]:
        """Weight `quality_loss` by a Lagrange multiplier, and update the multiplier by dual ascent.

        The constraint is mean PESQ disturbance <= limit. The limit decays geometrically between
        `config.disturbance_limits` over the first ANNEALING_FRACTION of training.

        Args:
            quality_loss: Scalar.
            reference: Shape (batch_size, num_samples).
            watermarked: The same shape.
            progress: The fraction of the training steps completed.

        Returns:
            The scalar weighted loss, and the metrics to log.
        """
        if self.config.disturbance_limits is None:
            return quality_loss, {}
        initial_limit, final_limit = self.config.disturbance_limits
        limit = initial_limit * (final_limit / initial_limit) ** min(progress / ANNEALING_FRACTION, 1)
        disturbance = compute_pesq_disturbance(reference, watermarked, self.codec.sample_rate).mean()
        loss = self.multiplier.value * (quality_loss + self.disturbance_weight * disturbance)
        metrics = {"disturbance": disturbance, "log_multiplier": self.multiplier.log_value.clone()}
        self.multiplier.update(disturbance / limit)
        return loss, metrics

    def compute_validation_metrics(self, rng: np.random.Generator) -> Metrics:
        """Return the bit accuracy after each distortion, on the same held-out clips each time."""
        clip_rng, distortion_rng = rng.spawn(2)  # the clips are sampled only once, which must not affect later draws
        if not self._validation_batches:
            num_clips = self.device_context.get_local_batch_size(self.config.num_validation_clips)
            self._validation_batches = list(
                self.iter_encoded_batches(self.validation_dataset, clip_rng, num_clips, WINDOW_SECONDS, "encoding")
            )
        batch_metrics = []
        for encoded in self._validation_batches:
            watermarked = self.embed_random_bits(encoded, distortion_rng)
            bit_logits = []
            for distortion in self.config.distortion_weights:
                distortions = [distortion] * len(watermarked.audio)
                distorted = self.distortion_layer(watermarked.audio, encoded.original, distortions, distortion_rng)
                bit_logits.append(self.model.extract(self.compute_features(distorted)).bit_logits)
            batch_metrics.append(self.score_validation_batch(encoded, watermarked, torch.stack(bit_logits)))
        means = {name: torch.stack([metrics[name] for metrics in batch_metrics]).mean() for name in batch_metrics[0]}
        return means | {"log_multiplier": self.multiplier.log_value}

    def score_validation_batch(
        self, encoded: EncodedBatch, watermarked: WatermarkedBatch, bit_logits: Tensor
    ) -> Metrics:
        """Return one batch's metrics. `bit_logits` has the shape (num_distortions, batch_size, MESSAGE_BITS)."""
        return {
            distortion: compute_bit_accuracy(logits, watermarked.bits)
            for distortion, logits in zip(self.config.distortion_weights, bit_logits, strict=True)
        }

    def on_validation_end(self, metrics: Metrics) -> None:
        self.multiplier.log_value.copy_(metrics["log_multiplier"])

    def export_checkpoint(self, output_directory: Path, rng: np.random.Generator) -> None:
        self._calibrate_null_scores(rng)
        create_keyless_embedder(self.codec, self.model).save(output_directory)

    @torch.no_grad()
    def _calibrate_null_scores(self, rng: np.random.Generator) -> None:
        """Score held-out, unwatermarked clips after random distortions, in float32 as detection does.

        Half are originals. Half are codec reconstructions, which must not be detected either.
        """
        model = self.model
        num_clips = model.config.num_calibration_clips
        batch_scores = []
        for encoded in self.iter_encoded_batches(
            self.validation_dataset, rng, math.ceil(num_clips / 2), WINDOW_SECONDS, "calibrating"
        ):
            originals = self.sample_clips(self.validation_dataset, rng, len(encoded.original), WINDOW_SECONDS)
            audio = torch.cat([originals, encoded.reconstruction])
            distortions = self.sample_distortions(rng, len(audio))
            distorted = self.distortion_layer(audio, audio, distortions, rng, self.config.shift_probability)
            features = model.compute_features(self.codec, distorted)
            scores_by_duration = []
            for seconds in CALIBRATED_SECONDS:
                num_frames = math.ceil(features.shape[2] * seconds / WINDOW_SECONDS)
                scores_by_duration.append(model.compute_score(model.extract(features[..., :num_frames])))
            batch_scores.append(torch.stack(scores_by_duration))
        model.null_scores.copy_(torch.cat(batch_scores, 1)[:, :num_clips].sort().values)


def compute_bit_accuracy(bit_logits: Tensor, bits: Tensor) -> Tensor:
    return ((bit_logits > 0) == bits).float().mean()


def compute_weighted_sum(losses: Metrics, weights: Mapping[str, float]) -> Tensor:
    """Sum the scalar `losses` that `weights` names."""
    return torch.stack([weight * losses[name] for name, weight in weights.items()]).sum()
