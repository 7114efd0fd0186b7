"""Trains a head through a frozen codec's decoder, against the frozen chip estimator."""

import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from latentmark.audio.augmentation import perturb_spectral_envelope
from latentmark.audio.stft import compute_mel_power, compute_power_spectrogram
from latentmark.embedding.latent import LatentEmbedder
from latentmark.embedding.waveform import embed_chips
from latentmark.errors import LatentmarkError
from latentmark.fitting.acceptance import AcceptanceTest
from latentmark.fitting.examples import Example, ExampleSampler, draw_noise_like
from latentmark.losses.correlation import compute_normalized_correlation
from latentmark.losses.perceptual import (
    compute_loudness_outlier_loss,
    compute_modulation_loss,
    compute_noise_ratio,
    compute_spectrogram_nsim_loss,
)
from latentmark.mark.grid import FRAMES_PER_SLOT, NUM_CHIP_BANDS, PERIOD_SLOTS, compute_band_projection
from latentmark.models.heads import Head
from latentmark.models.waveform import WaveformModel
from latentmark.utils.torch_context import autocast_bfloat16, isolate_model_construction

# Rounds. If a head fails the acceptance test, the next round trains it towards a stronger watermark.
ROUND_TARGET_SI_SNRS_DB = (16.6, 14.5, 12.8)
ROUND_STEPS = 250
ROUND_SECONDS = 150
MIN_ROUND_SECONDS = ROUND_SECONDS / 3
ACCEPTANCE_TIME_FACTOR = 3  # the time reserved for the acceptance test, as a multiple of the time of its setup

# Initialization by regression.
REGRESSION_TIME_FRACTION = 1 / 3
MIN_REGRESSION_CLIPS = 6
MAX_REGRESSION_CLIPS = 40
REGRESSION_STRENGTH = 1.5

# Data.
BATCH_SIZE = 3
NEW_EXAMPLES_PER_STEP = 0.5
MAX_POOL_SIZE = 2000  # bounds the memory of a long run
CHANNEL_SNR_RANGE_DB = (30, 50)

# The objective. A z-score is the normalized correlation of the estimated and the embedded chips in one clip.
Z_SCORE_FLOOR = 2.5
REQUIRED_Z_SCORE = 8.0
AMPLE_Z_SCORE = 14.0
Z_SCORE_AVERAGING_STEPS = 10
SOFT_MINIMUM_TEMPERATURE = 6
DISTORTION_WEIGHT = 0.1
# The typical value of each distortion loss for a watermark of the first round's strength. They normalize the losses.
NOMINAL_DISTORTIONS = {"noise_ratio": 0.022, "loudness_outliers": 0.024, "nsim": 0.075, "modulation": 6.5}

# The optimizer.
LEARNING_RATE = 0.013  # at AMPLE_Z_SCORE
MAX_NONLINEAR_LEARNING_RATE = 4 * LEARNING_RATE  # for all parameters but those of the linear filter
DECAY_SLOPE = 1.5  # the learning rate is constant for a third of a round, and then decays linearly to 0
ADAM_BETAS = (0.9, 0.98)
MAX_GRADIENT_NORM = 0.05

# Calibration of the head's gain.
MAX_CALIBRATION_ITERATIONS = 5
MAX_GAIN_STEP = 2
MIN_CALIBRATION_BATCHES = 3
POOL_EXAMPLES_PER_CALIBRATION_BATCH = 12

PROGRESS_BAR_FORMAT = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"


@dataclass(frozen=True)
class HeadTrainingConfig:
    """The options of `latentmark fit`.

    Attributes:
        data_paths: Files or directories of speech. The default is the bundled speech.
        num_steps: Optimizer steps per round. If given, there is no time limit, so the result does not depend on the
            machine's speed.
        seed: Of the initial weights and of the data.
        bf16: Whether the codec runs in mixed precision.
    """

    data_paths: Sequence[Path] = ()
    num_steps: int | None = None
    seed: int = 0
    bf16: bool = False


class BatchMetrics(NamedTuple):
    """The measurements of one batch.

    Attributes:
        z_scores: Shape (BATCH_SIZE,).
        distortions: Shape (len(NOMINAL_DISTORTIONS), BATCH_SIZE). Each loss divided by its nominal value.
    """

    z_scores: Tensor
    distortions: Tensor


