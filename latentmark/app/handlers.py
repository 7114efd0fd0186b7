"""The event handlers of the page's buttons, and of the two API endpoints.

A handler that writes files is a generator. Gradio copies each yielded file to its own cache, which expires, before it
resumes the handler, which then deletes the original.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from html import escape
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gradio as gr
import pandas

from latentmark.app import html, service
from latentmark.app.service import Payload
from latentmark.app.spectrograms import render_spectrograms
from latentmark.attacks import AttackChain
from latentmark.backends.registry import get_backend_spec
from latentmark.errors import LatentmarkError
from latentmark.evaluation.dataset import AudioClip
from latentmark.evaluation.metrics import compute_quality_metrics
from latentmark.formatting import format_message
from latentmark.validation import parse_message, validate_bits

ANALYSIS_SECONDS = 10  # a longer spectrogram has more frames than the screen has pixels
MAX_FILENAME_STEM_LENGTH = 60
ERROR_DISPLAY_SECONDS = 20
THRESHOLD_SERIES = "Detection threshold"
EMBED_FIRST_REMEDY = "embed a watermark in step 1 first"

_TQDM_PROGRESS = gr.Progress(track_tqdm=True)  # shows the progress bars of downloads and of head training


def handle_embed(
    source_path: str | None,
    message_text: str,
    key: str,
    backend: str,
    bits: int,
    strength: float,
    progress: gr.Progress = _TQDM_PROGRESS,
) -> Iterator[tuple[str, str, gr.DownloadButton, Payload]]:
    """Yield the status banner, the watermarked file for the player and for download, and the embedded payload."""
    with translate_errors(source_path), TemporaryDirectory() as directory:
        loading_note = "; the first use loads the codec" if get_backend_spec(backend).codec_name else ""
        progress(0, f"Embedding with {backend}{loading_note}")
        output_path, message = _embed_file(Path(directory), source_path, message_text, key, backend, bits, strength)
        status = html.render_banner(
            "good", f"Watermarked with {format_message(message, bits)}", "Now try to remove it, in step 2."
        )
        yield status, output_path, gr.DownloadButton(value=output_path, interactive=True), Payload(message, bits)


def handle_analysis(
    source_path: str | None, watermarked_path: str, key: str, backend: str
) -> Iterator[tuple[Any, Any, str]]:
    """Yield the difference signal and the spectrograms, and then the quality metrics, which take longer."""
    with translate_errors(source_path), TemporaryDirectory() as directory:
        original = service.read_clip(_require_audio(source_path, "choose a file"))
        watermarked = service.read_clip(watermarked_path)
        sample_rate = original.sample_rate
        [reconstruction] = service.prepare_embedding(backend, key).reconstruct(original.waveform[None], sample_rate)
        difference = AudioClip(watermarked.waveform - reconstruction, sample_rate)

        original = original.truncate(ANALYSIS_SECONDS)
        watermarked = watermarked.truncate(ANALYSIS_SECONDS)
        unwatermarked = AudioClip(reconstruction, sample_rate).truncate(ANALYSIS_SECONDS)
        yield (
            service.write_clip(difference, Path(directory, "difference.wav")),
            render_spectrograms(original, unwatermarked, watermarked),
            html.render_hint("Measuring the quality..."),
        )
        metrics = compute_quality_metrics(original.waveform, watermarked.waveform, sample_rate)
        yield gr.skip(), gr.skip(), html.render_quality(metrics, watermarked.duration)


def handle_attack(
    watermarked_path: str | None, source_path: str | None, chain_text: str, progress: gr.Progress = _TQDM_PROGRESS
) -> Iterator[tuple[str, str]]:
    """Yield the attacked file, for its player and as the input of step 3."""
    progress(0, "Attacking; the first use of a neural codec loads it")
    with translate_errors(watermarked_path, source_path), TemporaryDirectory() as directory:
        clip = service.read_clip(_require_audio(watermarked_path, EMBED_FIRST_REMEDY))
        chain = AttackChain(chain_text or "none")
        needs_original = any(step.name == "replace" for step in chain.steps)
        original = service.read_clip(source_path) if source_path and needs_original else None
        attacked_path = service.write_clip(service.apply_attack(clip, chain, original), Path(directory, "attacked.wav"))
        yield attacked_path, attacked_path


def handle_attack_suite(
    watermarked_path: str | None, key: str, backend: str, payload: Payload | None
) -> Iterator[tuple[Any, Any]]:
    """Yield the results table after each attack, and then the plot after each codec pass."""
    with translate_errors(watermarked_path):
        clip = service.read_clip(_require_audio(watermarked_path, EMBED_FIRST_REMEDY)).truncate(service.SUITE_SECONDS)
        watermarker = service.create_watermarker(backend, key)
        results = []
        for result in service.run_attack_suite(clip, watermarker):
            results.append(result)
            yield html.render_suite_results(results, payload, len(service.SUITE_ATTACKS)), gr.skip()

        threshold = html.compute_neg_log10_p(watermarker.implementation.default_false_positive_rate)
        points = [(THRESHOLD_SERIES, num_passes, threshold) for num_passes in range(service.NUM_CODEC_PASSES + 1)]
        for label, num_passes, detection in service.run_codec_passes(clip, watermarker):
            points.append((label, num_passes, html.compute_neg_log10_p(detection.p_value)))
            plot_data = pandas.DataFrame(points, columns=["series", "passes", "neg_log10_p"])
            yield gr.skip(), gr.update(value=plot_data.astype({"passes": str}).round(1), visible=True)


def handle_detect(path: str | None, key: str, backend: str, payload: Payload | None) -> str:
    with translate_errors(path):
        path = _require_audio(path, "attack the watermarked audio in step 2, or upload a file")
        clip = service.read_clip(path, service.MAX_ATTACKED_SECONDS)
        watermarker = service.create_watermarker(backend, key)
        detection = service.detect_watermark(clip, watermarker)
        return html.render_detection(detection, watermarker.implementation, payload, clip.duration)


# The parameter names and the docstrings of these two functions are the public Gradio API.
def api_embed(audio: str, message: str, key: str, backend: str, bits: int, strength: float) -> Iterator[str]:
    """Embed a message, written in decimal or as 0xBEEF, in an audio file, and return a WAV file."""
    with translate_errors(audio), TemporaryDirectory() as directory:
        output_path, _ = _embed_file(Path(directory), audio, message, key, backend, bits, strength)
        yield output_path


def api_detect(audio: str, key: str, backend: str) -> dict[str, Any]:
    """Detect a watermark in an audio file, and return the fields of a Detection."""
    with translate_errors(audio):
        clip = service.read_clip(_require_audio(audio, "send a file"), service.MAX_ATTACKED_SECONDS)
        return asdict(service.detect_watermark(clip, service.create_watermarker(backend, key)))


@contextmanager
def translate_errors(*server_paths: str | None) -> Iterator[None]:
    """Show a LatentmarkError to the visitor as plain text, with each of `server_paths` reduced to its filename."""
    try:
        yield
    except LatentmarkError as error:
        text = str(error)
        for path in filter(None, server_paths):
            text = text.replace(path, Path(path).name)
        raise gr.Error(escape(text), duration=ERROR_DISPLAY_SECONDS, print_exception=False) from None


def _require_audio(path: str | None, remedy: str) -> str:
    if not path:
        raise LatentmarkError(f"there is no audio yet: {remedy}")
    return path


def _embed_file(
    output_directory: Path,
    source_path: str | None,
    message_text: str,
    key: str,
    backend: str,
    bits: int,
    strength: float,
) -> tuple[str, int]:
    """Return the path of the watermarked file, and the parsed message."""
    # The file and the message are validated first, as loading the backend can start a download.
    source_path = _require_audio(source_path, "upload a file, record, or choose a sample")
    service.read_clip(source_path)
    message = parse_message(message_text or "", validate_bits(bits))
    watermarker = service.prepare_embedding(backend, key, bits, strength)

    safe_stem = re.sub(r"[^A-Za-z0-9_-]+", "_", Path(source_path).stem)[:MAX_FILENAME_STEM_LENGTH]
    output_path = output_directory / f"{safe_stem}-marked.wav"
    watermarker.embed_file(source_path, output_path, message=message, verify=True)
    return str(output_path), message
