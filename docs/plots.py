"""Regenerates the benchmark pages' tables and plots from docs/results: `python docs/plots.py`."""

from collections.abc import Mapping, Sequence

import matplotlib
from matplotlib.figure import Figure
from tables import (
    CURVE_ATTACKS,
    DOCS_DIRECTORY,
    LENGTH_RUNS,
    PAGES,
    REPEATED_CODECS,
    STRENGTH_RUNS,
    get_message_accuracy,
    render_page,
)

from latentmark.evaluation.intervals import Estimate
from latentmark.evaluation.suites import MAX_CODEC_PASSES, list_repeated_attacks

FIGURE_SIZE_INCHES = (6.5, 3)
TEXT_COLOR = "#7c8799"  # legible on both the light and the dark theme
CURVE_COLORS = ["#0d9488", "#6366f1", "#d97706"]
STYLE = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), TEXT_COLOR),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "",  # makes the element ids, and so the files, reproducible
}


def save_accuracy_plot(
    name: str, x_label: str, x_values: Sequence[float], curves: Mapping[str, Sequence[Estimate]]
) -> None:
    """Write docs/assets/NAME.svg, with a line and a confidence band for each labeled curve."""
    figure = Figure(FIGURE_SIZE_INCHES)
    axes = figure.subplots()
    for (label, estimates), color in zip(curves.items(), CURVE_COLORS, strict=False):
        percentages = [100 * estimate.value for estimate in estimates]
        lower_limits = [100 * estimate.low for estimate in estimates]
        upper_limits = [100 * estimate.high for estimate in estimates]
        axes.plot(x_values, percentages, "o-", color=color, label=label, clip_on=False)
        axes.fill_between(x_values, lower_limits, upper_limits, color=color, alpha=0.15, linewidth=0)
    axes.set(xlabel=x_label, xticks=x_values, ylabel="message accuracy, %", ylim=(0, 100))
    axes.legend(frameon=False)
    output_path = DOCS_DIRECTORY / "assets" / f"{name}.svg"
    figure.savefig(output_path, transparent=True, bbox_inches="tight", metadata={"Date": None})


def save_plots() -> None:
    curves = {
        label: [get_message_accuracy("main", chain) for chain in list_repeated_attacks(attack)]
        for label, attack in REPEATED_CODECS.items()
    }
    save_accuracy_plot("passes", "passes", list(range(1, MAX_CODEC_PASSES + 1)), curves)
    for name, x_label, runs in ("strength", "strength", STRENGTH_RUNS), ("length", "seconds", LENGTH_RUNS):
        curves = {attack: [get_message_accuracy(run, attack) for run in runs.values()] for attack in CURVE_ATTACKS}
        save_accuracy_plot(name, x_label, list(runs), curves)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(render_page(page.read_text(encoding="utf-8")), encoding="utf-8")
    with matplotlib.rc_context(STYLE):
        save_plots()