def fit_head(
    create_embedder: Callable[[], LatentEmbedder[Head]], model: WaveformModel, config: HeadTrainingConfig
) -> LatentEmbedder[Head]:
    """Train the untrained head that `create_embedder` returns, until it passes the acceptance test.

    Raises:
        LatentmarkError: The head fails the test after every round.
    """
    with isolate_model_construction(), torch.enable_grad():
        torch.default_generator.manual_seed(config.seed)
        start_time = time.monotonic()
        embedder = create_embedder()
        backend_name = embedder.checkpoint_config["backend"]
        acceptance_test = AcceptanceTest(embedder, model.chip_estimator)
        reserved_seconds = ACCEPTANCE_TIME_FACTOR * (time.monotonic() - start_time)
        max_seconds = math.inf if config.num_steps else max(ROUND_SECONDS - reserved_seconds, MIN_ROUND_SECONDS)

        trainer = HeadTrainer(embedder, model, config)
        for target_si_snr_db in ROUND_TARGET_SI_SNRS_DB:
            trainer.run_round(config.num_steps or ROUND_STEPS, max_seconds, target_si_snr_db)
            result = acceptance_test.evaluate_head()
            outcome = "passed" if result.passed else "failed"
            tqdm.write(f"the {backend_name} head {outcome} the acceptance test: {result}", sys.stderr)
            if result.passed:
                embedder.network.eval().requires_grad_(False).zero_grad()
                return embedder
    raise LatentmarkError(
        f"the head for these {embedder.codec.repository.name} weights failed the acceptance test after "
        f"{len(ROUND_TARGET_SI_SNRS_DB)} rounds: {result}. "
        f"To train for longer, run `latentmark fit {backend_name} --data DIRECTORY --steps 2000`"
    )


