import io
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
import soundfile
import torch
from support.media_files import (
    NUM_SAMPLES,
    SAMPLE_RATE,
    build_file,
    build_wav,
    generate_noise,
    mux_audio,
    read_content,
    read_samples,
    to_floats,
    zero_bytes,
)

from latentmark import LatentmarkError
from latentmark.media.reader import open_audio_file


@pytest.mark.parametrize(
    ("subtype", "dtype"),
    [
        *((subtype, np.float32) for subtype in ("PCM_U8", "PCM_16", "FLOAT", "ULAW", "ALAW")),
        *((subtype, np.float64) for subtype in ("PCM_24", "PCM_32", "DOUBLE")),
    ],
)
def test_samples_equal_those_of_libsndfile(tmp_path, subtype, dtype):
    path = tmp_path / "input.wav"
    soundfile.write(path, np.random.default_rng(0).uniform(-1, 1, (5000, 2)), SAMPLE_RATE, subtype)
    np.testing.assert_array_equal(read_samples(path), soundfile.read(path, dtype=dtype)[0].T, strict=True)


@pytest.mark.parametrize("subtype", ["PCM_24", "PCM_32", "FLOAT"])
def test_wide_big_endian_wav_raises(tmp_path, subtype):
    soundfile.write(tmp_path / "input.wav", np.zeros(99), SAMPLE_RATE, subtype, "BIG")
    with pytest.raises(LatentmarkError, match="RIFX"):
        read_samples(tmp_path / "input.wav")


@pytest.mark.parametrize("layout", ["2.1", "quad", "5.0", "5.1", "5.1(side)", "6.1", "7.1"])
@pytest.mark.parametrize(("muxer", "encoder"), [("wav", "pcm_s16le"), ("flac", "flac"), ("wv", "wavpack")])
def test_surround_channels_keep_their_order(tmp_path, layout, muxer, encoder):
    samples = generate_noise(5000, av.AudioLayout(layout).nb_channels)
    content = mux_audio(samples, muxer, encoder, layout=layout)
    np.testing.assert_array_equal(read_content(tmp_path, content), to_floats(samples))


@pytest.mark.parametrize("num_channels", [9, 32])
def test_channels_without_a_layout_are_read(tmp_path, num_channels):
    samples = generate_noise(5000, num_channels)
    soundfile.write(tmp_path / "input.wav", samples.T, SAMPLE_RATE)
    np.testing.assert_array_equal(read_samples(tmp_path / "input.wav"), to_floats(samples))


def test_m4b_with_a_cover_and_chapters_is_read(tmp_path):
    path = tmp_path / "input.m4b"
    with av.open(io.BytesIO(build_file("alac"))) as source, av.open(str(path), "w", "mp4") as output:
        audio_stream = output.add_stream_from_template(source.streams.audio[0])
        cover_stream = output.add_stream("mjpeg", width=16, height=16, pix_fmt="yuvj420p")
        cover_stream.disposition = av.stream.Disposition.attached_pic
        time_base = source.streams.audio[0].time_base
        output.set_chapters([{"id": 1, "start": 0, "end": NUM_SAMPLES, "time_base": time_base, "metadata": {}}])
        output.mux(cover_stream.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8), format="rgb24")))
        for packet in source.demux():
            if packet.size:
                packet.stream = audio_stream
                output.mux(packet)
    np.testing.assert_array_equal(
        read_content(tmp_path, path.read_bytes() * 2), np.tile(to_floats(generate_noise()), 2)
    )


def test_duration_covers_concatenated_files(tmp_path):
    path = tmp_path / "input.wav"
    path.write_bytes(build_file("streamed_wav") * 3)
    with open_audio_file(path) as reader:
        assert reader.duration_seconds == pytest.approx(3 * NUM_SAMPLES / SAMPLE_RATE)


