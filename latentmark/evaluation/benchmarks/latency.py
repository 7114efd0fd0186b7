"""Times the public calls on real audio, beside two baselines."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
import torch
from torch import Tensor

from latentmark.audio.resample import resample_to_mono
from latentmark.errors import LatentmarkError
from latentmark.evaluation.adapters import KEY_BYTES
from latentmark.evaluation.baselines import BaselineAdapter, PerthAdapter, UntrainedAudioSealAdapter
from latentmark.evaluation.dataset import AudioClip
from latentmark.evaluation.progress import track_progress
from latentmark.evaluation.report import Report, format_table
from latentmark.watermarker import Watermarker

SAMPLE_RATES = (16_000, 48_000)
TIMED_BASELINES: dict[str, type[BaselineAdapter]] = {
    "Perth": PerthAdapter,
    "AudioSeal (random weights)": UntrainedAudioSealAdapter,
}
# The baseline's call that each of latentmark's calls is compared with.
COMPARED_CALLS = {"embed": "embed", "detect, marked": "detect", "detect, unmarked": "detect"}
NUM_KEYS = 100
BATCH_SIZE = 16
STREAM_CHUNK_SECONDS = 0.08
MAX_SECONDS_FOR_SLOW_CALLS = 30  # batches, many keys and streams are not timed on longer audio
NUM_ROUNDS = 3
SECONDS_PER_TURN = 0.2
MAX_SECONDS_PER_CALL = 3.0  # a call is not repeated once its runs total this long
# The timer starts after torch is imported: that import depends on the build of torch and not on latentmark.
COLD_START_PROGRAM = """
import json, sys, time, torch
start_time = time.perf_counter()
from latentmark import Watermarker
watermarker = Watermarker.from_pretrained(**json.loads(sys.argv[1]))
watermarker.detect(watermarker.embed(torch.randn(48_000) / 10, 16_000, message=1), 16_000)
print(time.perf_counter() - start_time)
"""

TimedCalls = dict[str, Callable[[], object]]
# Indexed by the label of an audio length and sample rate, then by call.
LatencyTable = dict[str, dict[str, float]]


def measure_latency(
    watermarker: Watermarker,
    model_name: str,
    codec_source: str | None,
    clips: Sequence[AudioClip],
    durations: Sequence[float],
    include_baselines: bool,
    rng: np.random.Generator,
) -> Report:
    """Time each call on audio of each duration and sample rate, and the first calls of a new process.

    Args:
        watermarker: The model to time.
        model_name: The argument of `from_pretrained` that loaded `watermarker`.
        codec_source: The `codec` argument of that call.
        clips: They are concatenated and repeated to each duration.
        durations: In seconds.
        include_baselines: Whether to time TIMED_BASELINES too.
        rng: Draws the keys for detection with many keys.
    """
    watermarker.load_embedder()  # any download or head training must precede the cold start
    cold_start_seconds = measure_cold_start(watermarker, model_name, codec_source)
    baselines = _load_baselines(watermarker.device, clips[0].to_mono()) if include_baselines else {}
    keys = {str(index): rng.bytes(KEY_BYTES) for index in range(NUM_KEYS)}

    latencies: LatencyTable = {}
    for sample_rate, seconds in track_progress(list(product(SAMPLE_RATES, durations)), "timing"):
        waveform = _concatenate_clips(clips, sample_rate, int(seconds * sample_rate))
        clip = AudioClip(waveform[None], sample_rate)
        with TemporaryDirectory() as directory:
            calls = _create_calls(watermarker, waveform, sample_rate, Path(directory), keys)
            for name, baseline in baselines.items():
                calls[f"{name}: embed"] = partial(baseline.embed, clip, message=1, clip_index=0)
                calls[f"{name}: detect"] = partial(baseline.detect, clip, clip_index=0)
            latencies[f"{seconds:g} s, {sample_rate // 1000} kHz"] = measure_median_milliseconds(calls)

    speedups = {
        f"{call}, against {name}": [column[f"{name}: {baseline_call}"] / column[call] for column in latencies.values()]
        for name in baselines
        for call, baseline_call in COMPARED_CALLS.items()
    }
    blocks = [
        f"Median milliseconds on {watermarker.device}, with {torch.get_num_threads()} threads.",
        format_latency_table(latencies),
    ]
    if speedups:
        rows = [[label, *map(_format_number, ratios)] for label, ratios in speedups.items()]
        blocks.append(format_table(["speedup", *latencies], rows))
    blocks.append(f"After `import torch`, a new process embeds and detects 3 s of audio in {cold_start_seconds:.2f} s.")
    metrics = {"milliseconds": latencies, "times_as_fast": speedups, "cold_start_seconds": cold_start_seconds}
    return Report(metrics, blocks)


def measure_cold_start(watermarker: Watermarker, model_name: str, codec_source: str | None) -> float:
    """Return the seconds that a new process takes to import latentmark, load this model, embed and detect."""
    arguments = {
        "name": model_name,
        "key": "a key" if watermarker.keyed else None,
        "codec": codec_source,
        "device": str(watermarker.device),
    }
    command = [sys.executable, "-c", COLD_START_PROGRAM, json.dumps(arguments)]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if process.returncode != 0:
        last_line = process.stderr.strip().rpartition("\n")[2]
        raise LatentmarkError(f"the cold-start process exited with status {process.returncode}: {last_line}")
    return float(process.stdout.split()[-1])


def measure_median_milliseconds(calls: TimedCalls) -> dict[str, float]:
    """Time the calls in interleaved turns, so that a change in the machine's load affects all of them."""
    durations: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(NUM_ROUNDS):
        for name, call in calls.items():
            deadline = time.perf_counter() + SECONDS_PER_TURN
            while sum(durations[name]) < MAX_SECONDS_PER_CALL:
                start_time = time.perf_counter()
                call()
                end_time = time.perf_counter()
                durations[name].append(end_time - start_time)
                if end_time >= deadline:
                    break
    return {name: 1000 * float(np.median(seconds)) for name, seconds in durations.items()}


