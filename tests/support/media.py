"""Builds and inspects the files of the writing tests with PyAV, and not through the package's writer."""

from contextlib import contextmanager
from fractions import Fraction

import av
import numpy as np
import pytest

from latentmark.media.reader import open_audio_file
from latentmark.media.writer import AudioFileWriter

VIDEO_FRAME_RATE = 25
CHAPTER_TITLES = ["One", "Zwei & Drei"]


def create_noise(num_samples, num_channels=1, seed=0):
    """Return low-passed noise of shape (num_samples, num_channels), which every lossy codec keeps recognizable."""
    noise = np.random.default_rng(seed).standard_normal((num_samples + 7, num_channels))
    return np.lib.stride_tricks.sliding_window_view(noise, 8, axis=0).sum(axis=2).astype(np.float32) / 40


def create_image(codec="mjpeg", size=16):
    encoder = av.CodecContext.create(codec, "w")
    encoder.width = encoder.height = size
    encoder.pix_fmt = "yuvj420p" if codec == "mjpeg" else "rgb24"
    encoder.time_base = Fraction(1)
    pixels = np.random.default_rng(0).integers(0, 256, (size, size, 3), np.uint8)
    return bytes(encoder.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24"))[0])


def encode_file(
    path,
    audio,
    sample_rate,
    codec,
    *,
    muxer=None,
    muxer_options=None,
    codec_options=None,
    layout=None,
    sample_format=None,
    bitrate=96,
    tags=None,
    video_codec=None,
    audio_start_seconds=0,
    num_tracks=1,
    cover=None,
    has_chapters=False,
    configure=None,
):
    """Write floats of shape (num_samples, num_channels), and return path.

    Args:
        bitrate: In kbps.
        cover: A JPEG image of 16 by 16 pixels.
        configure: Called with the container before its header is written.
    """
    layout = layout or f"{audio.shape[1]}c"
    duration_seconds = len(audio) / sample_rate
    with av.open(str(path), "w", muxer, container_options=muxer_options or {}) as output:
        output.metadata.update(tags or {})
        if has_chapters:
            output.set_chapters(create_chapters(duration_seconds))
        if video_codec:
            video = output.add_stream(video_codec, rate=VIDEO_FRAME_RATE, width=32, height=32, pix_fmt="yuv420p")
            if video_codec == "libx265":
                video.options["x265-params"] = "log-level=none:pools=1"
        streams = [
            output.add_stream(codec, sample_rate, codec_options, layout=layout, bit_rate=1000 * bitrate)
            for _ in range(num_tracks)
        ]
        if sample_format:
            streams[0].format = sample_format
        if cover:
            cover_stream = output.add_stream("mjpeg", width=16, height=16, pix_fmt="yuvj420p")
            cover_stream.disposition = av.stream.Disposition.attached_pic
        if configure:
            configure(output)
        output.start_encoding()

        if cover:
            packet = av.Packet(cover)
            packet.stream = cover_stream
            packet.pts = packet.dts = 0
            output.mux(packet)
        if video_codec:
            for index in range(round(VIDEO_FRAME_RATE * duration_seconds)):
                pixels = np.full((32, 32, 3), 8 * index % 256, np.uint8)
                output.mux(video.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
            output.mux(video.encode(None))
        for stream in streams:
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(audio, np.float32).reshape(1, -1), "flt", layout)
            frame.sample_rate = sample_rate
            frame.time_base = Fraction(1, sample_rate)
            frame.pts = round(audio_start_seconds * sample_rate)
            output.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def create_chapters(duration_seconds):
    length_ms = round(1000 * duration_seconds / len(CHAPTER_TITLES))
    return [
        {
            "id": index + 1,
            "start": index * length_ms,
            "end": (index + 1) * length_ms,
            "time_base": Fraction(1, 1000),
            "metadata": {"title": title},
        }
        for index, title in enumerate(CHAPTER_TITLES)
    ]


def rewrite_file(source, target, **options):
    """Pass the audio of source through the package's reader and writer without a watermark, and return target."""
    with open_audio_file(source) as reader:
        AudioFileWriter(reader, target, **options).write(target, reader.read_blocks())
    return target


def read_samples(path):
    """Return the samples that the package decodes, in shape (num_samples, num_channels)."""
    with open_audio_file(path) as reader:
        return np.concatenate([block.numpy().T for block in reader.read_blocks()])


def probe_file(path):
    """Return the properties of a file that rewriting it must keep."""
    with av.open(str(path)) as container:
        stream = container.streams.audio[0]
        tags = {name.lower(): value for name, value in (stream.metadata | container.metadata).items()}
        properties = {
            "sample_rate": stream.rate,
            "num_channels": stream.channels,
            "codec": stream.codec_context.codec.canonical_name,
            "title": tags.get("title"),
            "chapter_titles": [chapter["metadata"]["title"] for chapter in container.chapters()],
            "covers": [],
            "video_packets": [],
            "num_samples": 0,
        }
        for packet in container.demux():
            if packet.stream.type == "audio":
                properties["num_samples"] += sum(frame.samples for frame in packet.decode())
            elif packet.stream.type == "video" and packet.size:
                is_cover = packet.stream.disposition & av.stream.Disposition.attached_pic
                properties["covers" if is_cover else "video_packets"].append(bytes(packet))
    return properties


def measure_lag(reference, delayed):
    """Return the number of samples by which the 1-D array delayed lags reference."""
    fft_size = 2 * max(len(reference), len(delayed))
    correlation = np.fft.irfft(np.fft.rfft(delayed, fft_size) * np.fft.rfft(reference, fft_size).conj())
    return (int(correlation.argmax()) + fft_size // 2) % fft_size - fft_size // 2


@contextmanager
def limit_file_size(max_size):
    """Make writes beyond max_size bytes of any file fail, as on a full disk. Python ignores SIGXFSZ."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def create_vorbis_comments(fields):
    """Return a vendor string and fields such as b"TITLE=A title", as FLAC, Vorbis and Opus store them."""
    strings = b"".join(len(field).to_bytes(4, "little") + field for field in fields)
    return b"\x08\0\0\0a vendor" + len(fields).to_bytes(4, "little") + strings
