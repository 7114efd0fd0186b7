"""The table of file formats: extensions, FFmpeg demuxers and muxers, and the encoders that each one holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from latentmark.errors import LatentmarkError


@dataclass(frozen=True)
class MediaFormat:
    """How files with one extension are read and written.

    Attributes:
        demuxer: FFmpeg's demuxer. Formats with the same demuxer share a container and a tag format.
        muxer: FFmpeg's muxer.
        encoders: The audio encoders that the container holds, the default first.
        holds_video: Whether video and subtitle streams are copied into it.
        imported_codecs: If not empty, the only video codecs that are copied from another container. These muxers
            accept other codecs too, but then fail or write a stream that no player reads.
        holds_cover: Whether cover art from another container is copied into it.
        stores_encoder_delay: Whether a decoder can discard the samples that a lossy encoder puts before the audio.
        muxer_options: Options for the muxer.
    """

    demuxer: str
    muxer: str
    encoders: tuple[str, ...]
    holds_video: bool = False
    imported_codecs: tuple[str, ...] = ()
    holds_cover: bool = False
    stores_encoder_delay: bool = False
    muxer_options: Mapping[str, str] = field(default_factory=dict)


_PCM_LITTLE_ENDIAN = ("pcm_s16le", "pcm_s24le", "pcm_s32le", "pcm_f32le", "pcm_f64le")
_PCM_BIG_ENDIAN = ("pcm_s16be", "pcm_s24be", "pcm_s32be", "pcm_f32be", "pcm_f64be")
_PCM_COMPANDED = ("pcm_mulaw", "pcm_alaw")
_PCM_WAVE = (*_PCM_LITTLE_ENDIAN, "pcm_u8", *_PCM_COMPANDED)
_PCM_APPLE = (*_PCM_BIG_ENDIAN, "pcm_s8", *_PCM_COMPANDED)

_WAV = MediaFormat("wav", "wav", _PCM_WAVE, muxer_options={"rf64": "auto"})
_OGG = MediaFormat("ogg", "ogg", ("vorbis", "libopus", "flac"), stores_encoder_delay=True)
_MP4 = MediaFormat(
    "mov",
    "mp4",
    ("aac", "alac", "flac", "libopus", "libmp3lame", "ac3", "eac3", *_PCM_LITTLE_ENDIAN, *_PCM_BIG_ENDIAN),
    holds_video=True,
    holds_cover=True,
    stores_encoder_delay=True,
)
_MP4_AUDIO = replace(_MP4, encoders=("aac", "alac", "flac", "libopus", "eac3"), holds_video=False)
_QUICKTIME = MediaFormat(
    "mov",
    "mov",
    ("aac", "libmp3lame", "ac3", "eac3", *_PCM_LITTLE_ENDIAN, *_PCM_APPLE, "pcm_u8", "alac"),
    holds_video=True,
    stores_encoder_delay=True,
)
_3GP = MediaFormat("mov", "3gp", ("aac",), holds_video=True, stores_encoder_delay=True)
_MATROSKA = MediaFormat(
    "matroska",
    "matroska",
    ("libopus", "aac", "libmp3lame", "mp2", "ac3", "eac3", "flac", "alac", "wavpack", *_PCM_LITTLE_ENDIAN, "pcm_u8"),
    holds_video=True,
    holds_cover=True,
    stores_encoder_delay=True,
)
_WEBM = MediaFormat("matroska", "webm", ("libopus",), holds_video=True, stores_encoder_delay=True)
_ASF = MediaFormat("asf", "asf", ("wmav2", "wmav1", "libmp3lame", *_PCM_LITTLE_ENDIAN[:2]))
_MPEG_VIDEO = ("mpeg1video", "mpeg2video", "mpeg4")
_MPEG_PROGRAM_STREAM = MediaFormat(
    "mpeg", "mpeg", ("mp2", "libmp3lame", "ac3"), holds_video=True, imported_codecs=_MPEG_VIDEO
)
_MPEG_TRANSPORT_STREAM = MediaFormat(
    "mpegts",
    "mpegts",
    ("aac", "mp2", "libmp3lame", "ac3", "eac3"),
    holds_video=True,
    imported_codecs=(*_MPEG_VIDEO, "h264", "hevc"),
)

_FORMAT_TABLE = {
    (".wav", ".wave", ".bwf", ".rf64"): _WAV,
    (".w64",): MediaFormat("w64", "w64", _PCM_WAVE),
    (".flac",): MediaFormat("flac", "flac", ("flac",), holds_cover=True),
    (".aiff", ".aif", ".aifc"): MediaFormat(
        "aiff", "aiff", (*_PCM_APPLE, "pcm_u8", "pcm_s16le"), muxer_options={"write_id3v2": "1"}
    ),
    (".caf",): MediaFormat("caf", "caf", (*_PCM_APPLE, *_PCM_LITTLE_ENDIAN, "alac")),
    (".au", ".snd"): MediaFormat("au", "au", _PCM_APPLE),
    (".wv",): MediaFormat("wv", "wv", ("wavpack",)),
    (".mp3", ".mpga"): MediaFormat("mp3", "mp3", ("libmp3lame",), holds_cover=True, stores_encoder_delay=True),
    (".mp2",): MediaFormat("mp3", "mp2", ("mp2",)),
    (".aac",): MediaFormat("aac", "adts", ("aac",), muxer_options={"write_id3v2": "1"}),
    (".ac3",): MediaFormat("ac3", "ac3", ("ac3",)),
    (".eac3", ".ec3"): MediaFormat("eac3", "eac3", ("eac3",)),
    (".ogg", ".oga"): _OGG,
    (".opus",): replace(_OGG, encoders=("libopus",)),
    (".ogv",): replace(_OGG, encoders=("libopus", "flac"), holds_video=True, imported_codecs=("theora", "vp8")),
    # PyAV refuses cover art for FFmpeg's "ipod" muxer, so the "mp4" muxer writes these, with their brands.
    (".m4a", ".m4r"): replace(_MP4_AUDIO, muxer_options={"brand": "M4A "}),
    (".m4b",): replace(_MP4_AUDIO, muxer_options={"brand": "M4B "}),
    (".m4v",): replace(_MP4, muxer_options={"brand": "M4V "}),
    (".mp4",): _MP4,
    (".mov",): _QUICKTIME,
    (".3gp", ".3gpp"): _3GP,
    (".3g2",): replace(_3GP, muxer="3g2"),
    (".mkv",): _MATROSKA,
    (".mka",): replace(_MATROSKA, holds_video=False),
    (".webm",): _WEBM,
    (".weba",): replace(_WEBM, holds_video=False),
    (".avi",): MediaFormat(
        "avi",
        "avi",
        ("libmp3lame", "ac3", "mp2", "aac", *_PCM_WAVE),
        holds_video=True,
        imported_codecs=(*_MPEG_VIDEO, "mjpeg"),
    ),
    (".wma",): _ASF,
    (".wmv", ".asf"): replace(_ASF, holds_video=True, imported_codecs=("wmv1", "wmv2", "wmv3", "vc1", "mpeg4")),
    (".flv",): MediaFormat("flv", "flv", ("aac",), holds_video=True, imported_codecs=("flv1", "h264")),
    (".mpg", ".mpeg"): _MPEG_PROGRAM_STREAM,
    (".vob",): replace(_MPEG_PROGRAM_STREAM, muxer="vob"),
    (".ts",): _MPEG_TRANSPORT_STREAM,
    (".m2ts", ".mts"): replace(
        _MPEG_TRANSPORT_STREAM, encoders=("ac3", "eac3", "pcm_bluray"), muxer_options={"mpegts_m2ts_mode": "1"}
    ),
}
WRITABLE_FORMATS = {
    extension: media_format for extensions, media_format in _FORMAT_TABLE.items() for extension in extensions
}

# The demuxers of the extensions whose codecs (AMR and Speex) have no encoder in PyAV's wheels.
_READ_ONLY_DEMUXERS = {".amr": "amr", ".awb": "amr", ".spx": "ogg"}
FALLBACK_EXTENSION = ".flac"

MEDIA_EXTENSIONS = frozenset(WRITABLE_FORMATS) | frozenset(_READ_ONLY_DEMUXERS)

# FFmpeg's format_whitelist option. It has media containers only: a playlist would open other files and URLs.
DEMUXER_WHITELIST = ",".join(
    sorted({media_format.demuxer for media_format in WRITABLE_FORMATS.values()} | set(_READ_ONLY_DEMUXERS.values()))
)


def get_writable_extension(extension: str) -> str:
    """Return extension, such as ".WAV", unchanged if that format can be written, and otherwise a lossless one."""
    return extension if extension.lower() in WRITABLE_FORMATS else FALLBACK_EXTENSION


def get_output_format(target: Path) -> MediaFormat:
    """Return the format that the extension of target selects."""
    extension = target.suffix.lower()
    if extension not in WRITABLE_FORMATS:
        raise LatentmarkError(f"cannot write {target.name}: its name must end in one of {', '.join(WRITABLE_FORMATS)}")
    return WRITABLE_FORMATS[extension]
