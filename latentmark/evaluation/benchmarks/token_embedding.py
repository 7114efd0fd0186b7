"""Measures `embed_codes` on the tokens of recordings, which substitute for a TTS model's output."""

import time
import warnings
from collections.abc import Sequence

import numpy as np
import torch

from latentmark.audio.metrics import compute_si_snr
from latentmark.audio.resample import resample_to_mono
from latentmark.errors import WeakMarkWarning
from latentmark.evaluation.adapters import assign_random_key
from latentmark.evaluation.dataset import AudioClip, sample_message
from latentmark.evaluation.intervals import estimate_mean, estimate_proportion
from latentmark.evaluation.progress import track_progress
from latentmark.evaluation.report import Report, format_table
from latentmark.watermarker import Watermarker


@torch.no_grad()
def measure_token_embedding(
    watermarker: Watermarker, clips: Sequence[AudioClip], num_codebooks: int, rng: np.random.Generator
) -> Report:
    """Measure the message accuracy, and the SI-SNR and the time relative to decoding without a watermark."""
    codec = watermarker.codec
    is_correct = []
    si_snrs = []
    decode_seconds = 0.0
    embed_seconds = 0.0
    for clip in track_progress(clips, "tokens"):
        waveform = resample_to_mono(clip.waveform, clip.sample_rate, codec.sample_rate).to(codec.device)
        codes = codec.encode(codec.pad_to_frames(waveform), num_codebooks).codes
        clip_watermarker = assign_random_key(watermarker, rng)
        message = sample_message(rng, watermarker.bits)

        start_time = time.perf_counter()
        decoded = codec.decode(codec.dequantize(codes))[0].cpu()
        decode_seconds += time.perf_counter() - start_time

        start_time = time.perf_counter()
        with warnings.catch_warnings(action="ignore", category=WeakMarkWarning):
            watermarked = clip_watermarker.embed_codes(codes[0], message=message).cpu()
        embed_seconds += time.perf_counter() - start_time

        is_correct.append(clip_watermarker.detect(watermarked, codec.sample_rate).message == message)
        si_snrs.append(compute_si_snr(decoded, watermarked))

    accuracy = estimate_proportion(is_correct)
    si_snr = estimate_mean(si_snrs)
    time_ratio = embed_seconds / decode_seconds
    header = ["clips", "message accuracy, %", "SI-SNR against a plain decode", "time, in plain decodes"]
    row = [len(clips), accuracy.format_percent(), si_snr.format(), f"{time_ratio:.2f}"]
    metrics = {"message_accuracy": accuracy, "SI-SNR": si_snr, "time_ratio": time_ratio}
    return Report(metrics, [format_table(header, [row])])
