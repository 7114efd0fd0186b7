"""Generates the benchmark pages' tables from the JSON files in docs/results.

A page marks each generated block with `<!-- generated: NAME -->` and `<!-- end -->`, where NAME is a key of BLOCKS.
"""

import json
import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from latentmark.evaluation.benchmarks.latency import format_latency_table
from latentmark.evaluation.intervals import Estimate
from latentmark.evaluation.metrics import METRIC_DECIMALS
from latentmark.evaluation.report import format_table
from latentmark.evaluation.suites import NEUMARK_EDITS, list_repeated_attacks

DOCS_DIRECTORY = Path(__file__).parent
RESULTS_DIRECTORY = DOCS_DIRECTORY / "results"
PAGES = [DOCS_DIRECTORY / name for name in ("benchmarks.md", "paper-benchmarks.md", "threats.md")]
BLOCK_PATTERN = re.compile(r"<!-- generated: ([\w-]+) -->\n.*?<!-- end -->", re.DOTALL)

QUALITY_HEADER = ["PESQ", "ViSQOL", "STOI", "SI-SNR, dB"]
CURVE_ATTACKS = ["noise:10", "lyra:3.2", "mimi:8"]
# The main run is each curve's point at the default setting.
STRENGTH_RUNS = {0.5: "strength-0.5", 0.75: "strength-0.75", 1: "main", 1.5: "strength-1.5"}
LENGTH_RUNS = {1: "length-1", 2: "length-2", 3: "main", 5: "length-5", 8: "length-8"}
REPEATED_CODECS = {"Mimi, 4.4 kbps": "mimi:32", "Lyra, 9.2 kbps": "lyra:9.2"}
OTHER_AUDIO_RUNS = {
    "studio48k": "VCTK, studio speech at 48 kHz",
    "phone8k": "Spanish and Italian prompts at 8 kHz",
    "piper": "three Piper voices",
    "music": "four music tracks",
}
BASELINE_RUNS = {"main": "latentmark", "perth": "Perth", "aware": "AWARE"}
MIMI_BACKENDS = ["mimi", "mimi-rvq"]
KEYLESS_MODELS = ["deltamark-mimi", "neumark-mimi"]
THREAT_LABELS = {
    "nothing": "none",
    "embed the opposite of what the reader sees in them": "embed the negated chips estimated from those clips",
    "copy what it sees in one clip onto an unmarked one": "copy one clip's estimated chips to an unwatermarked clip",
}


@cache
def load_result(name: str) -> dict[str, Any]:
    return json.loads((RESULTS_DIRECTORY / f"{name}.json").read_text(encoding="utf-8"))


def get_message_accuracy(run_name: str, attack: str) -> Estimate:
    return Estimate(**load_result(run_name)["attacks"][attack]["message_accuracy"])


def format_accuracies(run_name: str, attacks: Sequence[str]) -> list[str]:
    return [get_message_accuracy(run_name, attack).format_percent() for attack in attacks]


def format_quality_means(scores: dict[str, Any]) -> list[str]:
    """Return a cell for each column of QUALITY_HEADER, which is empty if the metric was not measured."""
    return [
        f"{scores[metric]['value']:.{decimals}f}" if metric in scores else ""
        for metric, decimals in METRIC_DECIMALS.items()
    ]


def format_quality_intervals(scores: dict[str, Any]) -> list[str]:
    return [Estimate(**scores[metric]).format(decimals=decimals) for metric, decimals in METRIC_DECIMALS.items()]


def format_percent(fraction: float) -> str:
    return f"{round(100 * fraction, 1):g}"


def quote_names(names: Sequence[str]) -> list[str]:
    return [f"`{name}`" for name in names]


def format_columns(header: Sequence[str], labels: Sequence[str], columns: Sequence[Sequence[object]]) -> str:
    """Return a table that is given column by column, with `labels` as the first column."""
    return format_table(header, list(zip(labels, *columns, strict=True)))


def sum_over_attacks(run_name: str, key: str, attacks: Sequence[str]) -> int:
    return sum(load_result(run_name)["attacks"][attack][key] for attack in attacks)


