"""Round trips through conventional lossy codecs. Each channel is encoded as a separate mono stream."""

import io
from collections.abc import Callable
from functools import partial

import av
import numpy as np
import soundfile
import torch
from torch import Tensor

from latentmark.attacks.dsp import apply_at_sample_rate, apply_bandpass
from latentmark.attacks.ffmpeg_filters import create_mono_frame
from latentmark.attacks.registry import AttackContext, Setting, register_attack
from latentmark.errors import LatentmarkError

OPUS_SAMPLE_RATE = 48_000  # the decoder's output has this sample rate, whatever the input's
TELEPHONE_SAMPLE_RATE = 8000
TELEPHONE_BAND_HZ = (300, 3400)

RoundTrip = Callable[[np.ndarray, int], np.ndarray]  # from a mono waveform and its sample rate to the decoded waveform


@register_attack("mp3", kbps=Setting("32", 8, 320))
def apply_mp3(audio: Tensor, context: AttackContext, kbps: float) -> Tensor:
    """MP3 with LAME, at `kbps` per channel."""
    round_trip = partial(_round_trip_with_ffmpeg, container_format="mp3", encoder="libmp3lame", kbps=kbps)
    return _apply_codec(round_trip, audio, context, _find_nearest_sample_rate("libmp3lame", context.sample_rate))


@register_attack("aac", kbps=Setting("32", 8, 320))
def apply_aac(audio: Tensor, context: AttackContext, kbps: float) -> Tensor:
    """AAC with FFmpeg's encoder, at `kbps` per channel."""
    round_trip = partial(_round_trip_with_ffmpeg, container_format="mp4", encoder="aac", kbps=kbps)
    return _apply_codec(round_trip, audio, context, _find_nearest_sample_rate("aac", context.sample_rate))


@register_attack("opus", kbps=Setting("12", 6, 256))
def apply_opus(audio: Tensor, context: AttackContext, kbps: float) -> Tensor:
    """Opus with libopus, at `kbps` per channel."""
    round_trip = partial(_round_trip_with_ffmpeg, container_format="ogg", encoder="libopus", kbps=kbps)
    return _apply_codec(round_trip, audio, context, OPUS_SAMPLE_RATE)


@register_attack("gsm")
def apply_gsm(audio: Tensor, context: AttackContext) -> Tensor:
    """GSM 06.10: 13 kbps at 8 kHz."""
    return _apply_codec(partial(_round_trip_with_soundfile, subtype="GSM610"), audio, context, TELEPHONE_SAMPLE_RATE)


@register_attack("telephone")
def apply_telephone_channel(audio: Tensor, context: AttackContext) -> Tensor:
    """A telephone channel: a 300-3400 Hz band-pass filter, then G.711 mu-law at 8 kHz."""
    filtered = apply_bandpass(audio, context, *TELEPHONE_BAND_HZ)
    return _apply_codec(partial(_round_trip_with_soundfile, subtype="ULAW"), filtered, context, TELEPHONE_SAMPLE_RATE)


def _apply_codec(round_trip: RoundTrip, audio: Tensor, context: AttackContext, codec_sample_rate: int) -> Tensor:
    def process_channels(resampled: Tensor) -> Tensor:
        channels = [round_trip(channel, codec_sample_rate) for channel in resampled.numpy(force=True)]
        return torch.from_numpy(np.stack(channels))

    return apply_at_sample_rate(process_channels, audio, context, codec_sample_rate)


def _find_nearest_sample_rate(encoder: str, sample_rate: int) -> int:
    supported_sample_rates = av.Codec(encoder, "w").audio_rates or []
    return min(supported_sample_rates, key=lambda supported: abs(supported - sample_rate))


def _round_trip_with_ffmpeg(
    waveform: np.ndarray, sample_rate: int, container_format: str, encoder: str, kbps: float
) -> np.ndarray:
    file = io.BytesIO()
    try:
        with av.open(file, "w", format=container_format) as container:
            stream = container.add_stream(encoder, rate=sample_rate, layout="mono", bit_rate=round(kbps * 1000))
            assert isinstance(stream, av.AudioStream)
            container.mux([*stream.encode(create_mono_frame(waveform, sample_rate)), *stream.encode(None)])
        file.seek(0)
        with av.open(file, "r", format=container_format) as encoded:
            return np.concatenate([frame.to_ndarray()[0] for frame in encoded.decode(audio=0)])
    except av.FFmpegError as error:
        raise LatentmarkError(f"{encoder} failed at {kbps:g} kbps and {sample_rate} Hz: {error}") from error


def _round_trip_with_soundfile(waveform: np.ndarray, sample_rate: int, subtype: str) -> np.ndarray:
    file = io.BytesIO()
    soundfile.write(file, waveform.clip(-1, 1), sample_rate, subtype, format="WAV")
    file.seek(0)
    decoded, _ = soundfile.read(file, frames=len(waveform), dtype="float32")
    return decoded
