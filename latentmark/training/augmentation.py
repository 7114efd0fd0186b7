"""The random attacks that a recipe applies between its embedder and its detector network."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from latentmark.attacks import AttackChain, AttackContext
from latentmark.audio.resample import pad_or_trim, resample
from latentmark.audio.stft import compute_mel_power, compute_power_spectrogram
from latentmark.codecs import Codec
from latentmark.training.recipe import DeviceContext

# The waveform recipe's attack chains, by sampling weight. None may shift the audio in time.
CHANNEL_ATTACK_WEIGHTS = {
    "none": 1,
    "noise:6..13": 7,
    "noise:14..30": 1,
    "pink:0.01..0.2": 1,
    "reverb:0.1..0.7,wet=-8..4": 2,
    "echo:0.02..0.5,gain=0.1..0.7": 1,
    "bandpass:100..900,high=2500..8000": 1,
    "smooth+white:0..0.001": 0.5,
    "clip:0.1..0.7": 0.3,
    "dropout:0..0.2": 0.3,
    "mp3:8..32": 0.4,
    "aac:10..32": 0.3,
    "opus:6..12": 1,
    "opus:6..9,times=3": 0.7,
    "gsm": 0.7,
    "gsm+gsm+gsm": 0.3,
    "telephone": 0.4,
}
# Those that it applies before embedding, to imitate degraded source audio.
SOURCE_ATTACK_WEIGHTS = {
    "none": 10,
    "resample:8000": 1.3,
    "lowpass:4000..7500": 0.7,
    "noise:15..50": 0.7,
    "reverb:0.2..0.8,wet=-15..0": 0.3,
}
SPEED_CHANGE_PROBABILITY = 0.25
SPEED_DENOMINATOR = 50
SPEED_NUMERATOR_RANGE = (40, 61)  # speeds of 0.8 to 1.2
STFT_BATCH_SIZE = 4  # small batches keep the STFT's backward pass in the CPU cache

# The keyless recipes' distortions through the carrier codec, which are not in the attack registry.
CODEC_CYCLE = "cycle"  # without quantization
CODEC_ROUND_TRIP = "round trip"  # with quantization

Key = TypeVar("Key")


def sample_by_weight(weights: Mapping[Key, float], rng: np.random.Generator, count: int) -> list[Key]:
    """Sample `count` keys with replacement, in proportion to their weights."""
    keys = list(weights)
    values = np.array(list(weights.values()))
    return [keys[index] for index in rng.choice(len(keys), count, p=values / values.sum())]


def apply_random_attack(
    audio: Tensor, sample_rate: int, attack_weights: Mapping[str, float], rng: np.random.Generator
) -> Tensor:
    """Apply one attack chain, sampled by weight, to audio of shape (1, num_samples)."""
    [chain_text] = sample_by_weight(attack_weights, rng, 1)
    return AttackChain(chain_text)(audio, AttackContext(sample_rate, rng))


def compute_log_mel_power(audio: Tensor, sample_rate: int) -> Tensor:
    """Transform (batch_size, num_samples) audio to (batch_size, num_frames, NUM_MEL_BANDS)."""
    batches = audio.split(STFT_BATCH_SIZE)
    return torch.cat([compute_mel_power(compute_power_spectrogram(batch, sample_rate)) for batch in batches]).log()


def simulate_channel(audio: Tensor, sample_rate: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Apply a random speed and one of CHANNEL_ATTACK_WEIGHTS to each clip of (batch_size, num_samples) audio.

    An attack that is not differentiable gets a straight-through gradient in the log-mel domain.

    Returns:
        The log-mel power, of shape (batch_size, num_frames, NUM_MEL_BANDS), and the speeds, of shape (batch_size,).
    """
    batch_size, num_samples = audio.shape
    changes_speed = rng.random(batch_size) < SPEED_CHANGE_PROBABILITY
    speed_numerators = np.where(changes_speed, rng.integers(*SPEED_NUMERATOR_RANGE, batch_size), SPEED_DENOMINATOR)
    attacked_clips = []
    differentiable_clips = []
    for clip, speed_numerator in zip(audio.split(1), speed_numerators, strict=True):
        playback_rate = sample_rate * speed_numerator / SPEED_DENOMINATOR
        resampled = pad_or_trim(resample(clip, playback_rate, sample_rate), num_samples)
        attacked = apply_random_attack(resampled, sample_rate, CHANNEL_ATTACK_WEIGHTS, rng)
        attacked_clips.append(attacked)
        differentiable_clips.append(attacked if attacked.requires_grad else resampled)
    log_mel = compute_log_mel_power(torch.cat(differentiable_clips), sample_rate)
    with torch.no_grad():
        residual = compute_log_mel_power(torch.cat(attacked_clips), sample_rate) - log_mel
    return log_mel + residual, torch.tensor(speed_numerators / SPEED_DENOMINATOR, dtype=torch.float32)


@dataclass(frozen=True)
class DistortionLayer:
    """Distorts audio at the codec's sample rate, for the keyless recipes.

    Attributes:
        jitter_attack: An attack chain that follows every distortion.
    """

    codec: Codec
    device_context: DeviceContext
    jitter_attack: str

    def __call__(
        self,
        audio: Tensor,
        original: Tensor,
        distortions: Sequence[str],
        rng: np.random.Generator,
        shift_probability: float = 0.0,
    ) -> Tensor:
        """Apply one distortion to each clip. One that is not differentiable gets a straight-through gradient.

        Args:
            audio: Shape (batch_size, num_samples).
            original: The same shape. The unwatermarked audio, for attacks that mix it in.
            distortions: For each clip, an attack chain, CODEC_CYCLE or CODEC_ROUND_TRIP.
            rng: The source of every random draw.
            shift_probability: The probability that a clip then loses a random part of its first codec frame.

        Returns:
            The shape of `audio`.
        """
        distorted_clips = []
        for clip, original_clip, distortion in zip(audio.split(1), original.split(1), distortions, strict=True):
            context = AttackContext(self.codec.sample_rate, rng, original_clip)
            with self.device_context.autocast():
                distorted = self._apply_distortion(clip, distortion, context).float()
            if clip.requires_grad and not distorted.requires_grad:
                distorted = distorted + (clip - clip.detach())
            shift = int(rng.integers(self.codec.hop_length)) if rng.random() < shift_probability else 0
            jittered = AttackChain(self.jitter_attack)(distorted, context)
            distorted_clips.append(pad_or_trim(jittered[:, shift:], audio.shape[1]))
        return torch.cat(distorted_clips)

    def _apply_distortion(self, clip: Tensor, distortion: str, context: AttackContext) -> Tensor:
        if distortion == CODEC_CYCLE:
            return self.codec.differentiable_round_trip(clip)
        if distortion == CODEC_ROUND_TRIP:
            max_codebooks = self.codec.num_codebooks
            num_codebooks = int(context.rng.integers(max_codebooks // 3, max_codebooks)) + 1
            return self.codec.round_trip(clip, num_codebooks)
        return AttackChain(distortion)(clip, context)