def format_error_counts(run_name: str, attacks: Sequence[str]) -> tuple[str, str]:
    """Return the wrong messages and the false positives over `attacks`, each with its number of trials."""
    num_trials = load_result(run_name)["clips"] * len(attacks)
    num_controls = sum_over_attacks(run_name, "unmarked_clips", attacks)
    return (
        f"{sum_over_attacks(run_name, 'wrong_messages', attacks)} of {num_trials}",
        f"{sum_over_attacks(run_name, 'false_positives', attacks)} of {num_controls}",
    )


def generate_quality() -> str:
    return format_table(QUALITY_HEADER, [format_quality_intervals(load_result("main")["quality"]["original"])])


def generate_words() -> str:
    result = load_result("words")
    error_rates = [f"{100 * error_rate:.2f}" for error_rate in result["error_rates"].values()]
    row = [result["words"], *error_rates, Estimate(**result["rise"]).format(scale=100, decimals=2)]
    return format_table(["words", "word error rate, %: original", "watermarked", "increase, points"], [row])


def generate_robustness() -> str:
    all_attacks = load_result("main")["attacks"]
    single_pass_attacks = [attack for attack in all_attacks if "times=" not in attack]
    error_free_attacks = [attack for attack in single_pass_attacks if get_message_accuracy("main", attack).value == 1]
    rows = [
        [
            f"`{attack}`",
            Estimate(**all_attacks[attack]["detected"]).format_percent(),
            f"{100 * all_attacks[attack]['bit_accuracy']['value']:.1f}",
            get_message_accuracy("main", attack).format_percent(),
        ]
        for attack in single_pass_attacks
        if attack not in error_free_attacks
    ]
    wrong_messages, false_positives = format_error_counts("main", list(all_attacks))
    return "\n\n".join(
        [
            f"Message accuracy is {get_message_accuracy('main', error_free_attacks[0]).format_percent()} after each "
            f"of these attacks: {', '.join(quote_names(error_free_attacks))}.",
            format_table(["attack", "detected, %", "bit accuracy, %", "message accuracy, %"], rows),
            f"Over all attacks, {wrong_messages} trials gave a wrong message, and {false_positives} trials on "
            "unwatermarked clips gave a detection.",
        ]
    )


def generate_long_messages() -> str:
    result = load_result("bits-64")
    attacks = list(result["attacks"])
    return format_table(["clips", *quote_names(attacks)], [[result["clips"], *format_accuracies("bits-64", attacks)]])


def generate_passes() -> str:
    rows = [
        [label, *format_accuracies("main", list_repeated_attacks(attack))] for label, attack in REPEATED_CODECS.items()
    ]
    return format_table(["codec", "1 pass", "2 passes", "3 passes", "4 passes"], rows)


def generate_strength() -> str:
    rows = [
        [
            strength,
            *format_accuracies(run_name, CURVE_ATTACKS),
            *format_quality_means(load_result(run_name)["quality"]["original"]),
        ]
        for strength, run_name in STRENGTH_RUNS.items()
    ]
    return format_table(["strength", *quote_names(CURVE_ATTACKS), *QUALITY_HEADER], rows)


def generate_length() -> str:
    attacks = ["none", *CURVE_ATTACKS]
    rows = [
        [seconds, load_result(run_name)["clips"], *format_accuracies(run_name, attacks)]
        for seconds, run_name in LENGTH_RUNS.items()
    ]
    return format_table(["seconds", "clips", *quote_names(attacks)], rows)


def generate_other_audio() -> str:
    attacks = ["none", "mimi:32"]
    rows = [
        [
            label,
            load_result(run_name)["clips"],
            *format_accuracies(run_name, attacks),
            *format_quality_means(load_result(run_name)["quality"]["original"]),
        ]
        for run_name, label in OTHER_AUDIO_RUNS.items()
    ]
    return format_table(["audio", "clips", *quote_names(attacks), *QUALITY_HEADER], rows)


