"""Test audio."""

import numpy as np
import soxr
import torch

from latentmark import samples
from latentmark.attacks import AttackChain, AttackContext

KEY = "a key for tests"
SAMPLE_RATE = 16_000


def load_speech(sample_rate, seconds=None):
    """Return the bundled sample as float32. To reach `seconds`, it is cut, or repeated at varying speeds."""
    audio, native_sample_rate = samples.speech()
    waveform = audio[0].numpy()
    repeats = [soxr.resample(waveform, native_sample_rate, sample_rate)]
    if seconds is None:
        return repeats[0]
    while sum(map(len, repeats)) < seconds * sample_rate:
        speed = 0.85 + len(repeats) * 0.037 % 0.3
        repeats.append(soxr.resample(waveform, native_sample_rate * speed, sample_rate))
    return np.concatenate(repeats)[: round(seconds * sample_rate)]


def apply_attack(audio, chain_text, sample_rate=SAMPLE_RATE, seed=0):
    """Attack a mono NumPy waveform."""
    context = AttackContext(sample_rate, np.random.default_rng(seed))
    return AttackChain(chain_text)(torch.from_numpy(audio)[None], context)[0].numpy()
