"""Attacks through FFmpeg's audio filters."""

from contextlib import suppress
from fractions import Fraction

import av
import numpy as np
import torch
from torch import Tensor

from latentmark.attacks.dsp import change_speed
from latentmark.attacks.registry import AttackContext, Setting, register_attack
from latentmark.audio.resample import pad_or_trim

FLUSH_SECONDS = 0.25  # of silence after the input, so that a filter outputs the samples that it has buffered
DENOISER_HOPS_PER_SECOND = 80
DENOISER_DELAY_HOPS = 2


@register_attack("tempo", factor=Setting("1.1", 0.5, 2))
def change_tempo(audio: Tensor, context: AttackContext, factor: float) -> Tensor:
    """Multiply the tempo by `factor`, and keep the pitch."""
    stretched = _apply_filter(audio, context.sample_rate, "atempo", str(factor))
    return pad_or_trim(stretched, round(audio.shape[1] / factor))


@register_attack("pitch", factor=Setting("1.06", 0.5, 2))
def shift_pitch(audio: Tensor, context: AttackContext, factor: float) -> Tensor:
    """Multiply the pitch by `factor`, and keep the tempo."""
    stretched = change_tempo(audio, context, 1 / factor)
    return pad_or_trim(change_speed(stretched, context, factor), audio.shape[1])


@register_attack("denoise", db=Setting("20", 1, 97), floor=Setting("-35", -80, -20))
def reduce_noise(audio: Tensor, context: AttackContext, reduction_db: float, noise_floor_db: float) -> Tensor:
    """FFmpeg's spectral denoiser: attenuates noise at `floor` dBFS by up to `db` dB."""
    denoised = _apply_filter(audio, context.sample_rate, "afftdn", f"nr={reduction_db}:nf={noise_floor_db}")
    delay = DENOISER_DELAY_HOPS * (context.sample_rate // DENOISER_HOPS_PER_SECOND)
    return pad_or_trim(denoised[:, delay:], audio.shape[1])


def create_mono_frame(waveform: np.ndarray, sample_rate: int) -> av.AudioFrame:
    """Wrap a float32 waveform of shape (num_samples,) in a frame that starts at time 0."""
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(waveform[None]), format="fltp", layout="mono")
    frame.sample_rate = sample_rate
    frame.time_base = Fraction(1, sample_rate)
    frame.pts = 0
    return frame


def _apply_filter(audio: Tensor, sample_rate: int, filter_name: str, arguments: str) -> Tensor:
    """Filter each channel separately. The output includes the response to FLUSH_SECONDS of silence."""
    padded = pad_or_trim(audio, audio.shape[1] + int(FLUSH_SECONDS * sample_rate))
    channels = [_filter_channel(channel, sample_rate, filter_name, arguments) for channel in padded.numpy(force=True)]
    return torch.nn.utils.rnn.pad_sequence(channels, batch_first=True).to(audio.device)


def _filter_channel(waveform: np.ndarray, sample_rate: int, filter_name: str, arguments: str) -> Tensor:
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add_abuffer(sample_rate=sample_rate, format="fltp", layout="mono", time_base=Fraction(1, sample_rate)),
        graph.add(filter_name, arguments),
        graph.add("aformat", "fltp"),
        graph.add("abuffersink"),
    ).configure()
    graph.push(create_mono_frame(waveform, sample_rate))
    graph.push(None)

    chunks = []
    with suppress(av.EOFError):
        while True:
            chunks.append(graph.pull().to_ndarray()[0])
    return torch.from_numpy(np.concatenate(chunks))
