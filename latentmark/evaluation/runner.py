"""The benchmark loop: embed watermarks, measure their quality, apply attacks and detect."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from latentmark.attacks import AttackChain, AttackContext
from latentmark.attacks.chain import ValueRange
from latentmark.errors import LatentmarkError
from latentmark.evaluation.adapters import TrialDetection, WatermarkAdapter
from latentmark.evaluation.dataset import AudioClip
from latentmark.evaluation.intervals import Estimate, estimate_mean
from latentmark.evaluation.metrics import METRIC_DECIMALS, compute_quality_metrics
from latentmark.evaluation.progress import track_progress


@dataclass(frozen=True)
class WatermarkedDataset:
    """One method's output. The three sequences are parallel."""

    adapter: WatermarkAdapter
    originals: Sequence[AudioClip]
    messages: Sequence[int]
    watermarked_clips: Sequence[AudioClip]


@dataclass(frozen=True)
class TrialResult:
    """One method's detections after one attack.

    Attributes:
        model_name: The key of the method's dataset in the call to `run_trials`.
        attack: The text of the attack chain.
        bits: The size of the messages.
        messages: The message embedded in each clip.
        detections: One for each watermarked clip.
        control_detections: One for each unwatermarked clip.
        error: Why the attack could not run, in which case there are no detections.
    """

    model_name: str
    attack: str
    bits: int
    messages: Sequence[int]
    detections: list[TrialDetection] = field(default_factory=list)
    control_detections: list[TrialDetection] = field(default_factory=list)
    error: str | None = None

    def count_bit_errors(self) -> list[int]:
        """Return the Hamming distance between each clip's best guess and its message."""
        pairs = zip(self.detections, self.messages, strict=True)
        return [(detection.best_guess ^ message).bit_count() for detection, message in pairs]

    def count_false_positives(self) -> int:
        return sum(detection.detected for detection in self.control_detections)


def validate_attacks(attacks: Sequence[str]) -> None:
    """Parse every attack, so that a syntax error is raised before the benchmark starts."""
    for attack in attacks:
        AttackChain(attack)


def embed_dataset(adapter: WatermarkAdapter, clips: Sequence[AudioClip], messages: Sequence[int]) -> WatermarkedDataset:
    pairs = zip(track_progress(clips, "embedding"), messages, strict=True)
    watermarked_clips = [adapter.embed(clip, message, index) for index, (clip, message) in enumerate(pairs)]
    return WatermarkedDataset(adapter, clips, messages, watermarked_clips)


def run_trials(
    datasets: Mapping[str, WatermarkedDataset],
    control_clips: Sequence[AudioClip],
    attacks: Sequence[str],
    seed: int,
    device: torch.device,
) -> list[TrialResult]:
    """Apply each attack to every dataset and to the controls, and run each dataset's detector on the output.

    Args:
        datasets: By model name. Clips with the same index get the same random attack parameters.
        control_clips: Unwatermarked clips. They are attacked once, for all models.
        attacks: Attack chains. One that raises a LatentmarkError gives results with `error` set.
        seed: With an attack's text, determines its random parameters.
        device: Runs the neural codecs.

    Returns:
        A result for each attack and model, ordered by attack.
    """
    control_attacker = ClipAttacker(control_clips, control_clips, seed, device)
    attackers = {
        name: ClipAttacker(dataset.watermarked_clips, dataset.originals, seed, device)
        for name, dataset in datasets.items()
    }
    results = []
    for attack in track_progress(attacks, "attacks"):
        for name, dataset in datasets.items():
            adapter = dataset.adapter
            try:
                detections = _detect_clips(adapter, attackers[name].apply_attack(attack))
                control_detections = _detect_clips(adapter, control_attacker.apply_attack(attack))
            except LatentmarkError as error:
                result = TrialResult(name, attack, adapter.bits, dataset.messages, error=str(error))
            else:
                result = TrialResult(name, attack, adapter.bits, dataset.messages, detections, control_detections)
            results.append(result)
    return results


class ClipAttacker:
    """Applies one attack after another to the same clips, and caches the latest output.

    `X,times=N` directly after `X,times=N-1` costs one pass: it continues from the cached output.
    """

    def __init__(
        self, clips: Sequence[AudioClip], originals: Sequence[AudioClip], seed: int, device: torch.device
    ) -> None:
        self._clips = clips
        self._originals = originals
        self._seed = seed
        self._device = device
        self._cached_attack: str | None = None
        self._cached_output: list[AudioClip] = []

    def apply_attack(self, attack: str) -> list[AudioClip]:
        if attack == self._cached_attack:
            return self._cached_output
        chain = AttackChain(attack)
        inputs = self._clips
        if self._cached_attack and (next_pass := _find_next_pass(AttackChain(self._cached_attack), chain)):
            chain = next_pass
            inputs = self._cached_output

        # Seeding with the text makes an attack's draws independent of its position in the list.
        rng = np.random.default_rng([self._seed, zlib.crc32(attack.encode())])
        outputs = []
        for clip, original in zip(track_progress(inputs, attack), self._originals, strict=True):
            context = AttackContext(clip.sample_rate, rng, original.waveform, device=self._device)
            outputs.append(AudioClip(chain(clip.waveform, context), clip.sample_rate))
        self._cached_attack = attack
        self._cached_output = outputs
        return outputs


def measure_quality(
    dataset: WatermarkedDataset, max_clips: int | None = None, *, is_music: bool = False
) -> dict[str, dict[str, Estimate]]:
    """Return the metrics against the "original" and, for a method that resynthesizes, its "reconstruction"."""
    originals = dataset.originals[:max_clips]
    watermarked_clips = dataset.watermarked_clips[:max_clips]
    quality = {"original": estimate_mean_quality(originals, watermarked_clips, is_music=is_music)}
    reconstructions = [clip for clip in map(dataset.adapter.reconstruct, originals) if clip is not None]
    if reconstructions:
        quality["reconstruction"] = estimate_mean_quality(reconstructions, watermarked_clips, is_music=is_music)
    return quality


def estimate_mean_quality(
    references: Sequence[AudioClip], degraded_clips: Sequence[AudioClip], *, is_music: bool = False
) -> dict[str, Estimate]:
    """Average each metric over the clips for which it is defined."""
    scores_by_metric: dict[str, list[float]] = {name: [] for name in METRIC_DECIMALS}
    for reference, degraded in zip(track_progress(references, "quality"), degraded_clips, strict=True):
        scores = compute_quality_metrics(
            reference.waveform, degraded.waveform, reference.sample_rate, is_music=is_music
        )
        for name, score in scores.items():
            scores_by_metric[name].append(score)
    return {name: estimate_mean(values) for name, values in scores_by_metric.items() if values}


def _detect_clips(adapter: WatermarkAdapter, clips: Sequence[AudioClip]) -> list[TrialDetection]:
    return [adapter.detect(clip, index) for index, clip in enumerate(clips)]


def _find_next_pass(previous_chain: AttackChain, chain: AttackChain) -> AttackChain | None:
    """If `chain` is one step with exactly one more pass than `previous_chain`, return a single pass of that step."""
    if len(previous_chain.steps) != 1:
        return None
    [step] = previous_chain.steps
    if step.times.low != step.times.high:
        return None
    num_passes = step.times.low + 1
    if chain.steps != (replace(step, times=ValueRange(num_passes, num_passes)),):
        return None
    return AttackChain([replace(step, times=ValueRange(1, 1))])
