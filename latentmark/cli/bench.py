"""`latentmark bench` and its subcommands.

Each command draws from one generator, so the order in which it loads models and samples clips determines its results.
Those that report confidence intervals import SciPy first, so that a missing extra is reported before the work.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from latentmark.backends.registry import DEFAULT_BACKEND, resolve_model
from latentmark.cli.bench_common import (
    AttacksOption,
    JsonPathOption,
    MaxClipsOption,
    NumTrialsOption,
    SpeechDirectoryOption,
    load_adapter,
    load_watermarker,
    open_report_output,
)
from latentmark.cli.options import (
    BitsOption,
    CodecSourceOption,
    DeviceOption,
    FalsePositiveRateOption,
    ModelOption,
    SeedOption,
    StrengthOption,
)
from latentmark.errors import LatentmarkError
from latentmark.evaluation.adapters import WatermarkAdapter
from latentmark.evaluation.baselines import BASELINES
from latentmark.evaluation.benchmarks.false_positives import count_false_positives
from latentmark.evaluation.benchmarks.latency import measure_latency
from latentmark.evaluation.benchmarks.localization import CHUNKS_PER_SPLICE, SOURCE_CLIP_SECONDS, measure_localization
from latentmark.evaluation.benchmarks.message_errors import count_message_errors
from latentmark.evaluation.benchmarks.offset_retention import measure_offset_retention
from latentmark.evaluation.benchmarks.papers import run_paper_suite
from latentmark.evaluation.benchmarks.removal_and_forgery import measure_removal_and_forgery
from latentmark.evaluation.benchmarks.robustness import RobustnessConfig, measure_robustness
from latentmark.evaluation.benchmarks.token_embedding import measure_token_embedding
from latentmark.evaluation.benchmarks.word_error_rate import DEFAULT_RECOGNIZER, measure_word_error_rate
from latentmark.evaluation.dataset import sample_clips
from latentmark.evaluation.intervals import import_scipy_stats
from latentmark.evaluation.suites import DEFAULT_ATTACKS, PAPER_SUITES
from latentmark.models.keyless import MESSAGE_BITS, WINDOW_SECONDS
from latentmark.utils.torch_context import resolve_device

CLIP_SECONDS = 3.0
DEFAULT_SPLICE_ATTACKS = ["none", "mimi:32"]
DEFAULT_SUITE_MODELS = ["deltamark-mimi", "neumark-mimi", DEFAULT_BACKEND, "audioseal", "wavmark"]
DEFAULT_LATENCY_DURATIONS = [3.0, 30.0, 600.0]
MAX_LATENCY_CLIPS = 200
CONTROLS_HELP = "Number of clips that are also attacked without a watermark. Default: all."

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def run_robustness_benchmark(
    context: typer.Context,
    data_directory: Annotated[
        Path | None, typer.Option("--data", help="A directory of audio, from which the clips are sampled.")
    ] = None,
    attacks: AttacksOption = None,
    seconds: Annotated[float, typer.Option("--seconds", min=0.1, max=600, help="Clip length.")] = CLIP_SECONDS,
    max_clips: MaxClipsOption = None,
    max_controls: Annotated[int | None, typer.Option("--controls", min=0, help=CONTROLS_HELP)] = None,
    max_quality_clips: Annotated[
        int | None, typer.Option("--judged", min=0, help="Number of clips whose quality is measured. Default: all.")
    ] = None,
    clips_per_file: Annotated[int, typer.Option("--each", min=1, help="Number of clips from each file.")] = 1,
    is_music: Annotated[bool, typer.Option("--music", help="Use the quality metrics for music.")] = False,
    bits: BitsOption = None,
    strength: StrengthOption = None,
    false_positive_rate: FalsePositiveRateOption = None,
    model: Annotated[
        str,
        typer.Option("--model", "--backend", help=f"A backend, a checkpoint, or a baseline: {', '.join(BASELINES)}."),
    ] = DEFAULT_BACKEND,
    codec_source: CodecSourceOption = None,
    device: DeviceOption = None,
    seed: SeedOption = 0,
    json_path: JsonPathOption = None,
) -> None:
    """Measure quality and robustness on a directory of audio."""
    if context.invoked_subcommand:
        _reject_options_before_subcommand(context)
        return
    if data_directory is None:
        raise LatentmarkError("pass a directory of audio with --data")
    is_baseline = model in BASELINES
    if is_baseline and any(value is not None for value in (bits, strength, false_positive_rate, codec_source)):
        raise LatentmarkError(f"{model} does not take --bits, --strength, --false-positive-rate or --codec")
    import_scipy_stats()
    config = RobustnessConfig(
        attacks or DEFAULT_ATTACKS, resolve_device(device), max_controls, max_quality_clips, is_music, seed
    )
    with open_report_output(context, json_path) as write_report:
        rng = np.random.default_rng(seed)
        # Sampled before the model draws its key, so that every model gets the same clips.
        clips = sample_clips(data_directory, seconds, max_clips, rng, clips_per_file)
        if is_baseline:
            clips = [clip.to_mono() for clip in clips]
        adapter = load_adapter(
            model, rng, device, false_positive_rate, bits=bits, strength=strength, codec=codec_source
        )
        write_report(measure_robustness(adapter, clips, config, rng))


@app.command("null")
def run_false_positive_benchmark(
    context: typer.Context,
    data_directories: Annotated[
        list[Path], typer.Option("--data", help="A directory of unwatermarked audio. Repeatable.")
    ],
    num_trials: NumTrialsOption = 21_000,
    model: ModelOption = DEFAULT_BACKEND,
    codec_source: CodecSourceOption = None,
    device: DeviceOption = None,
    seed: SeedOption = 0,
    json_path: JsonPathOption = None,
) -> None:
    """Count false positives. A keyed model gets a new key in each trial."""
    with open_report_output(context, json_path) as write_report:
        rng = np.random.default_rng(seed)
        watermarker = load_watermarker(model, rng, codec=codec_source, device=device)
        clips_by_directory = {
            directory: sample_clips(directory, CLIP_SECONDS, num_trials, rng) for directory in data_directories
        }
        write_report(count_false_positives(watermarker, clips_by_directory, num_trials, rng))


@app.command("messages")
def run_message_error_benchmark(
    context: typer.Context, num_trials: NumTrialsOption = 30_000, seed: SeedOption = 0, json_path: JsonPathOption = None
) -> None:
    """Count wrong messages near the detection threshold, on simulated soft chips."""
    with open_report_output(context, json_path) as write_report:
        write_report(count_message_errors(num_trials, np.random.default_rng(seed)))


@app.command("splices")
def run_localization_benchmark(
    context: typer.Context,
    data_directory: Annotated[Path, typer.Option("--data", help="A directory of audio files of at least 5 s.")],
    attacks: AttacksOption = None,
    num_splices: Annotated[int, typer.Option("--edits", min=1, help="Number of spliced recordings.")] = 30,
    model: ModelOption = DEFAULT_BACKEND,
    device: DeviceOption = None,
    seed: SeedOption = 0,
    json_path: JsonPathOption = None,
) -> None:
    """Measure how accurately `segments` locates the watermarked parts of spliced audio."""
    import_scipy_stats()
    with open_report_output(context, json_path) as write_report:
        rng = np.random.default_rng(seed)
        watermarker = load_watermarker(model, rng, device=device)
        clips = sample_clips(data_directory, SOURCE_CLIP_SECONDS, num_splices * CHUNKS_PER_SPLICE, rng)
        write_report(measure_localization(watermarker, clips, attacks or DEFAULT_SPLICE_ATTACKS, num_splices, seed))


@app.command("tokens")
def run_token_benchmark(
    context: typer.Context,
    data_directory: SpeechDirectoryOption,
    model: ModelOption = "mimi",
    num_codebooks: Annotated[int, typer.Option("--codebooks", min=1, help="Number of codebooks in the tokens.")] = 8,
    max_clips: MaxClipsOption = None,
    codec_source: CodecSourceOption = None,
    device: DeviceOption = None,
    seed: SeedOption = 0,
    json_path: JsonPathOption = None,
) -> None:
    """Measure `embed_codes`: its message accuracy, and its distortion and time relative to a plain decode."""
    import_scipy_stats()
    with open_report_output(context, json_path) as write_report:
        rng = np.random.default_rng(seed)
        watermarker = load_watermarker(model, rng, codec=codec_source, device=device)
        clips = sample_clips(data_directory, CLIP_SECONDS, max_clips, rng)
        write_report(measure_token_embedding(watermarker, clips, num_codebooks, rng))


@app.command("speed")
def run_latency_benchmark(
    context: typer.Context,
    data_directory: Annotated[
        Path, typer.Option("--data", help="A directory of audio, which is concatenated to each length.")
    ],
    durations: Annotated[
        list[float] | None,
        typer.Option("--seconds", min=2, max=3600, help="An audio length. Repeatable. Default: 3, 30 and 600."),
    ] = None,
    skip_baselines: Annotated[bool, typer.Option("--alone", help="Do not time the baseline watermarks.")] = False,
    model: ModelOption = DEFAULT_BACKEND,
    codec_source: CodecSourceOption = None,
    device: DeviceOption = None,
    seed: SeedOption = 0,
    json_path: JsonPathOption = None,
) -> None:
    """Time each call, beside Perth and AudioSeal."""
    with open_report_output(context, json_path) as write_report:
        rng = np.random.default_rng(seed)
        watermarker = load_watermarker(model, rng, codec=codec_source, device=device)
        clips = sample_clips(data_directory, CLIP_SECONDS, MAX_LATENCY_CLIPS, rng)
        durations = durations or DEFAULT_LATENCY_DURATIONS
        write_report(measure_latency(watermarker, model, codec_source, clips, durations, not skip_baselines, rng))


@app.command("threats")
def run_threat_benchmark(
    context: typer.Context,
    data_directory: SpeechDirectoryOption,
    max_clips: MaxClipsOption = None,
    num_victims: Annotated[
        int, typer.Option("--victims", min=1, help="Number of clips to attack. The attacker averages the others.")
    ] = 40,
    model: ModelOption = DEFAULT_BACKEND,
    device: DeviceOption = None,
    seed: SeedOption = 0,
    json_path: JsonPathOption = None,
) -> None:
    """Measure removal and forgery by an attacker who has the bundled networks but not the key."""
    import_scipy_stats()
    with open_report_output(context, json_path) as write_report:
        rng = np.random.default_rng(seed)
        watermarker = load_watermarker(model, rng, device=device)
        clips = sample_clips(data_directory, CLIP_SECONDS, max_clips, rng)
        write_report(measure_removal_and_forgery(watermarker, clips, num_victims, rng))


@app.command("words")
def run_word_error_benchmark(
    context: typer.Context,
    data_directory: Annotated[
        Path, typer.Option("--data", help="A directory of English speech, with LibriSpeech's *.trans.txt files.")
    ],
    max_clips: MaxClipsOption = None,
    recognizer_source: Annotated[
        str, typer.Option("--recogniser", help="The directory or Hub id of a Whisper model.")
    ] = DEFAULT_RECOGNIZER,
    model: ModelOption = DEFAULT_BACKEND,
    device: DeviceOption = None,
    seed: SeedOption = 0,
    json_path: JsonPathOption = None,
) -> None:
    """Measure Whisper's word error rate, with and without the watermark."""
    import_scipy_stats()
    with open_report_output(context, json_path) as write_report:
        rng = np.random.default_rng(seed)
        watermarker = load_watermarker(model, rng, device=device)
        write_report(measure_word_error_rate(watermarker, data_directory, max_clips, recognizer_source, rng))


