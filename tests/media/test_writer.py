"""Tests of the samples, timing and errors of the output, in every format. No watermark is embedded."""

import errno
import os

import av
import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.media import (
    create_noise,
    encode_file,
    limit_file_size,
    measure_lag,
    probe_file,
    read_samples,
    rewrite_file,
)

from latentmark import LatentmarkError
from latentmark.media import writer as writer_module
from latentmark.media.formats import WRITABLE_FORMATS
from latentmark.media.reader import open_audio_file
from latentmark.media.writer import AudioFileWriter

SAMPLE_RATE = 48_000
NUM_SAMPLES = 9001
LOSSLESS_EXTENSIONS = [".wav", ".w64", ".flac", ".aiff", ".caf", ".au", ".wv"]
EXTENSIONS_BY_MUXER = {media_format.muxer: extension for extension, media_format in reversed(WRITABLE_FORMATS.items())}
# One extension for each muxer, and Opus, which shares its muxer with the Vorbis of libsndfile.
DISTINCT_EXTENSIONS = [*sorted(EXTENSIONS_BY_MUXER.values()), ".opus"]


@pytest.fixture
def wav_path(tmp_path):
    soundfile.write(tmp_path / "in.wav", create_noise(NUM_SAMPLES), SAMPLE_RATE)
    return tmp_path / "in.wav"


def write_blocks(source, target, blocks):
    with open_audio_file(source) as reader:
        AudioFileWriter(reader, target).write(target, blocks)


@given(
    extension=st.sampled_from(LOSSLESS_EXTENSIONS),
    subtype=st.sampled_from(["PCM_U8", "PCM_16", "PCM_24"]),
    sample_rate=st.sampled_from([8000, 11_025, 37_800, 96_000]),
    num_channels=st.integers(1, 8),
    num_samples=st.integers(1, 5000),
)
def test_lossless_round_trip_is_exact(tmp_path_factory, extension, subtype, sample_rate, num_channels, num_samples):
    directory = tmp_path_factory.mktemp("lossless")
    soundfile.write(directory / "in.wav", create_noise(num_samples, num_channels), sample_rate, subtype)
    converted = rewrite_file(directory / "in.wav", directory / f"converted{extension}")
    rewritten = rewrite_file(converted, directory / f"rewritten{extension}")
    np.testing.assert_array_equal(read_samples(rewritten), read_samples(directory / "in.wav"))


