"""The main benchmark: one method's quality, and its accuracy after each attack."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from latentmark.evaluation.adapters import WatermarkAdapter
from latentmark.evaluation.dataset import AudioClip, sample_message
from latentmark.evaluation.intervals import Estimate, estimate_mean, estimate_proportion
from latentmark.evaluation.metrics import METRIC_DECIMALS
from latentmark.evaluation.report import Report, format_table
from latentmark.evaluation.runner import TrialResult, embed_dataset, measure_quality, run_trials, validate_attacks

ATTACK_TABLE_HEADER = [
    "attack",
    "detected, %",
    "bit accuracy, %",
    "message accuracy, %",
    "wrong messages",
    "false positives",
]


@dataclass(frozen=True)
class RobustnessConfig:
    """What the main benchmark measures.

    Attributes:
        attacks: Attack chains.
        device: Runs the attacks' neural codecs.
        max_controls: How many clips are also attacked without a watermark. None means all.
        max_quality_clips: How many clips have their quality measured. None means all.
        is_music: Selects the quality metrics for music.
        seed: Of the attacks' random parameters.
    """

    attacks: Sequence[str]
    device: torch.device
    max_controls: int | None = None
    max_quality_clips: int | None = None
    is_music: bool = False
    seed: int = 0


@dataclass(frozen=True)
class AttackMetrics:
    """The accuracy after one attack. The fields are JSON keys.

    Attributes:
        detected: The true-positive rate.
        bit_accuracy: Of the best guess. None for a method that carries no message.
        message_accuracy: The fraction of clips for which the method reports the embedded message.
        wrong_messages: The number of clips for which it reports another message.
        false_positives: The number of detections in the controls.
        unmarked_clips: The number of controls.
    """

    detected: Estimate
    bit_accuracy: Estimate | None
    message_accuracy: Estimate
    wrong_messages: int
    false_positives: int
    unmarked_clips: int


def measure_robustness(
    adapter: WatermarkAdapter, clips: Sequence[AudioClip], config: RobustnessConfig, rng: np.random.Generator
) -> Report:
    """Embed a random message in each clip, and measure the quality and the accuracy after each attack."""
    validate_attacks(config.attacks)
    messages = [sample_message(rng, adapter.bits) for _ in clips]
    dataset = embed_dataset(adapter, clips, messages)
    quality = measure_quality(dataset, config.max_quality_clips, is_music=config.is_music)
    results = run_trials({"model": dataset}, clips[: config.max_controls], config.attacks, config.seed, config.device)

    metrics_by_attack: dict[str, AttackMetrics | dict[str, str]] = {}
    rows: list[list[object]] = []
    for result in results:
        if result.error is None:
            metrics = compute_attack_metrics(result)
            metrics_by_attack[result.attack] = metrics
            rows.append([result.attack, *_format_attack_metrics(metrics)])
        else:
            metrics_by_attack[result.attack] = {"not_run": result.error}
            rows.append([result.attack, f"not run: {result.error}"])

    blocks = [f"{len(clips)} clips. Parentheses give 95% confidence intervals."]
    if quality["original"]:
        blocks.append(_format_quality_table(quality))
    blocks.append(format_table(ATTACK_TABLE_HEADER, rows))
    return Report({"clips": len(clips), "quality": quality, "attacks": metrics_by_attack}, blocks)


def compute_attack_metrics(result: TrialResult) -> AttackMetrics:
    pairs = zip(result.detections, result.messages, strict=True)
    is_correct = [detection.payload == (message, result.bits) for detection, message in pairs]
    num_reported = sum(detection.payload is not None for detection in result.detections)
    bit_accuracy = None
    if result.bits > 0:
        bit_accuracy = estimate_mean([1 - num_errors / result.bits for num_errors in result.count_bit_errors()])
    return AttackMetrics(
        detected=estimate_proportion([detection.detected for detection in result.detections]),
        bit_accuracy=bit_accuracy,
        message_accuracy=estimate_proportion(is_correct),
        wrong_messages=num_reported - sum(is_correct),
        false_positives=result.count_false_positives(),
        unmarked_clips=len(result.control_detections),
    )


def _format_attack_metrics(metrics: AttackMetrics) -> list[object]:
    return [
        metrics.detected.format_percent(),
        metrics.bit_accuracy.format_percent() if metrics.bit_accuracy else "",
        metrics.message_accuracy.format_percent(),
        metrics.wrong_messages,
        f"{metrics.false_positives} of {metrics.unmarked_clips}",
    ]


def _format_quality_table(quality: dict[str, dict[str, Estimate]]) -> str:
    rows = []
    for name, estimate in quality["original"].items():
        decimals = METRIC_DECIMALS[name]
        cells = [scores[name].format(decimals=decimals) if name in scores else "" for scores in quality.values()]
        rows.append([name, *cells, estimate.count])
    return format_table(["quality", *(f"against the {reference}" for reference in quality), "clips"], rows)
