"""DeltaMark's and NeuMark's benchmarks, for several methods on the same clips."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from latentmark.errors import LatentmarkError
from latentmark.evaluation.adapters import WatermarkAdapter
from latentmark.evaluation.dataset import AudioClip, sample_message
from latentmark.evaluation.intervals import Estimate
from latentmark.evaluation.metrics import METRIC_DECIMALS
from latentmark.evaluation.report import Report, format_table
from latentmark.evaluation.runner import TrialResult, embed_dataset, measure_quality, run_trials, validate_attacks
from latentmark.evaluation.suites import PaperSuite
from latentmark.models.keyless import MESSAGE_BITS

NOT_RUN = "not run"

# Indexed by attack (or by the label of a group of attacks), then by model name, then by metric name.
MetricTable = dict[str, dict[str, dict[str, float]]]
# Indexed by model name, then by reference, then by metric name.
QualityTable = dict[str, dict[str, dict[str, Estimate]]]


def run_paper_suite(
    suite: PaperSuite,
    adapter_loaders: Mapping[str, Callable[[], WatermarkAdapter]],
    clips: Sequence[AudioClip],
    max_controls: int | None,
    seed: int,
    device: torch.device,
) -> Report:
    """Run `suite` on the mono mix of `clips`. A model or an attack that cannot run is reported with the cause.

    Args:
        suite: The attacks and metrics.
        adapter_loaders: By model name, a function that loads the model.
        clips: Every model embeds the same message in a clip.
        max_controls: How many clips are also attacked without a watermark. None means all.
        seed: Of the messages and of the attacks' random parameters.
        device: Runs the attacks' neural codecs.
    """
    validate_attacks(suite.attacks)
    clips = [clip.to_mono() for clip in clips]
    rng = np.random.default_rng(seed)
    messages = [sample_message(rng, MESSAGE_BITS) for _ in clips]

    datasets = {}
    quality: QualityTable = {}
    errors: dict[str, str] = {}
    for name, load_adapter in adapter_loaders.items():
        try:
            adapter = load_adapter()
            if adapter.bits != MESSAGE_BITS:
                raise LatentmarkError(f"it carries {adapter.bits} bits, and the papers' suites need {MESSAGE_BITS}")
            dataset = embed_dataset(adapter, clips, messages)
            quality[name] = measure_quality(dataset)
            datasets[name] = dataset
        except LatentmarkError as error:
            errors[name] = str(error)

    results = run_trials(datasets, clips[:max_controls], suite.attacks, seed, device)
    # An attack is reported for all models or for none, so that their totals and means are comparable.
    attack_errors = {result.attack: result.error for result in results if result.error is not None}
    errors |= attack_errors
    attack_metrics: MetricTable = {}
    for result in results:
        if result.attack not in attack_errors:
            attack_metrics.setdefault(result.attack, {})[result.model_name] = compute_paper_metrics(result)
    group_means = _average_attack_groups(suite, attack_metrics, list(datasets))

    blocks = [
        f"{len(clips)} clips. Each cell gives {suite.legend}.",
        _format_attack_table(suite, list(adapter_loaders), attack_metrics, group_means),
        _format_quality_table(list(adapter_loaders), quality),
    ]
    if errors:
        blocks.append(_format_error_table(errors))
    metrics = {
        "clips": len(clips),
        "quality": quality,
        "attacks": attack_metrics,
        "averages": group_means,
        "not_run": errors,
    }
    return Report(metrics, blocks)


def compute_paper_metrics(result: TrialResult) -> dict[str, float]:
    """Return both papers' metrics.

    A full message (DeltaMark) is a detection whose best guess has no bit error. Det (NeuMark) averages the probability
    of a watermark on watermarked clips with the probability of none on the controls.
    """
    bit_errors = np.array(result.count_bit_errors())
    is_detected = np.array([detection.detected for detection in result.detections])
    watermarked_presence = np.mean([detection.presence_probability for detection in result.detections])
    control_presence = np.mean([detection.presence_probability for detection in result.control_detections])
    return {
        "true_positives": float(is_detected.mean()),
        "full_messages": float((is_detected & (bit_errors == 0)).mean()),
        "det": float(watermarked_presence + 1 - control_presence) / 2,
        "bit": float(1 - bit_errors.mean() / result.bits),
        "false_positives": result.count_false_positives(),
        "unmarked": len(result.control_detections),
    }


def _format_group_label(group_name: str) -> str:
    return f"mean, {group_name}"


def _average_attack_groups(suite: PaperSuite, attack_metrics: MetricTable, model_names: list[str]) -> MetricTable:
    """Average the suite's metrics over each group of attacks that ran completely."""
    group_means: MetricTable = {}
    for group_name, attacks in suite.attack_groups.items():
        if all(attack in attack_metrics for attack in attacks):
            group_means[_format_group_label(group_name)] = {
                model_name: {
                    metric: float(np.mean([attack_metrics[attack][model_name][metric] for attack in attacks]))
                    for metric in suite.metric_names
                }
                for model_name in model_names
            }
    return group_means


def _format_attack_table(
    suite: PaperSuite, model_names: list[str], attack_metrics: MetricTable, group_means: MetricTable
) -> str:
    all_metrics = attack_metrics | group_means

    def format_metrics(label: str, model_name: str) -> str:
        metrics = all_metrics.get(label, {}).get(model_name)
        if metrics is None:
            return NOT_RUN
        return " / ".join(format(metrics[name], suite.format_spec) for name in suite.metric_names)

    def format_false_positives(model_name: str) -> str:
        column = [row[model_name] for row in attack_metrics.values() if model_name in row]
        if not column:
            return NOT_RUN
        num_false_positives = sum(metrics["false_positives"] for metrics in column)
        return f"{num_false_positives} of {sum(metrics['unmarked'] for metrics in column)}"

    labels = [*suite.attacks, *map(_format_group_label, suite.attack_groups)]
    rows = [[label, *(format_metrics(label, name) for name in model_names)] for label in labels]
    rows.append(["false positives", *map(format_false_positives, model_names)])
    return format_table(["attack", *model_names], rows)


def _format_quality_table(model_names: list[str], quality: QualityTable) -> str:
    def format_scores(metric: str, model_name: str) -> str:
        if model_name not in quality:
            return NOT_RUN
        values = [scores[metric].value for scores in quality[model_name].values() if metric in scores]
        return " / ".join(f"{value:.{METRIC_DECIMALS[metric]}f}" for value in values)

    rows = [[metric, *(format_scores(metric, name) for name in model_names)] for metric in METRIC_DECIMALS]
    return format_table(["against the original / the reconstruction", *model_names], rows)


def _format_error_table(errors: dict[str, str]) -> str:
    names_by_error = defaultdict(list)
    for name, error in errors.items():
        names_by_error[error].append(name)
    return format_table([NOT_RUN, "cause"], [[" ".join(names), error] for error, names in names_by_error.items()])
