"""Selects the encoder, sample type, sample rate and channel layout of an output file."""

import re
from dataclasses import dataclass

import av

from latentmark.errors import LatentmarkError
from latentmark.media.containers import translate_read_errors
from latentmark.media.formats import MediaFormat
from latentmark.media.layouts import assign_default_positions, has_positions, select_layout, sort_channels
from latentmark.media.reader import AudioFileReader

# The number of samples by which each lossy encoder delays the audio. WMA decoders discard the delay themselves.
LOSSY_ENCODER_DELAYS = {
    "aac": 1024,
    "ac3": 256,
    "eac3": 256,
    "libmp3lame": 1105,
    "libopus": 312,
    "mp2": 481,
    "vorbis": 0,
    "wmav1": 0,
    "wmav2": 0,
}
# The bit depth of each integer sample type. The other sample types are "f32" and "f64".
INTEGER_BIT_DEPTHS = {"s8": 8, "mulaw": 16, "alaw": 16, "s16": 16, "s24": 24, "s32": 32}

_LOSSLESS_SAMPLE_TYPES = {
    "alac": ("s16", "s24"),
    "flac": ("s16", "s24"),
    "pcm_bluray": ("s16", "s24"),
    "wavpack": ("s8", "s16", "s24", "s32", "f32"),
}
_PCM_NAME_PATTERN = re.compile(r"pcm_(?:(?P<law>mulaw|alaw)|(?P<kind>[suf])(?P<bit_depth>\d+))")
_ENCODERS_BY_CODEC = {"mp3": "libmp3lame", "opus": "libopus"}
# These are kept in any container that holds them; other codecs are kept only within their own container.
_PORTABLE_ENCODERS = ("alac", "libopus")
OPUS_SAMPLE_RATE = 48_000
_WMA_SAMPLE_RATES = (8000, 11_025, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000)


@dataclass(frozen=True)
class EncoderConfig:
    """How an output's audio is encoded.

    Attributes:
        encoder: FFmpeg's name for the encoder.
        sample_type: A key of INTEGER_BIT_DEPTHS, "f32" or "f64"; None for a lossy encoder.
        sample_rate: The source's, unless the encoder lacks it.
        layout: The layout of the encoded channels.
        channel_order: For each encoded channel, its index in the source.
    """

    encoder: str
    sample_type: str | None
    sample_rate: int
    layout: av.AudioLayout
    channel_order: list[int]

    @property
    def is_lossy(self) -> bool:
        return self.sample_type is None


def get_matching_encoder(stream: av.AudioStream) -> str:
    """Return the name that an encoder of the codec of stream has, or would have."""
    codec_name = stream.codec_context.codec.canonical_name
    return _ENCODERS_BY_CODEC.get(codec_name, codec_name)


def get_sample_type(reader: AudioFileReader) -> str | None:
    """Return the sample type that holds the source's samples, or None if its codec is lossy."""
    codec = reader.stream.codec_context.codec
    if pcm_sample_type := _parse_pcm_name(codec.name):
        return pcm_sample_type
    if not codec.lossless:
        return None
    match reader.stream.format.packed.name:
        case "u8":
            return "s8"
        case "s16":
            return "s16"
        case "s32":
            return "s32" if _has_32_bit_samples(reader) else "s24"
        case _:  # DTS counts as lossless, and decodes to floats where it is not
            return "f32" if codec.name == "wavpack" else None


