"""Measures the distribution of p-values on audio that does not contain the detector's watermark."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from latentmark.attacks import AttackChain, AttackContext
from latentmark.audio.stft import FRAME_RATE
from latentmark.evaluation.adapters import assign_random_key, embed_without_warning
from latentmark.evaluation.dataset import AudioClip, sample_message
from latentmark.evaluation.progress import track_progress
from latentmark.evaluation.report import Report, format_table
from latentmark.mark.grid import PERIOD_FRAMES
from latentmark.results import Detection
from latentmark.watermarker import Watermarker

SIGNIFICANCE_LEVELS = (0.1, 0.01, 0.001)
TOTAL_LABEL = "all"
SAMPLE_RATE = 16_000
SYNTHETIC_NUM_SAMPLES = 3 * SAMPLE_RATE

PERIOD_SECONDS = PERIOD_FRAMES / FRAME_RATE
LOOPS_PER_PERIOD = (1, 2, 3, 6, 20)
SYNCHRONOUS_LOOP_PROBABILITY = 0.7
MIN_LOOP_SECONDS = 0.1
NOISE_CHAINS = ("white:0.001..0.2", "pink:0.01..1", "white:0.1+lowpass:200..4000")
MAX_TONES = 4
TONE_AMPLITUDE = 0.15
TONE_RANGE_HZ = (60, 4000)
SWEEP_RATES_HZ_PER_SECOND = (0, 300)
TREMOLO_DEPTHS = (0, 0.5)
TREMOLO_RANGE_HZ = (2, 12.5)  # the modulation frequencies of the chips
INT16_QUANTIZATION_STEP = 2**-15

ClipSampler = Callable[[np.random.Generator], AudioClip]


def count_false_positives(
    watermarker: Watermarker,
    clips_by_directory: Mapping[Path, Sequence[AudioClip]],
    num_trials: int,
    rng: np.random.Generator,
) -> Report:
    """Divide `num_trials` evenly between the directories and several kinds of synthetic audio.

    A keyed backend gets a new key in each trial. A keyless one is deterministic, so its trials on the same clip are
    not independent.
    """
    samplers = _create_samplers(watermarker, clips_by_directory)
    labels = list(samplers)
    detections_by_label: dict[str, list[Detection]] = {label: [] for label in [*labels, TOTAL_LABEL]}
    for trial_index in track_progress(range(num_trials), "trials"):
        label = labels[trial_index % len(labels)]
        clip = samplers[label](rng)
        detection = assign_random_key(watermarker, rng).detect(clip.waveform, clip.sample_rate)
        detections_by_label[label].append(detection)
        detections_by_label[TOTAL_LABEL].append(detection)

    counts_by_label = {label: _count_detections(detections) for label, detections in detections_by_label.items()}
    rows = [[label, *counts.values()] for label, counts in counts_by_label.items()]
    return Report({"kinds": counts_by_label}, [format_table(["audio", *counts_by_label[TOTAL_LABEL]], rows)])


def _create_samplers(
    watermarker: Watermarker, clips_by_directory: Mapping[Path, Sequence[AudioClip]]
) -> dict[str, ClipSampler]:
    all_clips = [clip for clips in clips_by_directory.values() for clip in clips]
    synthetic_samplers: dict[str, ClipSampler] = {
        "looped": partial(_sample_loop, all_clips),
        "noise": _sample_noise,
        "tones": _sample_tones,
        "silence": _sample_silence,
    }
    if watermarker.keyed:  # without keys, any watermark of this model is a true positive
        synthetic_samplers["another key's mark"] = partial(_sample_watermarked_clip, all_clips, watermarker)

    directory_samplers: dict[str, ClipSampler] = {}
    for directory, clips in clips_by_directory.items():
        label = str(directory)
        if label in synthetic_samplers or label == TOTAL_LABEL:
            label = f"./{label}"  # unique, since Path removes this prefix from the other labels
        directory_samplers[label] = partial(_choose_clip, clips)
    return directory_samplers | synthetic_samplers


def _count_detections(detections: Sequence[Detection]) -> dict[str, int]:
    counts = {"trials": len(detections), "detected": sum(detection.detected for detection in detections)}
    for level in SIGNIFICANCE_LEVELS:
        counts[f"p below {level}"] = sum(detection.p_value < level for detection in detections)
    return counts


def _choose_clip(clips: Sequence[AudioClip], rng: np.random.Generator) -> AudioClip:
    return clips[int(rng.integers(len(clips)))]


def _sample_loop(clips: Sequence[AudioClip], rng: np.random.Generator) -> AudioClip:
    """Repeat the start of a clip for two code periods. A loop length that divides the period is the worst case."""
    clip = _choose_clip(clips, rng)
    if rng.random() < SYNCHRONOUS_LOOP_PROBABILITY:
        loop_seconds = PERIOD_SECONDS / rng.choice(LOOPS_PER_PERIOD)
    else:
        loop_seconds = rng.uniform(MIN_LOOP_SECONDS, PERIOD_SECONDS)
    loop = clip.truncate(loop_seconds).waveform
    num_repeats = math.ceil(2 * PERIOD_SECONDS * clip.sample_rate / loop.shape[1])
    return AudioClip(loop.repeat(1, num_repeats), clip.sample_rate)


def _sample_noise(rng: np.random.Generator) -> AudioClip:
    add_noise = AttackChain(str(rng.choice(NOISE_CHAINS)))
    return AudioClip(add_noise(torch.zeros(1, SYNTHETIC_NUM_SAMPLES), AttackContext(SAMPLE_RATE, rng)), SAMPLE_RATE)


def _sample_tones(rng: np.random.Generator) -> AudioClip:
    """Sum up to MAX_TONES steady or swept sinusoids, with or without tremolo."""
    times = np.arange(SYNTHETIC_NUM_SAMPLES) / SAMPLE_RATE
    shape = (rng.integers(1, MAX_TONES + 1), 1)
    frequencies = rng.uniform(*TONE_RANGE_HZ, shape) + rng.choice(SWEEP_RATES_HZ_PER_SECOND, shape) * times
    tremolo = 1 + rng.choice(TREMOLO_DEPTHS) * np.sin(2 * np.pi * rng.uniform(*TREMOLO_RANGE_HZ) * times)
    tones = np.sin(2 * np.pi * frequencies * times).sum(0, keepdims=True)
    return AudioClip(torch.from_numpy(TONE_AMPLITUDE * tremolo * tones).float(), SAMPLE_RATE)


def _sample_silence(rng: np.random.Generator) -> AudioClip:
    """Return digital silence or 16-bit dither, with equal probability."""
    amplitude = rng.integers(2) * INT16_QUANTIZATION_STEP
    dither = rng.integers(-1, 2, (1, SYNTHETIC_NUM_SAMPLES))
    return AudioClip(torch.from_numpy(amplitude * dither).float(), SAMPLE_RATE)


def _sample_watermarked_clip(
    clips: Sequence[AudioClip], watermarker: Watermarker, rng: np.random.Generator
) -> AudioClip:
    clip = _choose_clip(clips, rng)
    message = sample_message(rng, watermarker.bits)
    return AudioClip(embed_without_warning(watermarker, clip.waveform, clip.sample_rate, message), clip.sample_rate)