@pytest.mark.slow
@given(
    extension=st.sampled_from([".mp3", ".ogg", ".opus", ".m4a", ".mov", ".webm"]),
    num_channels=st.integers(1, 2),
    num_samples=st.integers(2500, 9000),
    split_index=st.integers(0, 2500),
)
def test_lossy_output_keeps_length_and_alignment(tmp_path_factory, extension, num_channels, num_samples, split_index):
    directory = tmp_path_factory.mktemp("lossy")
    audio = create_noise(num_samples, num_channels)
    soundfile.write(directory / "in.wav", audio, SAMPLE_RATE)
    blocks = torch.from_numpy(audio.T).tensor_split([split_index], dim=1)
    write_blocks(directory / "in.wav", directory / f"out{extension}", blocks)
    decoded = read_samples(directory / f"out{extension}")
    # FFmpeg's decoder does not trim a Vorbis stream that has a single audio page.
    length = soundfile.info(directory / "out.ogg").frames if extension == ".ogg" else len(decoded)
    assert length == num_samples
    assert decoded.shape[1] == num_channels
    assert measure_lag(audio[:, -1], decoded[:, -1]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("extension", WRITABLE_FORMATS)
def test_rewriting_any_format_keeps_codec_and_timing(wav_path, extension):
    source = rewrite_file(wav_path, wav_path.with_name(f"source{extension}"))
    target = rewrite_file(source, wav_path.with_name(f"target{extension}"))
    source_samples = read_samples(source)[:, 0]
    target_samples = read_samples(target)[:, 0]
    assert probe_file(target)["codec"] == probe_file(source)["codec"]
    assert measure_lag(source_samples, target_samples) == 0
    assert len(target_samples) >= len(source_samples) >= NUM_SAMPLES


def test_wma_keeps_its_first_frame(wav_path):
    decoded = read_samples(rewrite_file(wav_path, wav_path.with_name("out.wma")))
    assert measure_lag(read_samples(wav_path)[:, 0], decoded[:, 0]) == 0


@pytest.mark.parametrize(
    ("extension", "sample_rate", "expected_sample_rate"),
    [
        (".mp3", 96_000, 48_000),
        (".mp3", 37_800, 44_100),
        (".m4a", 192_000, 96_000),
        (".ac3", 8000, 32_000),
        (".wma", 96_000, 48_000),
        (".opus", 22_050, 48_000),
    ],
)
def test_unsupported_sample_rate_is_resampled(tmp_path, extension, sample_rate, expected_sample_rate):
    soundfile.write(tmp_path / "in.wav", create_noise(sample_rate // 4), sample_rate)
    properties = probe_file(rewrite_file(tmp_path / "in.wav", tmp_path / f"out{extension}"))
    assert properties["sample_rate"] == expected_sample_rate
    assert 0.249 < properties["num_samples"] / expected_sample_rate < 0.35


@pytest.mark.parametrize(
    ("codec", "source_name", "sample_format", "bit_depth", "expected_subtype"),
    [
        ("wavpack", "in.wv", "fltp", None, "FLOAT"),
        ("wavpack", "in.wv", "s32p", 32, "PCM_32"),
        ("wavpack", "in.wv", "s32p", 24, "PCM_24"),
        ("wavpack", "in.wv", "s16p", None, "PCM_16"),
        ("flac", "in.flac", "s32", 32, "PCM_32"),
        ("flac", "in.flac", "s32", 24, "PCM_24"),
        ("alac", "in.m4a", "s32p", 24, "PCM_24"),
        ("pcm_s24be", "in.mov", None, None, "PCM_24"),
        ("pcm_f64le", "in.mka", None, None, "DOUBLE"),
    ],
)
def test_lossless_codec_keeps_its_sample_type(tmp_path, codec, source_name, sample_format, bit_depth, expected_subtype):
    source = encode_file(
        tmp_path / source_name,
        create_noise(5000) / 3,
        SAMPLE_RATE,
        codec,
        sample_format=sample_format,
        codec_options=bit_depth and {"bits_per_raw_sample": str(bit_depth), "strict": "experimental"},
    )
    converted = rewrite_file(source, tmp_path / "out.wav")
    rewritten = rewrite_file(source, source.with_stem("rewritten"))
    assert soundfile.info(converted).subtype == expected_subtype
    np.testing.assert_array_equal(read_samples(converted), read_samples(source))
    np.testing.assert_array_equal(read_samples(rewritten), read_samples(source))


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "ULAW"])
def test_integer_samples_clip_and_do_not_wrap(tmp_path, subtype):
    soundfile.write(tmp_path / "in.wav", create_noise(100), SAMPLE_RATE, subtype)
    write_blocks(tmp_path / "in.wav", tmp_path / "out.wav", [torch.tensor([[1.0, 1.5, 4e9, -1.0, -1.5, -4e9]])])
    np.testing.assert_allclose(soundfile.read(tmp_path / "out.wav")[0], [1, 1, 1, -1, -1, -1], atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("extension", DISTINCT_EXTENSIONS)
def test_full_disk_raises_at_any_size(wav_path, extension):
    source = rewrite_file(wav_path, wav_path.with_name(f"source{extension}"))
    target = wav_path.with_name(f"target{extension}")
    size = rewrite_file(source, target).stat().st_size
    for max_size in (0, 40, size // 2, size - 200, size - 1):
        with limit_file_size(max_size), pytest.raises(LatentmarkError, match=os.strerror(errno.EFBIG)):
            rewrite_file(source, target)


@pytest.mark.parametrize("extension", [".wav", ".ogg", ".m4a"])
@pytest.mark.parametrize("error", [OSError(errno.EPIPE, "Broken pipe"), ValueError("the caller's")], ids=repr)
def test_exception_from_blocks_passes_through(wav_path, extension, error):
    def generate_blocks():
        yield torch.zeros(1, 5000)
        raise error

    with pytest.raises(type(error)) as error_info:
        write_blocks(wav_path, wav_path.with_name(f"out{extension}"), generate_blocks())
    assert error_info.value is error


def test_aiff_beyond_its_size_limit_raises(wav_path, monkeypatch):
    monkeypatch.setattr(writer_module, "MAX_AIFF_SIZE", NUM_SAMPLES)
    with pytest.raises(LatentmarkError, match="AIFF's limit"):
        rewrite_file(wav_path, wav_path.with_name("out.aiff"))


def test_several_audio_tracks_raise(tmp_path):
    source = encode_file(tmp_path / "in.mkv", create_noise(5000), SAMPLE_RATE, "libopus", num_tracks=2)
    with pytest.raises(LatentmarkError, match="2 audio tracks"):
        rewrite_file(source, tmp_path / "out.mkv")


@pytest.mark.parametrize("extension", [".flac", ".mp3", ".ogg", ".opus", ".m4a", ".mka", ".wv"])
def test_tags_are_converted_between_containers(tmp_path, extension):
    tags = {"title": "Grüße <b>世界</b>", "album_artist": "An artist", "track": "3"}
    source_name = "in.wma" if extension == ".flac" else "in.flac"
    codec = "wmav2" if extension == ".flac" else "flac"
    source = encode_file(tmp_path / source_name, create_noise(9000), SAMPLE_RATE, codec, tags=tags)
    with av.open(str(rewrite_file(source, tmp_path / f"out{extension}"))) as container:
        written_tags = container.metadata | container.streams.audio[0].metadata
    assert tags.items() <= {key.lower(): value for key, value in written_tags.items()}.items()
