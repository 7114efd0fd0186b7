"""Synthetic sustained notes and pure tones, on which any amplitude modulation is audible."""

import math

import numpy as np
import torch
from torch import Tensor

MAX_NOTES = 3
LOWEST_FUNDAMENTAL_HZ = 55
NUM_OCTAVES = 6.5
VIBRATO_DEPTHS = (0, 0.004)  # relative to the fundamental
VIBRATO_RADIANS_PER_SECOND_RANGE = (25, 40)
HARMONIC_COUNTS = (1, 4, 12, 30)
MAX_NORMALIZED_FREQUENCY = 0.49  # just below the Nyquist frequency
ROLLOFF_EXPONENT_RANGE = (0.7, 2.5)
AMPLITUDE_LOG_STD = 0.5
PHASE_RANGE = (0, 7)  # covers 2 pi
FIRST_ONSET_SECONDS_RANGE = (-2, 0.2)
LATER_ONSET_SECONDS_RANGE = (-2, 0.5)
ATTACK_SECONDS_RANGE = (0.01, 0.3)
SNR_DB_RANGE = (45, 110)


def synthesize_sustained_notes(rng: np.random.Generator, num_samples: int, sample_rate: int) -> Tensor:
    """Return a chord of shape (num_samples,) over faint noise. A note may have vibrato, decay or a late onset."""
    times = torch.arange(num_samples, dtype=torch.float64) / sample_rate
    chord = torch.zeros(num_samples)
    for note_index in range(rng.integers(1, MAX_NOTES + 1)):
        tone = _synthesize_harmonic_tone(rng, times, sample_rate)
        onset_range = FIRST_ONSET_SECONDS_RANGE if note_index == 0 else LATER_ONSET_SECONDS_RANGE
        envelope = _sample_envelope(rng, times - rng.uniform(*onset_range))
        chord += (tone * envelope).float()
    noise = torch.from_numpy(rng.standard_normal(num_samples, np.float32))
    return chord + chord.std() * 10 ** (-rng.uniform(*SNR_DB_RANGE) / 20) * noise


def _synthesize_harmonic_tone(rng: np.random.Generator, times: Tensor, sample_rate: int) -> Tensor:
    fundamental_hz = LOWEST_FUNDAMENTAL_HZ * 2 ** rng.uniform(0, NUM_OCTAVES)
    vibrato = rng.choice(VIBRATO_DEPTHS) * (rng.uniform(*VIBRATO_RADIANS_PER_SECOND_RANGE) * times).sin()
    num_harmonics = min(rng.choice(HARMONIC_COUNTS), int(MAX_NORMALIZED_FREQUENCY * sample_rate / fundamental_hz))
    harmonic_numbers = np.arange(1, num_harmonics + 1)
    amplitudes = harmonic_numbers ** -rng.uniform(*ROLLOFF_EXPONENT_RANGE)
    amplitudes *= rng.lognormal(0, AMPLITUDE_LOG_STD, num_harmonics)
    cycle_fractions = (fundamental_hz * (1 + vibrato).cumsum(0) / sample_rate).frac().float()
    phases = 2 * math.pi * torch.tensor(harmonic_numbers)[:, None] * cycle_fractions
    initial_phases = torch.tensor(rng.uniform(*PHASE_RANGE, (num_harmonics, 1)))
    return torch.tensor(amplitudes) @ (phases + initial_phases).sin()


def _sample_envelope(rng: np.random.Generator, seconds_since_onset: Tensor) -> Tensor:
    """Return a linear attack, followed by an exponential decay in half of the notes."""
    attack = (seconds_since_onset / rng.uniform(*ATTACK_SECONDS_RANGE)).clamp(0, 1)
    decay_rate = rng.choice([0, 1]) * rng.random()
    return attack * (-decay_rate * seconds_since_onset).exp()