class HeadTrainer:
    """Keeps a growing pool of encoded clips. Each step embeds new random chips in a batch from the pool."""

    def __init__(self, embedder: LatentEmbedder[Head], model: WaveformModel, config: HeadTrainingConfig) -> None:
        self._embedder = embedder
        self._head = embedder.network
        self._codec = embedder.codec
        self._model = model
        self._bf16 = config.bf16
        self._rng = np.random.default_rng(config.seed)
        self._sampler = ExampleSampler(embedder, config.data_paths, self._rng, bf16=config.bf16)
        self._pool: list[Example] = []

    def run_round(self, num_steps: int, max_seconds: float, target_si_snr_db: float) -> None:
        """Train for `num_steps` or `max_seconds`, whichever ends first, and then calibrate the head's gain."""
        start_time = time.monotonic()
        distortion_limit = 10 ** ((ROUND_TARGET_SI_SNRS_DB[0] - target_si_snr_db) / 10)  # 1 in the first round
        use_round_trip = distortion_limit > 1
        optimizer = self._create_optimizer()
        description = f"fitting a head for {self._embedder.checkpoint_config['backend']}"
        with tqdm(total=100, desc=description, bar_format=PROGRESS_BAR_FORMAT, mininterval=1) as progress_bar:
            if not self._pool:
                self._initialize_by_regression(deadline=start_time + REGRESSION_TIME_FRACTION * max_seconds)
            loop_start_time = time.monotonic()
            loop_seconds = max(start_time + max_seconds - loop_start_time, 1)
            mean_z_score = 0.0
            for step_index in range(num_steps):
                progress = max(step_index / num_steps, (time.monotonic() - loop_start_time) / loop_seconds)
                if progress >= 1:
                    break
                while len(self._pool) < min(BATCH_SIZE + NEW_EXAMPLES_PER_STEP * step_index, MAX_POOL_SIZE):
                    self._pool.append(self._sampler.draw_example())

                metrics = self._evaluate_batch(use_round_trip=use_round_trip)
                averaging_steps = min(step_index + 1, Z_SCORE_AVERAGING_STEPS)
                mean_z_score += (metrics.z_scores.mean().item() - mean_z_score) / averaging_steps
                set_learning_rates(optimizer, mean_z_score, progress)
                self._update_weights(optimizer, compute_loss(metrics, mean_z_score, distortion_limit))

                progress_bar.set_postfix(z=f"{mean_z_score:.1f}", refresh=False)
                progress_bar.update(int(100 * progress) - progress_bar.n)
            progress_bar.update(100 - progress_bar.n)
        self._calibrate_gain(target_si_snr_db, distortion_limit)

    def _create_optimizer(self) -> torch.optim.Optimizer:
        """The first parameter group is the linear filter, and the second is everything else."""
        linear = [self._head.weight, self._head.bias]
        linear_ids = set(map(id, linear))
        nonlinear = [parameter for parameter in self._head.parameters() if id(parameter) not in linear_ids]
        return torch.optim.Adam([{"params": linear}, {"params": nonlinear}], betas=ADAM_BETAS)

    def _update_weights(self, optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
        if not loss.isfinite():
            raise LatentmarkError("the head's loss is not finite: the audio is silent, or the codec outputs NaN or inf")
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._head.parameters(), MAX_GRADIENT_NORM)
        optimizer.step()

    @torch.no_grad()
    def _initialize_by_regression(self, deadline: float) -> None:
        """Fit the head's linear filter to the latent offsets that the waveform backend's watermark causes."""
        codec = self._codec
        latents: list[Tensor] = []
        offsets = []
        taps = []
        while len(latents) < MAX_REGRESSION_CLIPS:
            if len(latents) >= MIN_REGRESSION_CLIPS and time.monotonic() >= deadline:
                break
            audio = codec.pad_to_frames(self._sampler.draw_clip())
            chips = self._draw_chips(batch_size=1)
            watermarked = embed_chips(self._model.embedder, audio, codec.sample_rate, chips[0], REGRESSION_STRENGTH)
            with autocast_bfloat16(codec.device, enabled=self._bf16):
                original_latents, watermarked_latents = codec.encode(torch.cat([audio, watermarked])).latents.float().mT
            latents.append(original_latents)
            offsets.append(watermarked_latents - original_latents)
            taps.append(self._head.sample_taps(chips, 0, len(original_latents))[0])
        self._head.fit_linear_filter(torch.cat(latents), torch.cat(offsets), torch.cat(taps))

    @torch.no_grad()
    def _calibrate_gain(self, target_si_snr_db: float, distortion_limit: float) -> None:
        """Scale the watermark to the limit on loudness outliers. If it is too weak there, only the SI-SNR limits it."""
        gain = self._head.gain
        num_batches = max(len(self._pool) // POOL_EXAMPLES_PER_CALIBRATION_BATCH, MIN_CALIBRATION_BATCHES)
        for _ in range(MAX_CALIBRATION_ITERATIONS):
            batches = [self._evaluate_batch(use_round_trip=False) for _ in range(num_batches)]
            z_score = torch.cat([batch.z_scores for batch in batches]).mean()
            noise, outliers, *_ = torch.cat([batch.distortions for batch in batches], dim=1)
            noise_ratio = NOMINAL_DISTORTIONS["noise_ratio"] * noise.log().mean().exp()  # a mean of dB, as SI-SNR is
            # The factors on the gain at which each limit is reached. Both distortions are quadratic in the gain.
            si_snr_factor = 10 ** (-target_si_snr_db / 20) / noise_ratio.sqrt().item()
            outlier_factor = (distortion_limit / outliers.mean().item()) ** 0.5

            if z_score * min(outlier_factor, 1) > REQUIRED_Z_SCORE:
                gain.mul_(min(si_snr_factor, outlier_factor))
                return
            if z_score > AMPLE_Z_SCORE:
                gain.mul_(min(si_snr_factor, 1))
                return
            gain.mul_(min(si_snr_factor, MAX_GAIN_STEP))
            if si_snr_factor < MAX_GAIN_STEP:
                return

    def _evaluate_batch(self, *, use_round_trip: bool) -> BatchMetrics:
        """Embed random chips in a batch from the pool, and measure their z-scores and the distortion.

        `use_round_trip` adds a pass through the codec before the z-scores, which triples the time.
        """
        codec = self._codec
        examples = [self._pool[index] for index in self._rng.choice(len(self._pool), BATCH_SIZE, replace=False)]
        reference = torch.cat([example.reference for example in examples])
        chips = self._draw_chips(BATCH_SIZE)
        latents = [
            self._embedder.add_offset(example.encoded, example_chips[None])
            for example, example_chips in zip(examples, chips, strict=True)
        ]
        with autocast_bfloat16(codec.device, enabled=self._bf16):
            watermarked = codec.decode(torch.cat(latents)).float()
        distortions = compute_distortions(reference, watermarked, codec.sample_rate)

        received = watermarked
        if use_round_trip:
            num_codebooks = int(self._rng.integers(codec.num_codebooks // 3, codec.num_codebooks)) + 1
            with autocast_bfloat16(codec.device, enabled=self._bf16):
                received = codec.differentiable_round_trip(watermarked, num_codebooks).float()
        return BatchMetrics(self._compute_z_scores(received, reference, chips), distortions)

    def _compute_z_scores(self, received: Tensor, reference: Tensor, chips: Tensor) -> Tensor:
        """Add noise and a random spectral envelope to `received`, and correlate its estimated chips with `chips`."""
        snr_db = self._rng.uniform(*CHANNEL_SNR_RANGE_DB, (BATCH_SIZE, 1))
        noise_std = reference.std(1, keepdim=True) * reference.new_tensor(10 ** (-snr_db / 20))
        noisy = received + noise_std * draw_noise_like(received, self._rng)
        log_mel = compute_mel_power(compute_power_spectrogram(noisy, self._codec.sample_rate)).log()

        soft_chips = self._model.chip_estimator(perturb_spectral_envelope(log_mel, self._rng).exp())
        soft_chips = soft_chips[:, ::FRAMES_PER_SLOT][:, :PERIOD_SLOTS]
        soft_chips = soft_chips @ compute_band_projection(torch.ones(1)).to(soft_chips)
        return compute_normalized_correlation(soft_chips, chips[:, : soft_chips.shape[1]])

    def _draw_chips(self, batch_size: int) -> Tensor:
        return self._head.gain.new_tensor(self._rng.choice([-1.0, 1.0], (batch_size, PERIOD_SLOTS, NUM_CHIP_BANDS)))


def compute_distortions(reference: Tensor, watermarked: Tensor, sample_rate: int) -> Tensor:
    """Return `BatchMetrics.distortions` for two batches of shape (batch_size, num_samples)."""
    reference_power = compute_power_spectrogram(reference, sample_rate)
    watermarked_power = compute_power_spectrogram(watermarked, sample_rate)
    losses = {
        "noise_ratio": compute_noise_ratio(reference, watermarked),
        "loudness_outliers": compute_loudness_outlier_loss(reference_power, watermarked_power),
        "nsim": compute_spectrogram_nsim_loss(reference_power, watermarked_power),
        "modulation": compute_modulation_loss(reference_power, watermarked_power),
    }
    nominal_values = reference.new_tensor(list(NOMINAL_DISTORTIONS.values()))
    return torch.stack([losses[name] for name in NOMINAL_DISTORTIONS]) / nominal_values[:, None]


def compute_loss(metrics: BatchMetrics, mean_z_score: float, distortion_limit: float) -> Tensor:
    """Return the negative soft minimum of the z-scores, plus a quadratic penalty on each distortion."""
    noise, *perceptual = metrics.distortions.mean(1) / distortion_limit
    # An undetectable watermark is useless, so the perceptual limits relax while the z-score is too low.
    relaxation = _compute_z_score_deficit(mean_z_score, REQUIRED_Z_SCORE) ** 4
    detection_loss = (-metrics.z_scores / SOFT_MINIMUM_TEMPERATURE).logsumexp(0)
    penalty = noise.square() + (torch.stack(perceptual) / relaxation).square().sum()
    return detection_loss + DISTORTION_WEIGHT * penalty


def set_learning_rates(optimizer: torch.optim.Optimizer, mean_z_score: float, progress: float) -> None:
    """Apply the schedule. A low z-score raises the learning rate, as a poor initialization is not worth preserving."""
    learning_rate = LEARNING_RATE * _compute_z_score_deficit(mean_z_score, AMPLE_Z_SCORE) ** 2
    decay = min(1.0, DECAY_SLOPE * (1 - progress))
    linear_group, nonlinear_group = optimizer.param_groups
    linear_group["lr"] = learning_rate * decay
    nonlinear_group["lr"] = min(learning_rate, MAX_NONLINEAR_LEARNING_RATE) * decay


def _compute_z_score_deficit(z_score: float, target_z_score: float) -> float:
    """Return the factor by which `z_score` falls short of the target, or 1 if it reaches it."""
    return target_z_score / min(max(z_score, Z_SCORE_FLOOR), target_z_score)
