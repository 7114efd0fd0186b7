"""The demo's components, and the events that connect them to the handlers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gradio as gr

from latentmark import samples
from latentmark.app import handlers, html, service
from latentmark.app.attack_builder import BACKGROUND_EVENT, create_attack_builder
from latentmark.backends.registry import BACKENDS, DEFAULT_BACKEND
from latentmark.keys import PUBLIC_KEY
from latentmark.validation import MAX_STRENGTH
from latentmark.watermarker import DEFAULT_BITS, DEFAULT_STRENGTH

# A file is deleted by the first sweep after it expires, so it exists for less than an hour.
FILE_EXPIRY_SECONDS = 3000
SWEEP_INTERVAL_SECONDS = 300
DEFAULT_MESSAGE = "0xBEEF"
MAX_KEY_LENGTH = 4096
MAX_CONCURRENT_REQUESTS = 2  # of each of Embed and Attack

TEAL = "#0d9488"
INDIGO = "#6366f1"
GRAY = "#94a3b8"
WAVEFORM_OPTIONS = gr.WaveformOptions(waveform_color=GRAY, waveform_progress_color=TEAL)
EMBED_HINT = html.render_hint("Press Embed. The watermarked audio will appear here.")
DETECT_HINT = html.render_hint("Press Detect. The result will appear here.")


@dataclass(frozen=True)
class EmbedStep:
    """The components of step 1 that later steps use.

    Attributes:
        download: Its value is the watermarked file.
        payload: The `Payload` that was last embedded, or None.
        event: The click on Embed.
    """

    source: gr.Audio
    key: gr.Textbox
    backend: gr.Dropdown
    download: gr.DownloadButton
    payload: gr.State
    event: Any


@dataclass(frozen=True)
class AttackControls:
    chain: gr.Textbox
    attack_button: gr.Button
    suite_button: gr.Button
    player: gr.Audio
    table: gr.HTML
    plot: gr.LinePlot


@dataclass(frozen=True)
class DetectInputs:
    audio: gr.Audio
    key: gr.Textbox
    backend: gr.Radio


def serve_demo(host: str | None, port: int | None) -> None:
    # Warm up, so that the first visitor does not wait for the models to load.
    list(handlers.api_embed(str(samples.SPEECH), "0", PUBLIC_KEY, DEFAULT_BACKEND, DEFAULT_BITS, DEFAULT_STRENGTH))
    theme = gr.themes.Default(
        primary_hue="teal",
        neutral_hue="slate",
        font=["system-ui", "sans-serif"],
        font_mono=["ui-monospace", "monospace"],
    ).set(
        block_info_text_color="*neutral_500",
        block_info_text_color_dark="*neutral_400",
        button_primary_background_fill="*primary_700",
        button_primary_background_fill_hover="*primary_800",
        button_primary_background_fill_dark="*primary_700",
    )
    build_page().launch(
        server_name=host,
        server_port=port,
        theme=theme,
        css_paths=Path(__file__).with_name("style.css"),
        max_file_size=f"{service.MAX_UPLOAD_MEGABYTES}mb",
        footer_links=["api"],
        run_history=False,  # it would store keys in the browser
        enable_monitoring=False,
        ssr_mode=False,
    )


def build_page() -> gr.Blocks:
    delete_cache = (SWEEP_INTERVAL_SECONDS, FILE_EXPIRY_SECONDS)
    with gr.Blocks(analytics_enabled=False, title="latentmark", delete_cache=delete_cache) as page:
        gr.HTML(
            '<header class="lm-header"><h1>latentmark</h1>'
            "<p>Embed a number in speech, attack the audio, and read the number back, even after a neural codec.</p>"
            "</header>"
        )
        _create_api_endpoints()
        embed_step = _create_embed_step()
        attack_controls = _create_attack_step()
        detect_inputs = _create_detect_step(embed_step.payload)
        _connect_steps(embed_step, attack_controls, detect_inputs)
    return page


def _create_api_endpoints() -> None:
    """Add `/embed` and `/detect` for `gradio_client`. They return files and values, where the page has HTML."""
    with gr.Group(visible=False):
        audio = gr.File(label="audio")
        message = gr.Textbox(DEFAULT_MESSAGE, label="message")
        key = gr.Textbox(PUBLIC_KEY, label="key")
        backend = gr.Dropdown(list(BACKENDS), value=DEFAULT_BACKEND, label="backend")
        bits = gr.Number(DEFAULT_BITS, label="bits", precision=0)
        strength = gr.Number(DEFAULT_STRENGTH, label="strength")
        trigger = gr.Button()
        trigger.click(handlers.api_embed, [audio, message, key, backend, bits, strength], gr.File(), api_name="embed")
        trigger.click(handlers.api_detect, [audio, key, backend], gr.JSON(), api_name="detect")


def _create_embed_step() -> EmbedStep:
    limits = f"Up to {service.MAX_SECONDS} s and {service.MAX_UPLOAD_MEGABYTES} MB, mono or stereo."
    _create_heading(1, "Embed", f"{limits} Files are deleted within an hour.")
    with gr.Row():
        with gr.Column():
            source = _create_audio_input("Original", "source", samples.SPEECH)
            gr.Examples(
                [[str(samples.SPEECH)], [str(samples.LOW_SPEECH)]],
                source,
                label="Samples",
                example_labels=["High voice", "Low voice"],
                cache_examples=False,
                api_visibility="private",
            )
            with gr.Row():
                message = gr.Textbox(
                    DEFAULT_MESSAGE, label="Message", info="Hex or decimal", max_lines=1, elem_id="message"
                )
                key = _create_key_field("key", "Or type a secret")
            backend, bits, strength = _create_embedding_options()
            embed_button = gr.Button("Embed", variant="primary", elem_id="embed")
        with gr.Column():
            status = gr.HTML(EMBED_HINT, elem_id="status")
            player = _create_player("Watermarked", "watermarked")
            difference_player = _create_player("Difference: the watermark alone", "difference")
            download = gr.DownloadButton("Download the watermarked file", interactive=False, elem_id="download")
    quality = gr.HTML(elem_id="quality")
    spectrograms = gr.HTML(elem_id="spectrograms")
    payload = gr.State()

    event = embed_button.click(
        handlers.handle_embed,
        [source, message, key, backend, bits, strength],
        [status, player, download, payload],
        show_progress_on=player,
        concurrency_limit=MAX_CONCURRENT_REQUESTS,
        api_visibility="private",
    )
    event.success(
        handlers.handle_analysis,
        [source, download, key, backend],
        [difference_player, spectrograms, quality],
        **BACKGROUND_EVENT,
    )
    return EmbedStep(source, key, backend, download, payload, event)


def _create_embedding_options() -> tuple[gr.Dropdown, gr.Radio, gr.Slider]:
    backend_choices = [(f"{spec.name}: {spec.description}", spec.name) for spec in BACKENDS.values()]
    bit_counts = {bits for spec in BACKENDS.values() for bits in spec.backend_class.payload_bit_counts}
    with gr.Accordion("Backend, size and strength", open=False):
        return (
            gr.Dropdown(backend_choices, value=DEFAULT_BACKEND, label="Backend", elem_id="backend"),
            gr.Radio(sorted(bit_counts), value=DEFAULT_BITS, label="Bits"),
            gr.Slider(0.25, MAX_STRENGTH, value=DEFAULT_STRENGTH, step=0.05, label="Strength"),
        )


def _create_attack_step() -> AttackControls:
    _create_heading(2, "Attack", "Compress, filter or distort the watermarked audio.")
    with gr.Row():
        with gr.Column():
            chain = create_attack_builder()
            with gr.Row():
                attack_button = gr.Button("Attack", variant="primary", elem_id="attack", min_width=140)
                suite_button = gr.Button("Run attack suite", elem_id="suite", min_width=140)
        with gr.Column():
            player = _create_player("Attacked", "attacked")
            table = gr.HTML(elem_id="table")
    series_colors = dict(zip(service.REPEATED_CODEC_ATTACKS, [TEAL, INDIGO], strict=True))
    plot = gr.LinePlot(
        x="passes",
        y="neg_log10_p",
        color="series",
        color_title="Series",
        color_map=series_colors | {handlers.THRESHOLD_SERIES: GRAY},
        x_title="Passes through the codec",
        y_title="-log10(p-value)",
        label="Significance after repeated codec passes",
        height=320,
        visible=False,
        elem_id="plot",
    )
    return AttackControls(chain, attack_button, suite_button, player, table, plot)


def _create_detect_step(payload: gr.State) -> DetectInputs:
    _create_heading(3, "Detect", "In the audio from above, or in any file of your own.")
    with gr.Row():
        with gr.Column():
            audio = _create_audio_input("Audio to check", "detect-audio")
            key = _create_key_field("detect-key", "Try a wrong one")
            backend = gr.Radio(list(BACKENDS), value=DEFAULT_BACKEND, label="Backend", elem_id="detect-backend")
            detect_button = gr.Button("Detect", variant="primary", elem_id="detect")
        with gr.Column():
            result = gr.HTML(DETECT_HINT, elem_id="detection")

    detect_button.click(handlers.handle_detect, [audio, key, backend, payload], result, api_visibility="private")
    # The browser clears a result as soon as one of its inputs changes.
    gr.on([audio.change, key.input, backend.input], None, None, result, js=f"() => {DETECT_HINT!r}", **BACKGROUND_EVENT)
    return DetectInputs(audio, key, backend)


def _connect_steps(embed: EmbedStep, attack: AttackControls, detect: DetectInputs) -> None:
    """Add the events by which each step's output becomes the next step's input."""
    # The visitor can edit the fields of step 1 afterwards, so the values that were embedded with are kept here.
    embedded_key = gr.State(PUBLIC_KEY)
    embedded_backend = gr.State(DEFAULT_BACKEND)

    def reset_later_steps(watermarked_path: str, key: str, backend: str) -> dict[Any, Any]:
        return {
            embedded_key: key,
            embedded_backend: backend,
            attack.player: None,
            attack.table: "",
            attack.plot: gr.update(visible=False),
            detect.audio: watermarked_path,
            detect.key: key,
            detect.backend: backend,
        }

    embed.event.success(
        reset_later_steps,
        [embed.download, embed.key, embed.backend],
        [
            embedded_key,
            embedded_backend,
            attack.player,
            attack.table,
            attack.plot,
            detect.audio,
            detect.key,
            detect.backend,
        ],
        **BACKGROUND_EVENT,
    )
    attack.attack_button.click(
        handlers.handle_attack,
        [embed.download, embed.source, attack.chain],
        [attack.player, detect.audio],
        show_progress_on=attack.player,
        concurrency_limit=MAX_CONCURRENT_REQUESTS,
        api_visibility="private",
    )
    attack.suite_button.click(
        handlers.handle_attack_suite,
        [embed.download, embedded_key, embedded_backend, embed.payload],
        [attack.table, attack.plot],
        show_progress_on=attack.table,
        api_visibility="private",
    )


def _create_heading(number: int, title: str, text: str) -> None:
    gr.HTML(f'<div class="lm-step"><h2><i>{number}</i>{title}</h2><p>{text}</p></div>')


def _create_audio_input(label: str, elem_id: str, initial_path: Path | None = None) -> gr.Audio:
    return gr.Audio(
        initial_path,
        type="filepath",  # Gradio then passes an upload on without decoding it
        sources=["upload", "microphone"],
        label=label,
        interactive=True,
        buttons=[],
        waveform_options=WAVEFORM_OPTIONS,
        elem_id=elem_id,
    )


def _create_player(label: str, elem_id: str) -> gr.Audio:
    return gr.Audio(
        type="filepath",
        label=label,
        interactive=False,
        buttons=["download"],
        waveform_options=WAVEFORM_OPTIONS,
        elem_id=elem_id,
    )


def _create_key_field(elem_id: str, info: str) -> gr.Textbox:
    return gr.Textbox(
        PUBLIC_KEY,
        label="Key",
        info=info,
        max_lines=1,
        max_length=MAX_KEY_LENGTH,
        html_attributes=gr.InputHTMLAttributes(autocomplete="off", autocapitalize="off", spellcheck=False),
        elem_id=elem_id,
    )