def select_encoder(
    reader: AudioFileReader, output_format: MediaFormat, *, is_same_container: bool, require_lossy: bool
) -> EncoderConfig:
    """Return the configuration that stores the source's audio in output_format with the least change.

    The order of preference is the source's codec, the format's default if that is lossy, the
    lossless encoders by how well their sample type fits, and the other lossy encoders. The first one
    that holds the source's channels is selected.

    Raises:
        LatentmarkError: No encoder holds that many channels.
    """
    stream = reader.stream
    source_encoder = get_matching_encoder(stream)
    source_sample_type = get_sample_type(reader)
    kept_encoder = source_encoder if is_same_container or source_encoder in _PORTABLE_ENCODERS else None
    candidates = _rank_encoders(output_format.encoders, source_sample_type)
    if (kept_encoder, source_sample_type) == ("flac", "s32"):  # few decoders support this, so no other source gets it
        candidates.insert(0, ("flac", "s32"))
    candidates.sort(key=lambda candidate: candidate[0] != kept_encoder)
    for encoder, sample_type in candidates:
        is_lossy = sample_type is None
        if require_lossy and not is_lossy:
            continue
        if encoder == kept_encoder and encoder.startswith("pcm_"):  # the container stored this order before
            source_layout = stream.layout
            channel_order = list(range(stream.channels))
        else:
            source_layout, channel_order = sort_channels(stream.layout)
        if output_format.muxer == "mp4" and encoder.startswith("pcm_"):  # this muxer needs speaker positions for PCM
            source_layout = assign_default_positions(source_layout)
            if not has_positions(source_layout):
                continue
        if layout := select_layout(encoder, source_layout, is_lossy=is_lossy):
            return EncoderConfig(encoder, sample_type, _select_sample_rate(encoder, stream.rate), layout, channel_order)
    raise LatentmarkError(f"the {output_format.muxer} format cannot hold {stream.channels} channels; write a .wav file")


def _rank_encoders(encoders: tuple[str, ...], source_sample_type: str | None) -> list[tuple[str, str | None]]:
    """Return pairs of an encoder and its sample type, best first."""
    if source_sample_type in ("f32", "f64"):
        sample_types = [source_sample_type, "f32", "s24"]
    elif source_sample_type in ("s24", "s32"):
        sample_types = [source_sample_type, "s24"]
    else:  # 16 bits hold lossy audio too
        sample_types = [source_sample_type or "s16", "s16"]

    lossy: list[tuple[str, str | None]] = [(name, None) for name in encoders if name in LOSSY_ENCODER_DELAYS]
    lossless: list[tuple[str, str | None]] = [
        (name, sample_type)
        for sample_type in sample_types
        for name in encoders
        if sample_type in _LOSSLESS_SAMPLE_TYPES.get(name, [_parse_pcm_name(name)])
    ]
    return lossy[:1] + lossless + lossy[1:]


def _has_32_bit_samples(reader: AudioFileReader) -> bool:
    """Read the bit depth from the codec's header: FFmpeg decodes both 24 and 32 bits to "s32"."""
    context = reader.stream.codec_context
    if context.name == "flac" and context.extradata:
        # Bits 103 to 107 of STREAMINFO hold the bit depth less 1.
        return (int.from_bytes(context.extradata[12:14], "big") >> 4 & 0x1F) + 1 > 24
    if context.name == "wavpack":
        with reader.open_container() as container, translate_read_errors():
            block = bytes(next(container.demux(container.streams[reader.stream.index])))
        # The low 2 bits of a block's flags hold the number of bytes in a sample less 1.
        return (int.from_bytes(block[24:28], "little") & 0x03) + 1 == 4
    return False


def _parse_pcm_name(codec_name: str) -> str | None:
    """Return the sample type in a name such as "pcm_u24be", whatever its signedness and byte order."""
    match = _PCM_NAME_PATTERN.match(codec_name)
    if match is None:
        return None
    if match["law"]:
        return match["law"]
    bit_depth = int(match["bit_depth"])
    if match["kind"] == "f":
        return f"f{max(bit_depth, 32)}"
    return f"s{min(bit_depth, 32)}"


def _select_sample_rate(encoder: str, sample_rate: int) -> int:
    """Return sample_rate if encoder supports it, and otherwise the next higher supported rate, or the highest."""
    supported_rates = _WMA_SAMPLE_RATES if encoder.startswith("wma") else av.Codec(encoder, "w").audio_rates
    if not supported_rates or sample_rate in supported_rates:
        return sample_rate
    if encoder == "libopus":  # it is decoded at this rate in any case
        return OPUS_SAMPLE_RATE
    return min((rate for rate in supported_rates if rate > sample_rate), default=max(supported_rates))