def _format_number(value: float) -> str:
    """Format with one decimal below 100, and with none from there on."""
    return f"{value:.1f}" if value < 100 else f"{value:.0f}"


def _load_baselines(device: torch.device, warmup_clip: AudioClip) -> dict[str, BaselineAdapter]:
    """Load and warm up the baselines. A first call may compile code, and a slow call is timed only once."""
    baselines = {name: adapter_class(device) for name, adapter_class in TIMED_BASELINES.items()}
    for baseline in baselines.values():
        baseline.detect(baseline.embed(warmup_clip, message=1, clip_index=0), clip_index=0)
    return baselines


def _concatenate_clips(clips: Sequence[AudioClip], sample_rate: int, num_samples: int) -> Tensor:
    """Return shape (num_samples,), repeating the clips as often as necessary."""
    waveform = torch.cat([resample_to_mono(clip.waveform, clip.sample_rate, sample_rate)[0] for clip in clips])
    return waveform.repeat(num_samples // len(waveform) + 1)[:num_samples]


def _create_calls(
    watermarker: Watermarker, waveform: Tensor, sample_rate: int, directory: Path, keys: Mapping[str, bytes]
) -> TimedCalls:
    source_path = directory / "source.wav"
    output_path = directory / "watermarked.wav"
    soundfile.write(source_path, waveform.numpy(), sample_rate)
    watermarked = watermarker.embed(waveform, sample_rate, message=1)
    calls: TimedCalls = {
        "embed": partial(watermarker.embed, waveform, sample_rate, message=1),
        "detect, marked": partial(watermarker.detect, watermarked, sample_rate),
        "detect, unmarked": partial(watermarker.detect, waveform, sample_rate),
        "embed_file, WAV": partial(watermarker.embed_file, source_path, output_path, message=1, overwrite=True),
        "detect_file, unmarked WAV": partial(watermarker.detect_file, source_path),
    }
    if len(waveform) > MAX_SECONDS_FOR_SLOW_CALLS * sample_rate:
        return calls
    if watermarker.implementation.supports_batching:
        batch = [waveform.roll(index * sample_rate // 7) for index in range(BATCH_SIZE)]  # shifts make them distinct
        calls[f"embed_batch, {BATCH_SIZE} clips"] = partial(
            watermarker.embed_batch, batch, sample_rate, messages=range(BATCH_SIZE)
        )
        calls[f"detect_batch, {BATCH_SIZE} unmarked clips"] = partial(watermarker.detect_batch, batch, sample_rate)
    if watermarker.keyed:
        calls[f"detect, unmarked, {NUM_KEYS} keys"] = partial(watermarker.detect, waveform, sample_rate, keys=keys)
    if watermarker.implementation.supports_streaming:
        calls[f"stream, {1000 * STREAM_CHUNK_SECONDS:g} ms chunks"] = partial(
            _embed_in_chunks, watermarker, waveform, sample_rate
        )
    return calls


def _embed_in_chunks(watermarker: Watermarker, waveform: Tensor, sample_rate: int) -> None:
    stream = watermarker.stream(sample_rate, message=1)
    for chunk in waveform.split(round(STREAM_CHUNK_SECONDS * sample_rate)):
        stream.push(chunk)
    stream.flush()


def format_latency_table(latencies: LatencyTable) -> str:
    call_names = max(latencies.values(), key=len)  # short audio has every call
    rows = [
        [name, *(_format_number(column[name]) if name in column else "" for column in latencies.values())]
        for name in call_names
    ]
    return format_table(["call", *latencies], rows)
