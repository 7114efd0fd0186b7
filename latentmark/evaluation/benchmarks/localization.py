"""Measures `Detection.segments` on splices of watermarked and unwatermarked audio."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from latentmark.attacks import AttackChain, AttackContext
from latentmark.audio.resample import resample_to_mono
from latentmark.evaluation.adapters import assign_random_key, embed_without_warning
from latentmark.evaluation.dataset import AudioClip
from latentmark.evaluation.intervals import Estimate, estimate_mean
from latentmark.evaluation.progress import track_progress
from latentmark.evaluation.report import Report, format_table
from latentmark.evaluation.runner import validate_attacks
from latentmark.results import Segment
from latentmark.watermarker import Watermarker

CHUNKS_PER_SPLICE = 5
MIN_CHUNK_SECONDS = 2.0
MAX_CHUNK_SECONDS = 4.0
SOURCE_CLIP_SECONDS = MAX_CHUNK_SECONDS + 1  # leaves room for a random offset
WATERMARKED_PROBABILITY = 0.7
RANDOM_MESSAGE_LIMIT = 2**16
SEQUENTIAL_MESSAGE_BITS = 32


class SourceClip(NamedTuple):
    original: AudioClip
    watermarked: AudioClip
    message: int


class TrueSegment(NamedTuple):
    start_seconds: float
    end_seconds: float
    message: int


@dataclass(frozen=True)
class LocalizationMetrics:
    """The accuracy of the segments after one attack. The fields are JSON keys.

    Attributes:
        overlap: The mean intersection over union of the watermarked chunks.
        missed: The number of watermarked chunks that no segment with their message overlaps.
        wrong_messages: The number of segments with a message that is not in their splice.
    """

    overlap: Estimate
    missed: int
    wrong_messages: int


def measure_localization(
    watermarker: Watermarker, clips: Sequence[AudioClip], attacks: Sequence[str], num_splices: int, seed: int
) -> Report:
    """Measure the same splices twice: with random messages, and with the sequential messages 1, 2, 3 and so on.

    Sequential messages are the harder case: they have equal leading bytes, and so share most of their chips.

    Args:
        watermarker: All chunks of a splice have one key.
        clips: Each is at least MAX_CHUNK_SECONDS long, and gets its own message.
        attacks: Attack chains, applied to the whole splice.
        num_splices: For each attack and kind of message.
        seed: Of the messages, the splices and the attacks' random parameters.
    """
    validate_attacks(attacks)
    rng = np.random.default_rng(seed)
    random_messages = rng.integers(RANDOM_MESSAGE_LIMIT, size=len(clips)).tolist()
    random_metrics = _measure_attacks(watermarker, clips, random_messages, attacks, num_splices, seed)

    if SEQUENTIAL_MESSAGE_BITS in watermarker.implementation.payload_bit_counts:
        watermarker = assign_random_key(watermarker, rng, bits=SEQUENTIAL_MESSAGE_BITS)
    sequential_messages = range(1, len(clips) + 1)
    sequential_metrics = _measure_attacks(watermarker, clips, sequential_messages, attacks, num_splices, seed)

    header = ["messages", "attack", "watermarked chunks", "intersection over union", "missed", "wrong messages"]
    rows = [
        [kind, attack, row.overlap.count, row.overlap.format(decimals=3), row.missed, row.wrong_messages]
        for kind, metrics_by_attack in (("random", random_metrics), ("sequential", sequential_metrics))
        for attack, row in metrics_by_attack.items()
    ]
    return Report({"attacks": random_metrics, "sequential_messages": sequential_metrics}, [format_table(header, rows)])


def compute_iou(start_seconds: float, end_seconds: float, message: int, segments: Sequence[Segment]) -> float:
    """Return the intersection over union of a time interval and all the segments that have `message`."""
    matches = [segment for segment in segments if segment.message == message]
    intersection = sum(max(min(match.end, end_seconds) - max(match.start, start_seconds), 0) for match in matches)
    union = end_seconds - start_seconds + sum(match.end - match.start for match in matches) - intersection
    return intersection / union


def _measure_attacks(
    watermarker: Watermarker,
    clips: Sequence[AudioClip],
    messages: Sequence[int],
    attacks: Sequence[str],
    num_splices: int,
    seed: int,
) -> dict[str, LocalizationMetrics]:
    sources = []
    for clip, message in zip(clips, messages, strict=True):
        watermarked = embed_without_warning(watermarker, clip.waveform, clip.sample_rate, message)
        sources.append(SourceClip(clip, AudioClip(watermarked, clip.sample_rate), message))
    return {attack: _measure_attack(watermarker, sources, attack, num_splices, seed) for attack in attacks}


def _measure_attack(
    watermarker: Watermarker, sources: Sequence[SourceClip], attack: str, num_splices: int, seed: int
) -> LocalizationMetrics:
    chain = AttackChain(attack)
    splice_rng = np.random.default_rng(seed)  # every attack gets the same splices
    ious = []
    num_wrong_messages = 0
    for splice_index in track_progress(range(num_splices), attack):
        splice, true_segments = _create_splice(sources, splice_index, splice_rng)
        attack_rng = np.random.default_rng([seed, splice_index])
        attacked = chain(splice.waveform, AttackContext(splice.sample_rate, attack_rng, device=watermarker.device))
        segments = watermarker.detect(attacked, splice.sample_rate).segments
        ious += [compute_iou(*true_segment, segments) for true_segment in true_segments]
        valid_messages = {None, *(true_segment.message for true_segment in true_segments)}
        num_wrong_messages += sum(segment.message not in valid_messages for segment in segments)
    return LocalizationMetrics(estimate_mean(ious), ious.count(0), num_wrong_messages)


def _create_splice(
    sources: Sequence[SourceClip], splice_index: int, rng: np.random.Generator
) -> tuple[AudioClip, list[TrueSegment]]:
    """Concatenate random mono chunks of distinct sources. At least one chunk is watermarked."""
    source_indices = rng.choice(len(sources), min(CHUNKS_PER_SPLICE, len(sources)), replace=False)
    sample_rate = sources[source_indices[0]].original.sample_rate
    always_watermarked_position = splice_index % len(source_indices)
    chunks = []
    true_segments = []
    start_sample = 0
    for position, source_index in enumerate(source_indices):
        source = sources[source_index]
        is_watermarked = rng.random() < WATERMARKED_PROBABILITY or position == always_watermarked_position
        clip = source.watermarked if is_watermarked else source.original
        waveform = resample_to_mono(clip.waveform, clip.sample_rate, sample_rate)
        num_samples = round(rng.uniform(MIN_CHUNK_SECONDS, MAX_CHUNK_SECONDS) * sample_rate)
        offset = rng.integers(waveform.shape[1] - num_samples + 1)
        chunks.append(waveform[:, offset : offset + num_samples])
        end_sample = start_sample + num_samples
        if is_watermarked:
            true_segments.append(TrueSegment(start_sample / sample_rate, end_sample / sample_rate, source.message))
        start_sample = end_sample
    return AudioClip(torch.cat(chunks, dim=1), sample_rate), true_segments