@app.command("neumark", help="Run NeuMark's benchmark: Det and Bit after its 18 attacks.")
@app.command("deltamark", help="Run DeltaMark's benchmark: accuracy against codec passes and bitrates.")
def run_paper_benchmark(
    context: typer.Context,
    data_directory: SpeechDirectoryOption,
    models: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            help=f"A backend, a checkpoint or a baseline. Repeatable. Default: {', '.join(DEFAULT_SUITE_MODELS)}.",
        ),
    ] = None,
    attacks: AttacksOption = None,
    max_clips: MaxClipsOption = None,
    max_controls: Annotated[int | None, typer.Option("--controls", min=1, help=CONTROLS_HELP)] = None,
    codec_source: CodecSourceOption = None,
    device: DeviceOption = None,
    seed: SeedOption = 0,
    json_path: JsonPathOption = None,
) -> None:
    suite = PAPER_SUITES[str(context.info_name)]
    if attacks:
        suite = replace(suite, attacks=attacks, attack_groups={"these": attacks})
    import_scipy_stats()
    rng = np.random.default_rng(seed)

    def load_suite_model(model: str) -> WatermarkAdapter:
        uses_codec = model not in BASELINES and resolve_model(model)[0].codec_name is not None
        return load_adapter(model, rng, device, bits=MESSAGE_BITS, codec=codec_source if uses_codec else None)

    with open_report_output(context, json_path) as write_report:
        clips = sample_clips(data_directory, WINDOW_SECONDS, max_clips, rng)
        loaders = {model: partial(load_suite_model, model) for model in models or DEFAULT_SUITE_MODELS}
        write_report(run_paper_suite(suite, loaders, clips, max_controls, seed, resolve_device(device)))


