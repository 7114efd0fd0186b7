"""Builds the bytes of media files with soundfile, PyAV and struct, and reads them back through the package."""

import functools
import io
import struct
from fractions import Fraction

import av
import numpy as np
import soundfile
import torch

from latentmark.media.reader import open_audio_file

SAMPLE_RATE = 48_000
NUM_SAMPLES = 72_000
FRAME_LENGTH = 960
VIDEO_FRAME_RATE = 25

SOUNDFILE_FORMATS = {
    "wav": ("WAV", "PCM_16"),
    "rifx": ("WAV", "PCM_16", "BIG"),
    "rf64": ("RF64", "PCM_24"),
    "w64": ("W64", "PCM_16"),
    "aiff": ("AIFF", "PCM_16"),
    "caf": ("CAF", "PCM_16"),
    "au": ("AU", "PCM_16"),
    "flac": ("FLAC", "PCM_16"),
    "vorbis": ("OGG", "VORBIS"),
    "lame_mp3": ("MP3", "MPEG_LAYER_III"),
}
# The muxer, the encoder and the muxer's options.
PYAV_FORMATS = {
    "mp3": ("mp3", "libmp3lame", {}),
    "mp3_without_xing": ("mp3", "libmp3lame", {"write_xing": "0", "id3v2_version": "0"}),
    "mp2": ("mp2", "mp2", {}),
    "adts": ("adts", "aac", {}),
    "ac3": ("ac3", "ac3", {}),
    "eac3": ("eac3", "eac3", {}),
    "opus": ("ogg", "libopus", {}),
    "webm": ("webm", "libopus", {}),
    "live_webm": ("webm", "libopus", {"live": "1"}),
    "mka": ("matroska", "flac", {}),
    "m4a": ("ipod", "aac", {}),
    "alac": ("ipod", "alac", {}),
    "fragmented_m4a": ("mp4", "aac", {"movflags": "empty_moov", "frag_duration": "300000"}),
    "wavpack": ("wv", "wavpack", {}),
    "avi": ("avi", "pcm_s16le", {}),
    "flv": ("flv", "aac", {}),
    "wma": ("asf", "wmav2", {}),
    "mpegts": ("mpegts", "mp2", {}),
}

ID3V1_TAG = b"TAG" + b"A title".ljust(125, b"\0")
ID3V2_TAG = b"ID3\x03\0\0\0\0\0\x12" + b"TIT2\0\0\0\x08\0\0" + b"\0A title"
LYRICS3_TAG = b"LYRICSBEGININD0000210LYR00005hello000034LYRICS200"
APE_ITEM = struct.pack("<II", 7, 0) + b"Title\0A title"
APE_FOOTER = struct.pack("<8s4I8x", b"APETAGEX", 2000, len(APE_ITEM) + 32, 1, 0)
APE_TAG = struct.pack("<8s4I8x", b"APETAGEX", 2000, len(APE_ITEM) + 32, 1, 0xA0000000) + APE_ITEM + APE_FOOTER
TAGS = {
    "id3v1": ID3V1_TAG,
    "extended_id3v1": b"TAG+".ljust(227, b"\0") + ID3V1_TAG,
    "id3v2": ID3V2_TAG,
    "ape": APE_TAG,
    "ape_without_header": APE_ITEM + APE_FOOTER,
    "lyrics3": LYRICS3_TAG + ID3V1_TAG,
}


class PipeBuffer(io.BytesIO):
    """A muxer cannot go back in this to fill in a size."""

    def seekable(self):
        return False


def generate_noise(num_samples=NUM_SAMPLES, num_channels=1, seed=0):
    """Return int16 samples of shape (num_channels, num_samples). No stretch of them is silent."""
    return np.random.default_rng(seed).integers(-8000, 8000, (num_channels, num_samples), dtype=np.int16)


def to_floats(samples):
    return samples / np.float32(2**15)


