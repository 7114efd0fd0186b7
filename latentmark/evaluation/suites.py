"""The attacks and metrics of each benchmark suite."""

from dataclasses import dataclass, field

NEUMARK_EDITS = "none bandpass echo white highpass lowpass pink resample smooth fast boost duck".split()
NEUMARK_CODECS = "encodec:12 encodec:6 encodec:3 dac16 dac24 wavtokenizer".split()
DELTAMARK_EDITS = "none noise:20 lowpass highpass echo resample:8000 smooth gain clip dropout mp3:64 aac:64".split()
DEFAULT_ATTACKS = [
    *NEUMARK_EDITS,
    *"crop polarity noise:20 noise:10 reverb tempo:1.1 pitch:1.06 denoise telephone gsm".split(),
    *"mp3:32 aac:32 opus:12 mimi:32 mimi:16 mimi:8 lyra:9.2 lyra:6 lyra:3.2".split(),
]
MAX_CODEC_PASSES = 4


@dataclass(frozen=True)
class PaperSuite:
    """A paper's benchmark.

    Attributes:
        attacks: The paper's attacks, followed by comparable ones with Mimi and Lyra.
        metric_names: The keys of `compute_paper_metrics` that the paper reports.
        legend: The paper's names for those metrics.
        format_spec: Formats the value of a metric.
        attack_groups: By label, the attacks over which the paper averages.
    """

    attacks: list[str]
    metric_names: tuple[str, ...]
    legend: str
    format_spec: str
    attack_groups: dict[str, list[str]] = field(default_factory=dict)


def list_repeated_attacks(attack: str) -> list[str]:
    """Return the chains for 1 to MAX_CODEC_PASSES passes of `attack`, which has at least one setting."""
    return [attack, *(f"{attack},times={num_passes}" for num_passes in range(2, MAX_CODEC_PASSES + 1))]


PAPER_SUITES = {
    "deltamark": PaperSuite(
        attacks=[
            *DELTAMARK_EDITS,
            *list_repeated_attacks("encodec:24"),
            *"encodec:12 encodec:6 encodec:3 encodec:1.5 dac24:32 dac24:16 dac24:8".split(),
            *list_repeated_attacks("mimi:32"),
            *"mimi:16 mimi:8 lyra:9.2".split(),
        ],
        metric_names=("true_positives", "full_messages"),
        legend="true-positive rate / full-message accuracy",
        format_spec=".0%",
    ),
    "neumark": PaperSuite(
        attacks=[*NEUMARK_EDITS, *NEUMARK_CODECS, "mimi:32", "mimi:8", "lyra:9.2"],
        metric_names=("det", "bit"),
        legend="Det / Bit",
        format_spec=".2f",
        attack_groups={
            "12 edits": NEUMARK_EDITS,
            "6 codecs": NEUMARK_CODECS,
            "all 18": [*NEUMARK_EDITS, *NEUMARK_CODECS],
        },
    ),
}
