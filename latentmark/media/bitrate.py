"""Selects the bitrate of a lossy output. All bitrates here are in kbps, for all channels together."""

import math
from collections.abc import Sequence
from numbers import Real

from latentmark.errors import LatentmarkError
from latentmark.media import vorbis
from latentmark.media.containers import get_demuxer_name, translate_read_errors
from latentmark.media.encoders import EncoderConfig, get_matching_encoder, get_sample_type
from latentmark.media.reader import AudioFileReader

# A second generation at the source's own bitrate would add as much coding noise as the first.
BITRATE_MARGIN = 1.5
MAX_DEFAULT_BITRATE_PER_CHANNEL = 128
MAX_DEFAULT_BITS_PER_SAMPLE = 5
MAX_DEFAULT_MP3_BITS_PER_SAMPLE = 8
MIN_BITRATE_PER_CHANNEL = 16
# Rules of thumb for the bitrate that each codec needs for the quality of Opus. Speech codecs count as Opus.
RELATIVE_BITRATES = {
    "aac": 1.3,
    "vorbis": 1.3,
    "libmp3lame": 1.6,
    "eac3": 1.6,
    "wmav1": 1.6,
    "wmav2": 1.6,
    "ac3": 2.0,
    "mp2": 2.2,
}
HE_AAC_RELATIVE_BITRATE = 0.7

_MPEG_1_MIN_SAMPLE_RATE = 32_000
_MPEG_2_MIN_SAMPLE_RATE = 16_000
_MPEG_2_BITRATES = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_MPEG_2_5_BITRATES = (8, 16, 24, 32, 40, 48, 56, 64)
_MP3_BITRATES = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_MP2_MONO_BITRATES = (32, 48, 56, 64, 80, 96, 112, 128, 160, 192)
_MP2_STEREO_BITRATES = (64, 96, 112, 128, 160, 192, 224, 256, 320, 384)
_AC3_BITRATES = (*_MP3_BITRATES, 384, 448, 512, 576, 640)
_MAX_AAC_BITS_PER_SAMPLE = 6


def select_bitrate(reader: AudioFileReader, config: EncoderConfig) -> int | None:
    """Return the bitrate that follows the source's with BITRATE_MARGIN, or None for Vorbis at its default quality.

    The margin never raises the bitrate above that for a lossless source.
    """
    source_bitrate = measure_bitrate(reader) if get_sample_type(reader) is None else None
    if not source_bitrate:
        return None if config.encoder == "vorbis" else _find_nearest(list_bitrates(config), _compute_default(config))

    is_he_aac = (reader.stream.profile or "").startswith("HE-AAC")
    source_encoder = get_matching_encoder(reader.stream)
    source_cost = HE_AAC_RELATIVE_BITRATE if is_he_aac else RELATIVE_BITRATES.get(source_encoder, 1.0)
    output_cost = RELATIVE_BITRATES.get(config.encoder, 1.0)
    bitrate = source_bitrate * BITRATE_MARGIN * max(output_cost / source_cost, 1.0)
    min_bitrate = MIN_BITRATE_PER_CHANNEL * output_cost * config.layout.nb_channels
    max_bitrate = max(_compute_default(config), source_bitrate)
    return _find_nearest(list_bitrates(config), min(max(bitrate, min_bitrate), max_bitrate))


def check_bitrate(bitrate: object, config: EncoderConfig) -> int:
    """Return the supported bitrate that is nearest to the caller's, which must be within the encoder's range."""
    if isinstance(bitrate, bool) or not isinstance(bitrate, Real) or not math.isfinite(bitrate):
        raise LatentmarkError(f"bitrate must be a number in kbps, such as 64, not {bitrate!r}")
    bitrates = list_bitrates(config)
    if not bitrates[0] <= float(bitrate) <= bitrates[-1]:
        raise LatentmarkError(
            f"bitrate must be from {bitrates[0]} to {bitrates[-1]} kbps for {config.encoder} with "
            f"{config.layout.nb_channels} channel(s) at {config.sample_rate} Hz, not {bitrate}"
        )
    return _find_nearest(bitrates, float(bitrate))


def list_bitrates(config: EncoderConfig) -> Sequence[int]:
    """Return the bitrates that a lossy encoder supports, in ascending order."""
    num_channels = config.layout.nb_channels
    match config.encoder:
        case "vorbis":
            return vorbis.list_nominal_bitrates(config.sample_rate, num_channels)
        case "libopus":
            return range(6 * num_channels, 256 * num_channels + 1)
        case "aac":
            return range(8 * num_channels, _MAX_AAC_BITS_PER_SAMPLE * config.sample_rate * num_channels // 1000 + 1)
        case "libmp3lame" | "mp2" if config.sample_rate < _MPEG_2_MIN_SAMPLE_RATE:
            return _MPEG_2_5_BITRATES
        case "libmp3lame" | "mp2" if config.sample_rate < _MPEG_1_MIN_SAMPLE_RATE:
            return _MPEG_2_BITRATES
        case "libmp3lame":
            return _MP3_BITRATES
        case "mp2":
            return _MP2_MONO_BITRATES if num_channels == 1 else _MP2_STEREO_BITRATES
        case "ac3":
            return [bitrate for bitrate in _AC3_BITRATES if bitrate >= 24 * num_channels]
        case "eac3":
            return range(max(32, 24 * num_channels), 1536 + 1)
        case _:  # WMA
            return range(24 * num_channels, 160 * num_channels + 1)


def measure_bitrate(reader: AudioFileReader) -> float:
    """Return the mean bitrate of the source's audio packets, or 0 if they have no duration.

    Most containers state no bitrate, or one that is estimated from the first few packets. MP4's is exact. For
    Vorbis the nominal bitrate is returned, since it identifies the quality setting, as the output's does.
    """
    is_vorbis = get_matching_encoder(reader.stream) == "vorbis"
    if reader.stream.bit_rate and (is_vorbis or get_demuxer_name(reader.container) == "mov"):
        return reader.stream.bit_rate / 1000
    num_bytes = 0
    duration = 0
    with reader.open_container() as container, translate_read_errors():
        stream = container.streams[reader.stream.index]
        for packet in container.demux(stream):
            num_bytes += packet.size
            duration += packet.duration or 0
        seconds = float(duration * (stream.time_base or 0)) or reader.duration_seconds
    return 8 * num_bytes / seconds / 1000 if seconds else 0.0


def _compute_default(config: EncoderConfig) -> float:
    """Return the bitrate for a lossless source."""
    if config.encoder == "vorbis":
        return list_bitrates(config)[vorbis.DEFAULT_QUALITY]
    bits_per_sample = MAX_DEFAULT_MP3_BITS_PER_SAMPLE if config.encoder == "libmp3lame" else MAX_DEFAULT_BITS_PER_SAMPLE
    bitrate_per_channel = min(MAX_DEFAULT_BITRATE_PER_CHANNEL, bits_per_sample * config.sample_rate / 1000)
    return bitrate_per_channel * config.layout.nb_channels


def _find_nearest(bitrates: Sequence[int], bitrate: float) -> int:
    """Return the member of bitrates that is nearest to bitrate, and of two the higher."""
    return min(reversed(bitrates), key=lambda candidate: abs(candidate - bitrate))
