"""Renders results as HTML. Any text that can come from a visitor is escaped."""

import math
from collections import defaultdict
from collections.abc import Sequence
from html import escape
from typing import Literal

from latentmark.app.service import AttackResult, Payload
from latentmark.attacks import ATTACKS, AttackChain
from latentmark.backends.base import Backend
from latentmark.evaluation.metrics import METRIC_DECIMALS
from latentmark.formatting import MIN_PRINTED_P_VALUE, format_message
from latentmark.results import Detection

METRIC_SCALES = {"PESQ": "of 4.64", "ViSQOL": "of 5", "STOI": "of 1", "SI-SNR": "dB"}

Severity = Literal["good", "warn", "bad", "none"]  # style.css has a class for each


def compute_neg_log10_p(p_value: float) -> float:
    """Return -log10(p_value), which is finite even if the p-value has underflowed to 0."""
    return abs(math.log10(max(p_value, MIN_PRINTED_P_VALUE)))


def render_banner(severity: Severity, title: str, text: str) -> str:
    role = "alert" if severity == "bad" else "status"
    return f'<div class="lm-banner lm-{severity}" role="{role}"><b>{escape(title)}</b><span>{escape(text)}</span></div>'


def render_hint(text: str) -> str:
    return f'<div class="lm-hint">{escape(text)}</div>'


def render_quality(metrics: dict[str, float], duration_seconds: float) -> str:
    tiles = "".join(
        f"<div><span>{name}</span><b>{metrics[name]:.{METRIC_DECIMALS[name]}f}</b><span>{scale}</span></div>"
        for name, scale in METRIC_SCALES.items()
        if name in metrics
    )
    note = f"Quality of the first {duration_seconds:.1f} s against the original. Higher is better."
    return f'<div class="lm-tiles">{tiles}</div><div class="lm-note">{note}</div>'


def render_detection(detection: Detection, backend: Backend, payload: Payload | None, duration_seconds: float) -> str:
    """Render the result of `backend`'s detector. `payload` is what the visitor last embedded, if anything."""
    if not detection.detected:
        return render_banner(
            "none",
            "No watermark found with this key" if backend.keyed else "No watermark of this backend found",
            f"p-value = {detection.p_value:.2g}, above the threshold of {backend.default_false_positive_rate:g}.",
        )
    if backend.keyed:
        significance = f"p-value < 1e-{math.floor(compute_neg_log10_p(detection.p_value))}"
    else:
        significance = f"p-value = {detection.p_value:.2g}, estimated from this backend's calibration clips."
    timeline = _render_timeline(detection, duration_seconds)
    if detection.message is None:
        return render_banner("warn", "Watermarked, but the message cannot be decoded", significance) + timeline
    title = f"Watermarked with {format_message(detection.message, detection.bits)} ({detection.message})"
    bit_comparison = _render_bits(Payload(detection.message, detection.bits), payload)
    return render_banner("good", title, significance) + bit_comparison + timeline


def render_suite_results(results: Sequence[AttackResult], payload: Payload | None, num_attacks: int) -> str:
    """Render the table of the attacks that have finished, out of `num_attacks`."""
    severities = [_classify_detection(result.detection, payload)[0] for result in results]
    num_run = sum(result.detection is not None for result in results)
    summary = f"The message was decoded after {severities.count('good')} of {num_run} attacks"
    summary += f"; {num_attacks - len(results)} remaining." if len(results) < num_attacks else "."
    rows = "".join(_render_result_row(result, payload) for result in results)
    return (
        f'<div class="lm-note" role="status">{summary}</div>'
        '<div class="lm-scroll" tabindex="0"><table class="lm-table">'
        "<thead><tr><th>Attack</th><th>Result</th><th>&minus;log<sub>10</sub>&nbsp;p</th></tr></thead>"
        f"<tbody>{rows}</tbody></table></div>"
    )


def _render_result_row(result: AttackResult, payload: Payload | None) -> str:
    if result.detection is None:
        description = result.error
        significance = ""
    else:
        summaries = (ATTACKS[step.name].summary for step in AttackChain(result.chain_text).steps)
        description = " ".join(summaries).replace("`", "")
        significance = f"{compute_neg_log10_p(result.detection.p_value):.0f}"
    severity, label = _classify_detection(result.detection, payload)
    return (
        f"<tr><td><code>{escape(result.chain_text)}</code><span>{escape(description)}</span></td>"
        f'<td><span class="lm-pill lm-{severity}">{label}</span></td><td>{significance}</td></tr>'
    )


def _classify_detection(detection: Detection | None, payload: Payload | None) -> tuple[Severity, str]:
    if detection is None:
        return "none", "not run"
    if not detection.detected:
        return "bad", "not detected"
    if detection.message is None:
        return "warn", "detected only"
    if (detection.message, detection.bits) != payload:
        return "warn", "other message"
    return "good", "decoded"


def _render_bits(decoded: Payload, embedded: Payload | None) -> str:
    """Render the decoded bits, below the embedded ones if they have the same size."""
    if embedded is None or embedded.bits != decoded.bits:
        return _render_bit_row("Read", decoded)
    error_mask = decoded.message ^ embedded.message
    note = f"{decoded.bits - error_mask.bit_count()} of {decoded.bits} bits match the message that you embedded."
    rows = _render_bit_row("Sent", embedded) + _render_bit_row("Read", decoded, error_mask)
    return f'{rows}<div class="lm-note">{note}</div>'


def _render_bit_row(label: str, payload: Payload, error_mask: int = 0) -> str:
    cells = []
    for shift in reversed(range(payload.bits)):
        bit = (payload.message >> shift) & 1
        css_class = "lm-bad" if (error_mask >> shift) & 1 else f"lm-bit{bit}"
        cells.append(f'<i class="{css_class}">{bit}</i>')
    return f'<div class="lm-bits"><span>{label}</span><div>{"".join(cells)}</div></div>'


def _render_timeline(detection: Detection, duration_seconds: float) -> str:
    """Render the segments, in one lane for each message."""
    bars_by_label = defaultdict(list)
    for segment in detection.segments:
        label = "not decoded" if segment.message is None else format_message(segment.message, segment.bits)
        left = segment.start / duration_seconds
        width = (segment.end - segment.start) / duration_seconds
        tooltip = f"{segment.start:.2f} to {segment.end:.2f} s"
        bars_by_label[label].append(f'<i style="left:{left:.2%};width:{width:.2%}" title="{tooltip}">{label}</i>')
    lanes = "".join(f'<div class="lm-lane">{"".join(bars)}</div>' for bars in bars_by_label.values())
    return (
        f'<figure class="lm-figure"><figcaption><b>Watermarked segments</b></figcaption>{lanes}'
        f'<div class="lm-axis"><span>0 s</span><span>{duration_seconds:.1f} s</span></div></figure>'
    )