@pytest.mark.parametrize(("start_seconds", "duration_seconds"), [(0, 1), (10, 2), (12, 5)])
def test_read_excerpt_selects_samples(tmp_path, start_seconds, duration_seconds):
    samples = generate_noise(13 * SAMPLE_RATE)  # more than one block
    path = tmp_path / "input.wav"
    path.write_bytes(build_wav(samples))
    with open_audio_file(path) as reader:
        excerpt = reader.read_excerpt(start_seconds, duration_seconds)
    expected = to_floats(samples)[:, start_seconds * SAMPLE_RATE : (start_seconds + duration_seconds) * SAMPLE_RATE]
    assert torch.equal(excerpt, torch.from_numpy(expected))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>" * 99, "not audio"),
        (np.random.default_rng(0).bytes(99_999), "not audio|damaged"),
        (b"ffconcat version 1.0\nfile valid.wav\n", "not audio"),
    ],
    ids=["empty", "text", "random", "playlist"],
)
@pytest.mark.parametrize("extension", ["wav", "mp3", "flac"])
def test_content_other_than_audio_raises(tmp_path, content, cause, extension):
    (tmp_path / "valid.wav").write_bytes(build_file("wav"))
    path = tmp_path / f"input.{extension}"
    path.write_bytes(content)
    with pytest.raises(LatentmarkError, match=rf"input\.{extension}: .*({cause})"):
        read_samples(path)


@pytest.mark.parametrize(
    ("samples", "sample_rate", "cause"),
    [
        (np.zeros(0), 16_000, "no samples"),
        (np.full(99, np.nan), 16_000, "NaN"),
        (np.zeros(99), 4000, "sample.rate"),
        (np.zeros((99, 40)), 16_000, "40 channels"),
    ],
)
def test_audio_outside_the_limits_raises(tmp_path, samples, sample_rate, cause):
    soundfile.write(tmp_path / "input.wav", samples, sample_rate, "FLOAT")
    with pytest.raises(LatentmarkError, match=f"input.wav: .*{cause}"):
        read_samples(tmp_path / "input.wav")


def test_declared_duration_beyond_the_limit_raises(tmp_path):
    content = bytearray(build_file("flac"))
    content[21] |= 0x0F  # the top bits of the sample count
    with pytest.raises(LatentmarkError, match="hours"):
        read_content(tmp_path, content)


@pytest.mark.parametrize(
    ("name", "cause"), [("missing", "No such file"), ("", "Is a directory"), ("a\0b", "null"), ("x" * 300, "too long")]
)
def test_unreadable_path_raises(tmp_path, name, cause):
    with pytest.raises(LatentmarkError, match=f"cannot be read: .*{cause}"):
        read_samples(tmp_path / name)


def test_error_in_the_callers_block_is_not_translated(tmp_path):
    path = tmp_path / "input.wav"
    path.write_bytes(build_file("wav"))
    with pytest.raises(PermissionError), open_audio_file(path):
        raise PermissionError


def test_damage_is_reported_only_to_the_thread_that_reads_it(tmp_path):
    def is_readable(path):
        try:
            return read_samples(path).shape == (1, NUM_SAMPLES)
        except LatentmarkError:
            return False

    (tmp_path / "intact").write_bytes(build_file("flac"))
    (tmp_path / "damaged").write_bytes(zero_bytes(build_file("flac"), 50_000, 100))
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(is_readable, [tmp_path / "intact", tmp_path / "damaged"] * 8)) == [True, False] * 8


def test_reading_prints_nothing_and_leaves_the_log_level(tmp_path, capfd):
    with pytest.raises(LatentmarkError):
        read_content(tmp_path, zero_bytes(build_file("flac"), 50_000, 100))
    assert capfd.readouterr().err == ""
    assert av.logging.get_level() is None


@pytest.mark.slow
def test_memory_does_not_grow_with_length(tmp_path):
    path = tmp_path / "input.wav"
    peak_sizes = []
    for num_samples in (2**21, 2**23):
        path.write_bytes(build_wav(generate_noise(num_samples), data_size=0xFFFFFFFF))
        tracemalloc.start()  # the reader's buffers are all bytes or NumPy arrays, which it traces
        with open_audio_file(path) as reader:
            assert sum(block.shape[1] for block in reader.read_blocks()) == num_samples
        peak_sizes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_sizes[1] < 1.1 * peak_sizes[0]