def generate_baselines() -> str:
    attacks = list(load_result("perth")["attacks"])
    columns = []
    for run_name in BASELINE_RUNS:
        result = load_result(run_name)
        has_message = result["attacks"]["none"]["bit_accuracy"] is not None
        wrong_messages, false_positives = format_error_counts(run_name, attacks)
        columns.append(
            [
                result["clips"],
                *format_quality_means(result["quality"]["original"]),
                *(format_percent(get_message_accuracy(run_name, attack).value) for attack in attacks),
                wrong_messages if has_message else "",
                false_positives,
            ]
        )
    labels = ["clips", *QUALITY_HEADER, *quote_names(attacks), "wrong messages", "false positives"]
    return format_columns(["", *BASELINE_RUNS.values()], labels, columns)


def generate_false_positives() -> str:
    counts_by_label = load_result("false-positives")["kinds"]
    rows = [["speech" if label == "test" else label, *counts.values()] for label, counts in counts_by_label.items()]
    return format_table(["audio", *counts_by_label["all"]], rows)


def generate_wrong_messages() -> str:
    rows = [[bits, *counts.values()] for bits, counts in load_result("wrong-messages")["bits"].items()]
    return format_table(["bits", "trials", "detected", "correct message", "wrong message"], rows)


def generate_splices() -> str:
    result = load_result("splices")
    rows = []
    for label, key in ("random", "attacks"), ("sequential", "sequential_messages"):
        for attack, metrics in result[key].items():
            iou = Estimate(**metrics["overlap"])
            rows.append(
                [label, f"`{attack}`", iou.count, iou.format(decimals=3), metrics["missed"], metrics["wrong_messages"]]
            )
    header = ["messages", "attack", "watermarked chunks", "intersection over union", "missed", "wrong messages"]
    return format_table(header, rows)


def generate_mimi_backends() -> str:
    attacks = list(load_result("mimi")["attacks"])
    columns = []
    for backend in MIMI_BACKENDS:
        quality = load_result(backend)["quality"]
        original_pesq = Estimate(**quality["original"]["PESQ"]).format(decimals=2)
        columns.append(
            [*format_quality_intervals(quality["reconstruction"]), original_pesq, *format_accuracies(backend, attacks)]
        )
    labels = [
        *(f"{metric}, against the reconstruction" for metric in QUALITY_HEADER),
        "PESQ, against the original",
        *(f"message accuracy, %: `{attack}`" for attack in attacks),
    ]
    return format_columns(["", *quote_names(MIMI_BACKENDS)], labels, columns)


def generate_tokens() -> str:
    rows = []
    for backend in MIMI_BACKENDS:
        result = load_result(f"tokens-{backend}")
        accuracy = Estimate(**result["message_accuracy"]).format_percent()
        rows.append([f"`{backend}`", accuracy, Estimate(**result["SI-SNR"]).format(), f"{result['time_ratio']:.1f}"])
    header = ["backend", "message accuracy, %", "SI-SNR against a plain decode, dB", "time, in plain decodes"]
    return format_table(header, rows)


def generate_speed() -> str:
    result = load_result("speed")
    return (
        f"{format_latency_table(result['milliseconds'])}\n\n"
        f"A new process that has already imported torch takes {result['cold_start_seconds']:.2f} s to import "
        "latentmark, load the model, and embed and detect its first clip."
    )


def generate_threats() -> str:
    rows = [
        [
            THREAT_LABELS.get(name, name),
            Estimate(**metrics["detected"]).format_percent(),
            Estimate(**metrics["message_accuracy"]).format_percent(),
            *format_quality_means(metrics["quality"]),
        ]
        for name, metrics in load_result("threats")["attacks"].items()
    ]
    return format_table(["attack", "detected, %", "message accuracy, %", *QUALITY_HEADER], rows)


def generate_keyless_quality() -> str:
    quality = load_result("deltamark-suite")["quality"]
    columns = []
    for model in KEYLESS_MODELS:
        scores_by_reference = map(format_quality_means, quality[model].values())
        columns.append([" / ".join(pair) for pair in zip(*scores_by_reference, strict=True)])
    return format_columns(["", *quote_names(KEYLESS_MODELS)], QUALITY_HEADER, columns)