@app.command("offsets")
def run_offset_benchmark(
    context: typer.Context,
    data_directory: SpeechDirectoryOption,
    model: ModelOption = "deltamark-mimi",
    max_clips: MaxClipsOption = None,
    codec_source: CodecSourceOption = None,
    device: DeviceOption = None,
    seed: SeedOption = 0,
    json_path: JsonPathOption = None,
) -> None:
    """Measure how much of the latent offset survives a codec pass, as in DeltaMark's Table 6."""
    import_scipy_stats()
    with open_report_output(context, json_path) as write_report:
        rng = np.random.default_rng(seed)
        clips = sample_clips(data_directory, WINDOW_SECONDS, max_clips, rng)
        watermarker = load_watermarker(model, rng, codec=codec_source, device=device)
        write_report(measure_offset_retention(watermarker, clips, rng))


def _reject_options_before_subcommand(context: typer.Context) -> None:
    """Options before a subcommand belong to the main benchmark, which does not run."""
    misplaced_options = []
    for parameter in context.command.params:
        source = context.get_parameter_source(str(parameter.name))
        if source is not None and source.name == "COMMANDLINE":
            misplaced_options.append("/".join(parameter.opts))
    if misplaced_options:
        raise LatentmarkError(
            f"{', '.join(misplaced_options)} cannot precede the subcommand; "
            f"put its options after `latentmark bench {context.invoked_subcommand}`"
        )
