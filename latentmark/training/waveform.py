"""The recipe for the waveform embedder and the chip estimator: maximize the z-score under distortion constraints."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from latentmark.audio.augmentation import apply_random_equalizer, perturb_spectral_envelope
from latentmark.audio.resample import pad_or_trim
from latentmark.audio.stft import (
    FRAME_RATE,
    STFT,
    apply_gains,
    compute_bin_power,
    compute_mel_power,
    compute_power_spectrogram,
)
from latentmark.checkpoint import compute_fingerprint
from latentmark.losses.correlation import compute_normalized_correlation
from latentmark.losses.nsim import compute_nsim_loss
from latentmark.losses.perceptual import compute_modulation_loss, compute_noise_ratio
from latentmark.losses.pesq import compute_pesq_disturbance
from latentmark.losses.stoi import compute_stoi_loss
from latentmark.mark.grid import (
    FRAMES_PER_SLOT,
    NUM_CHIP_BANDS,
    compute_band_projection,
    interpolate_over_time,
    upsample_chips,
)
from latentmark.media.dataset import RandomCropDataset
from latentmark.models.waveform import LookaheadConv2d, WaveformConfig, WaveformModel
from latentmark.training.augmentation import (
    SOURCE_ATTACK_WEIGHTS,
    apply_random_attack,
    compute_log_mel_power,
    sample_by_weight,
    simulate_channel,
)
from latentmark.training.constraints import LagrangeMultiplier
from latentmark.training.differentiable_codec import DifferentiableCodec
from latentmark.training.inputs import RecipeInputs, compute_data_fingerprint
from latentmark.training.recipe import DeviceContext, Metrics, Recipe, RecipeConfig, exclude_parameters
from latentmark.training.replay_buffer import ReplayBuffer, concatenate_batches
from latentmark.training.synthetic_notes import synthesize_sustained_notes

SAMPLE_RATE = 16_000
CLIP_FRAMES = 200
CLIP_SAMPLES = CLIP_FRAMES * SAMPLE_RATE // FRAME_RATE
CLIP_SLOTS = CLIP_FRAMES // FRAMES_PER_SLOT
SLOT_SAMPLES = FRAMES_PER_SLOT * SAMPLE_RATE // FRAME_RATE

SPEED_PERTURBATION_PROBABILITY = 0.5  # a change of speed imitates another speaker
SPEED_PERTURBATION_RANGE = (0.85, 1.2)
PEAK_LEVEL_RANGE = (0.15, 0.8)


def _compute_waveform_modulation_loss(reference: Tensor, watermarked: Tensor) -> Tensor:
    reference_power = compute_power_spectrogram(reference, SAMPLE_RATE)
    return compute_modulation_loss(reference_power, compute_power_spectrogram(watermarked, SAMPLE_RATE))


# Each maps reference and watermarked audio of shape (batch_size, num_samples) to shape (batch_size,).
DISTORTION_MEASURES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "noise": compute_noise_ratio,
    "envelope": compute_stoi_loss,
    "structure": compute_nsim_loss,
    "disturbance": partial(compute_pesq_disturbance, sample_rate=SAMPLE_RATE),
    "wobble": _compute_waveform_modulation_loss,
}
# The constraints: an upper limit on the batch mean, by audio type and key of DISTORTION_MEASURES.
BUDGETS = {
    ("speech", "noise"): 0.0037,
    ("speech", "envelope"): 0.015,
    ("speech", "structure"): 0.044,
    ("speech", "disturbance"): 0.23,
    ("speech", "wobble"): 4.2,
    ("music", "noise"): 0.0027,
    ("music", "structure"): 0.038,
    ("music", "wobble"): 3.8,
    ("notes", "noise"): 0.00005,
}
INITIAL_LOG_MULTIPLIERS = {"speech": -3.3, "music": -6.0, "notes": -6.0}
MIN_LOG_MULTIPLIER = -9.0
# Early in training the embedder cannot distinguish the audio types, so larger values suppress the watermark on speech.
MAX_MULTIPLIERS = {"speech": 0.1, "music": 0.04, "notes": 0.005}
MAX_CONSTRAINT_VIOLATION = 2.0
# Above this multiple of a limit, the penalty grows logarithmically, so that one clip cannot dominate the gradient.
LINEAR_PENALTY_MAX_RATIO = 2
Z_SCORE_TEMPERATURE = 5

MUON_WEIGHT_DECAY = 0.03
MUON_MOMENTUM = 0.9
ADAMW_LEARNING_RATE_FACTOR = 0.4
ADAMW_BETAS = (0.9, 0.98)


class CodecRoute(NamedTuple):
    num_codebooks: int
    num_passes: int


CODEC_ROUTE_WEIGHTS = {
    CodecRoute(6, 1): 1.0,
    CodecRoute(8, 1): 6.0,
    CodecRoute(12, 1): 0.5,
    CodecRoute(16, 1): 0.5,
    CodecRoute(32, 1): 0.4,
    CodecRoute(32, 4): 1.4,
}
NUM_QUANTIZER_FIT_CLIPS = 96
REPLAY_CAPACITY = 2000


class ReceivedBatch(NamedTuple):
    """Attacked clips, with what is needed to correlate them at their true alignment."""

    log_mel: Tensor  # (batch_size, CLIP_FRAMES, NUM_MEL_BANDS)
    chips: Tensor  # (batch_size, CLIP_SLOTS + 1, NUM_CHIP_BANDS)
    sample_offsets: Tensor  # (batch_size,): the number of samples cropped from the start


@dataclass(frozen=True, kw_only=True)
class WaveformRecipeConfig(RecipeConfig):
    """The counts are per step and per process.

    Attributes:
        num_channel_clips: Clips that go through a signal edit or a conventional codec.
        num_codec_clips: Clips that go through Mimi. With 0, Mimi is not loaded.
        num_replayed_clips: Outputs of Mimi from earlier steps, which train only the chip estimator.
    """

    model: WaveformConfig = field(default_factory=WaveformConfig)
    default_num_steps: int = 6000
    learning_rate: float = 0.004
    num_channel_clips: int = 7
    num_codec_clips: int = 4
    num_replayed_clips: int = 6


class WaveformRecipe(Recipe):
    """A batch has the channel clips, then the codec clips, then one clip of synthetic notes that is not detected."""

    config: WaveformRecipeConfig

    def __init__(self, config: WaveformRecipeConfig, inputs: RecipeInputs, device_context: DeviceContext) -> None:
        super().__init__(config, inputs, device_context)
        if inputs.initial_checkpoint:
            self.model = WaveformModel.load(inputs.initial_checkpoint).requires_grad_(True)
        else:
            self.model = WaveformModel(config.model)
        if config.num_codec_clips:
            codec = inputs.load_codec(device_context.device)
            codebook_counts = sorted({route.num_codebooks for route in CODEC_ROUTE_WEIGHTS})
            self.differentiable_codec = DifferentiableCodec(codec, codebook_counts, SAMPLE_RATE)
            self.identity["codec"] = codec.fingerprint
        self.identity |= {
            "model": asdict(self.model.config),
            "initial_weights": compute_fingerprint(self.model) if inputs.initial_checkpoint else None,
            "music": compute_data_fingerprint(inputs.music_directories),
            "budgets": [[*constraint, limit] for constraint, limit in BUDGETS.items()],
        }

        self.datasets = {"speech": RandomCropDataset(inputs.data_directories, SAMPLE_RATE)}
        if inputs.music_directories:
            self.datasets["music"] = RandomCropDataset(inputs.music_directories, SAMPLE_RATE)
        self.replay_buffer = ReplayBuffer(REPLAY_CAPACITY)
        self.constraint_names = ["_".join(constraint) for constraint in BUDGETS]
        self.multipliers = LagrangeMultiplier(
            [INITIAL_LOG_MULTIPLIERS[audio_type] for audio_type, _ in BUDGETS],
            min_log_value=MIN_LOG_MULTIPLIER,
            max_log_value=torch.tensor([MAX_MULTIPLIERS[audio_type] for audio_type, _ in BUDGETS]).log(),
            max_violation=MAX_CONSTRAINT_VIOLATION,
        )

    def on_train_start(self, rng: np.random.Generator) -> None:
        if self.config.num_codec_clips:
            with self.device_context.autocast():
                clips = [self._sample_clip("speech", rng) for _ in range(NUM_QUANTIZER_FIT_CLIPS)]
                self.differentiable_codec.fit_quantizer(torch.stack(clips))

    def create_optimizers(self) -> list[torch.optim.Optimizer]:
        """Muon trains the weight matrices of the residual blocks, and AdamW the other parameters."""
        matrices = [module.kernel for module in self.model.modules() if isinstance(module, LookaheadConv2d)]
        other_parameters = exclude_parameters(self.model.parameters(), matrices)
        learning_rate = self.config.learning_rate
        return [
            torch.optim.Muon(matrices, learning_rate, weight_decay=MUON_WEIGHT_DECAY, momentum=MUON_MOMENTUM),
            torch.optim.AdamW(
                other_parameters, ADAMW_LEARNING_RATE_FACTOR * learning_rate, ADAMW_BETAS, weight_decay=0.0
            ),
        ]

    def export_checkpoint(self, output_directory: Path, rng: np.random.Generator) -> None:
        self.model.save(output_directory)

    def compute_validation_metrics(self, rng: np.random.Generator) -> Metrics:
        """There is no validation set. The multipliers are reported so that they are averaged over the processes."""
        log_values = zip(self.constraint_names, self.multipliers.log_value, strict=True)
        return {f"log_multiplier/{name}": log_value for name, log_value in log_values}

    def on_validation_end(self, metrics: Metrics) -> None:
        self.multipliers.log_value.copy_(torch.stack(list(metrics.values())))

    def forward(self, rng: np.random.Generator, progress: float) -> tuple[Tensor, Metrics]:
        num_channel_clips = self.config.num_channel_clips
        num_attacked_clips = num_channel_clips + self.config.num_codec_clips
        audio_types = ["speech"] * num_attacked_clips + ["notes"]
        if "music" in self.datasets:  # the first clip, and in half of the steps the last attacked clip too
            audio_types[0] = "music"
            audio_types[rng.choice([0, num_attacked_clips - 1])] = "music"
        audio = torch.stack([self._sample_clip(audio_type, rng) for audio_type in audio_types])
        chips = audio.new_tensor(rng.choice([-1.0, 1.0], (len(audio), CLIP_SLOTS + 1, NUM_CHIP_BANDS)))
        watermarked = self._embed_chips(audio, chips)
        constraint_ratios = _compute_constraint_ratios(audio, watermarked, audio_types)

        received, speeds = self._attack_clips(
            watermarked[:num_attacked_clips], chips[:num_attacked_clips], rng, progress
        )
        z_scores = self._compute_z_scores(received, speeds)

        # The exponential concentrates the gradient on the clips with the lowest z-scores.
        detection_loss = (-z_scores / Z_SCORE_TEMPERATURE).exp().sum() / num_attacked_clips
        loss = detection_loss + (self.multipliers.value * _compress_ratios(constraint_ratios)).sum()
        self.multipliers.update(constraint_ratios)

        metrics = {"z_edit": z_scores[:num_channel_clips].mean()}
        if self.config.num_codec_clips:
            metrics["z_codec"] = z_scores[num_channel_clips:num_attacked_clips].mean()
        return loss, metrics | dict(zip(self.constraint_names, constraint_ratios, strict=True))

    def _sample_clip(self, audio_type: str, rng: np.random.Generator) -> Tensor:
        """Return an augmented clip of shape (CLIP_SAMPLES,), at a random peak level."""
        if audio_type == "notes":
            clip = synthesize_sustained_notes(rng, CLIP_SAMPLES, SAMPLE_RATE)
        else:
            speed = rng.uniform(*SPEED_PERTURBATION_RANGE) if rng.random() < SPEED_PERTURBATION_PROBABILITY else 1.0
            crop = self.datasets[audio_type].sample_crop(rng, CLIP_SAMPLES, speed)
            clip = apply_random_attack(crop[None], SAMPLE_RATE, SOURCE_ATTACK_WEIGHTS, rng)[0]
        return (clip * rng.uniform(*PEAK_LEVEL_RANGE) / (clip.abs().max() + 1e-4)).to(self.device_context.device)

    def _embed_chips(self, audio: Tensor, chips: Tensor) -> Tensor:
        """Embed (batch_size, CLIP_SLOTS + 1, NUM_CHIP_BANDS) chips in (batch_size, CLIP_SAMPLES) audio."""
        stft = STFT(SAMPLE_RATE, 0, CLIP_FRAMES, audio.device)
        spectrogram = stft.forward(stft.select_samples(audio))
        mel_power = compute_mel_power(compute_bin_power(spectrogram))
        pattern = upsample_chips(chips, torch.arange(CLIP_FRAMES, device=audio.device))
        with self.device_context.autocast():
            gains_db = self.model.embedder(mel_power, pattern)
        return apply_gains(audio, stft, spectrogram, gains_db)

    def _attack_clips(
        self, watermarked: Tensor, chips: Tensor, rng: np.random.Generator, progress: float
    ) -> tuple[ReceivedBatch, Tensor]:
        """Return the channel clips, the codec clips and the replayed clips as one batch, and the speed of each."""
        # A random crop makes the chip estimator invariant to the alignment of its frames with the slots.
        offsets = rng.integers(SLOT_SAMPLES, size=len(watermarked))
        cropped = torch.stack(
            [pad_or_trim(clip[offset:], CLIP_SAMPLES) for clip, offset in zip(watermarked, offsets, strict=True)]
        )
        sample_offsets = watermarked.new_tensor(offsets)

        channel_rows = slice(self.config.num_channel_clips)
        log_mel, speeds = simulate_channel(cropped[channel_rows], SAMPLE_RATE, rng)
        log_mel = perturb_spectral_envelope(log_mel, rng)
        batches = [ReceivedBatch(log_mel, chips[channel_rows], sample_offsets[channel_rows])]
        if self.config.num_codec_clips:
            codec_rows = slice(self.config.num_channel_clips, None)
            log_mel = self._apply_codec(cropped[codec_rows], _select_codec_route(progress))
            batches += self._replay_codec_outputs(
                ReceivedBatch(log_mel, chips[codec_rows], sample_offsets[codec_rows]), rng
            )

        received = ReceivedBatch(*concatenate_batches(*batches))
        speeds = F.pad(speeds, (0, len(received.log_mel) - len(speeds)), value=1.0)
        return received._replace(log_mel=apply_random_equalizer(received.log_mel, rng)), speeds

    def _apply_codec(self, audio: Tensor, route: CodecRoute) -> Tensor:
        """Return the log-mel power after the route. All passes but the last have a straight-through gradient."""
        with self.device_context.autocast():
            for _ in range(route.num_passes - 1):
                audio = audio + (self.differentiable_codec(audio.detach(), route.num_codebooks) - audio).detach()
            decoded = self.differentiable_codec(audio, route.num_codebooks)
        return compute_log_mel_power(decoded, SAMPLE_RATE)

    def _replay_codec_outputs(self, current: ReceivedBatch, rng: np.random.Generator) -> list[ReceivedBatch]:
        """Store this step's codec outputs. Return them, followed by a sample of the replay buffer."""
        self.replay_buffer.add_batch(current.log_mel.half(), current.chips, current.sample_offsets)
        replayed = ReceivedBatch(
            *self.replay_buffer.sample_batch(rng, self.config.num_replayed_clips, self.device_context.device)
        )
        # Replayed clips give the embedder no gradient, so that of the current clips is scaled up to replace it.
        gradient_scale = 1 + len(replayed.log_mel) / len(current.log_mel)
        return [
            current._replace(log_mel=torch.lerp(current.log_mel.detach(), current.log_mel, gradient_scale)),
            replayed._replace(log_mel=perturb_spectral_envelope(replayed.log_mel.float(), rng)),
        ]

    def _compute_z_scores(self, received: ReceivedBatch, speeds: Tensor) -> Tensor:
        """Return each clip's z-score at its true offset and speed. `speeds` is on the CPU. Both are (batch_size,)."""
        with self.device_context.autocast():
            soft_chips = self.model.chip_estimator(received.log_mel.exp())
        device = soft_chips.device
        frame_offsets = received.sample_offsets[:, None] * (FRAME_RATE / SAMPLE_RATE)
        slot_frames = torch.arange(CLIP_SLOTS, device=device) * FRAMES_PER_SLOT - frame_offsets
        time_aligned = interpolate_over_time(soft_chips, slot_frames / speeds.to(device)[:, None])
        aligned = time_aligned @ compute_band_projection(speeds).to(device)
        return compute_normalized_correlation(aligned, received.chips[:, :CLIP_SLOTS])