def mux_audio(samples, muxer, encoder, options=None, *, layout="mono", offsets=None, video=None, pipe=False):
    """Return a file with samples, int16 of shape (num_channels, num_samples).

    offsets maps the index of each frame of FRAME_LENGTH samples to the seconds added to its timestamp.
    """
    buffer = PipeBuffer() if pipe else io.BytesIO()
    with av.open(buffer, "w", muxer, container_options=options or {}) as container:
        stream = container.add_stream(encoder, rate=SAMPLE_RATE, layout=layout, bit_rate=64_000 * len(samples))
        if encoder == "aac":
            stream.options = {"aac_coder": "fast"}
        if encoder == "wavpack":  # whose default is 8 bits
            stream.format = "s16p"
        if video:
            video_stream = container.add_stream(video, rate=VIDEO_FRAME_RATE, width=32, height=32, pix_fmt="yuv420p")
            for _ in range(VIDEO_FRAME_RATE):
                image = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8), format="rgb24")
                container.mux(video_stream.encode(image))
            container.mux(video_stream.encode(None))
        for index, start in enumerate(range(0, samples.shape[1], FRAME_LENGTH)):
            frame = av.AudioFrame.from_ndarray(samples[:, start : start + FRAME_LENGTH].copy(), "s16p", layout)
            frame.sample_rate = SAMPLE_RATE
            frame.time_base = Fraction(1, SAMPLE_RATE)
            frame.pts = start + (round(offsets(index) * SAMPLE_RATE) if offsets else 0)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return buffer.getvalue()


@functools.cache
def build_file(format_name, seed=0):
    """Return generate_noise(seed=seed) in a format of SOUNDFILE_FORMATS or PYAV_FORMATS, or "streamed_" + a muxer."""
    samples = generate_noise(seed=seed)
    if format_name in PYAV_FORMATS:
        return mux_audio(samples, *PYAV_FORMATS[format_name])
    if format_name.startswith("streamed_"):
        muxer = format_name.removeprefix("streamed_")
        encoder = {"flac": "flac", "wav": "pcm_s16le", "w64": "pcm_s16le"}.get(muxer, "pcm_s16be")
        return mux_audio(samples, muxer, encoder, pipe=True)
    container_format, *subtype_and_endianness = SOUNDFILE_FORMATS[format_name]
    buffer = io.BytesIO()
    soundfile.write(buffer, samples.T, SAMPLE_RATE, *subtype_and_endianness, format=container_format)
    return buffer.getvalue()


def build_chunk(chunk_id, payload):
    return chunk_id + struct.pack("<I", len(payload)) + payload + bytes(len(payload) % 2)


def build_wav(samples, *, data_size=None, riff_size=None, header=b"", trailer=b"", sample_rate=SAMPLE_RATE):
    """Return a 16-bit mono WAV file with any declared sizes, and any bytes before and after its audio chunk."""
    audio = samples.astype("<i2").tobytes()
    data_size = len(audio) if data_size is None else data_size
    body = b"WAVE" + build_chunk(b"fmt ", struct.pack("<HHIIHH", 1, 1, sample_rate, 2 * sample_rate, 2, 16)) + header
    if riff_size is None:
        riff_size = min(len(body) + 8 + data_size + len(trailer), 0xFFFFFFFF)
    return b"RIFF" + struct.pack("<I", riff_size) + body + b"data" + struct.pack("<I", data_size) + audio + trailer


def zero_bytes(content, offset, size):
    return (content[:offset] + bytes(size) + content[offset + size :])[: len(content)]


def read_samples(path):
    """Return all the samples of path, with shape (num_channels, num_samples)."""
    with open_audio_file(path) as reader:
        return torch.cat(list(reader.read_blocks()), dim=1).numpy()


def read_content(directory, content):
    """Return all the samples of a file with content. Its name has no extension."""
    path = directory / "input"
    path.write_bytes(content)
    return read_samples(path)