def format_suite_false_positives(run_name: str) -> list[str]:
    cells = ["false positives"]
    for model in KEYLESS_MODELS:
        column = [row[model] for row in load_result(run_name)["attacks"].values()]
        num_false_positives = sum(metrics["false_positives"] for metrics in column)
        cells.append(f"{num_false_positives} of {sum(metrics['unmarked'] for metrics in column)}")
    return cells


def generate_deltamark_suite() -> str:
    waveform_metrics = load_result("main")["attacks"] | load_result("deltamark-edits")["attacks"]
    rows = []
    for attack, metrics_by_model in load_result("deltamark-suite")["attacks"].items():
        pairs = [(metrics["true_positives"], metrics["full_messages"]) for metrics in metrics_by_model.values()]
        waveform = waveform_metrics[attack]
        pairs.append((waveform["detected"]["value"], waveform["message_accuracy"]["value"]))
        rows.append([f"`{attack}`", *(" / ".join(map(format_percent, pair)) for pair in pairs)])
    rows.append(format_suite_false_positives("deltamark-suite"))
    return format_table(["attack", *quote_names([*KEYLESS_MODELS, "waveform"])], rows)


def compute_waveform_det_and_bit(attacks: Sequence[str]) -> tuple[float, float]:
    """Return NeuMark's metrics from the main run, averaged over `attacks`. A keyed detector's probability is 0 or 1."""
    det_sum = 0.0
    bit_sum = 0.0
    for attack in attacks:
        metrics = load_result("main")["attacks"][attack]
        false_positive_rate = metrics["false_positives"] / metrics["unmarked_clips"]
        det_sum += (metrics["detected"]["value"] + 1 - false_positive_rate) / 2
        bit_sum += metrics["bit_accuracy"]["value"]
    return det_sum / len(attacks), bit_sum / len(attacks)


def generate_neumark_suite() -> str:
    result = load_result("neumark-suite")
    entries = [(f"`{attack}`", metrics, [attack]) for attack, metrics in result["attacks"].items()]
    entries.insert(len(NEUMARK_EDITS), ("mean, 12 edits", result["averages"]["mean, 12 edits"], NEUMARK_EDITS))
    rows = []
    for label, metrics_by_model, attacks in entries:
        pairs = [(metrics["det"], metrics["bit"]) for metrics in metrics_by_model.values()]
        pairs.append(compute_waveform_det_and_bit(attacks))
        rows.append([label, *(f"{det:.2f} / {bit:.2f}" for det, bit in pairs)])
    rows.append(format_suite_false_positives("neumark-suite"))
    return format_table(["attack", *quote_names([*KEYLESS_MODELS, "waveform"])], rows)


def generate_offsets() -> str:
    models = ["deltamark-mimi", "mimi"]
    ratios_by_model = [load_result(f"offsets-{model}")["projection_ratios"] for model in models]
    columns = [[Estimate(**ratio).format(decimals=3) for ratio in ratios.values()] for ratios in ratios_by_model]
    return format_columns(["offset", *quote_names(models)], list(ratios_by_model[0]), columns)


BLOCKS: dict[str, Callable[[], str]] = {
    "quality": generate_quality,
    "words": generate_words,
    "robustness": generate_robustness,
    "long-messages": generate_long_messages,
    "passes": generate_passes,
    "strength": generate_strength,
    "length": generate_length,
    "other-audio": generate_other_audio,
    "baselines": generate_baselines,
    "false-positives": generate_false_positives,
    "wrong-messages": generate_wrong_messages,
    "splices": generate_splices,
    "mimi-backends": generate_mimi_backends,
    "tokens": generate_tokens,
    "speed": generate_speed,
    "threats": generate_threats,
    "keyless-quality": generate_keyless_quality,
    "deltamark-suite": generate_deltamark_suite,
    "neumark-suite": generate_neumark_suite,
    "offsets": generate_offsets,
}


def render_page(text: str) -> str:
    """Return the page's Markdown with every generated block replaced by its current content."""

    def render_block(match: re.Match[str]) -> str:
        name = match[1]
        return f"<!-- generated: {name} -->\n\n{BLOCKS[name]()}\n\n<!-- end -->"

    return BLOCK_PATTERN.sub(render_block, text)