def _select_codec_route(progress: float) -> CodecRoute:
    """Sample a route from `progress` alone, so it is the same for every seed and every process.

    No process then waits for another that has more passes to run.
    """
    [route] = sample_by_weight(CODEC_ROUTE_WEIGHTS, np.random.default_rng(round(progress * 2**32)), 1)
    return route


def _compute_constraint_ratios(reference: Tensor, watermarked: Tensor, audio_types: list[str]) -> Tensor:
    """Return the mean distortion over its limit for each of BUDGETS, or 0 if the batch has no clip of that type."""
    ratios = []
    for (constrained_type, measure_name), limit in BUDGETS.items():
        rows = [index for index, audio_type in enumerate(audio_types) if audio_type == constrained_type]
        if rows:
            ratios.append(DISTORTION_MEASURES[measure_name](reference[rows], watermarked[rows]).mean() / limit)
        else:
            ratios.append(reference.new_zeros(()))
    return torch.stack(ratios)


def _compress_ratios(ratios: Tensor) -> Tensor:
    """Return `ratios` up to LINEAR_PENALTY_MAX_RATIO, and continue logarithmically above it."""
    knee = LINEAR_PENALTY_MAX_RATIO
    return ratios.clamp(max=knee) + knee * (ratios.clamp(min=knee) / knee).log()
