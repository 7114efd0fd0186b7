from pathlib import Path

import av
import pytest
import soundfile
from support.audio import load_speech
from support.media import create_image, encode_file, probe_file, rewrite_file

from latentmark import LatentmarkError
from latentmark.media.reader import open_audio_file
from latentmark.media.writer import AudioFileWriter

SAMPLE_RATE = 24_000
DURATION_SECONDS = 3


@pytest.fixture(scope="module")
def audio():
    return load_speech(SAMPLE_RATE, DURATION_SECONDS)[:, None]


@pytest.fixture
def wav_path(tmp_path, audio):
    soundfile.write(tmp_path / "in.wav", audio, SAMPLE_RATE)
    return tmp_path / "in.wav"


def get_selected_bitrate(source, extension, **options):
    with open_audio_file(source) as reader:
        return AudioFileWriter(reader, Path(f"out{extension}"), **options).bitrate


@pytest.mark.parametrize(
    ("name", "codec", "bitrate"),
    [("in.opus", "libopus", 16), ("in.webm", "libopus", 24), ("in.mp3", "libmp3lame", 32), ("in.m4a", "aac", 24)],
)
def test_output_size_follows_the_source(tmp_path, audio, name, codec, bitrate):
    source = encode_file(tmp_path / name, audio, SAMPLE_RATE, codec, bitrate=bitrate)
    target = rewrite_file(source, source.with_stem("out"))
    assert 1.2 < target.stat().st_size / source.stat().st_size < 1.8


def test_vorbis_quality_follows_the_source(tmp_path, audio):
    soundfile.write(tmp_path / "in.ogg", audio, SAMPLE_RATE, compression_level=0.9)
    target = rewrite_file(tmp_path / "in.ogg", tmp_path / "out.ogg")
    assert 1.1 < target.stat().st_size / (tmp_path / "in.ogg").stat().st_size < 1.8


def test_cover_does_not_count_toward_the_bitrate(tmp_path, audio):
    cover = create_image() + bytes(100_000)
    source = encode_file(tmp_path / "in.mp3", audio, SAMPLE_RATE, "libmp3lame", bitrate=32, cover=cover)
    assert get_selected_bitrate(source, ".mp3") == 48


def test_less_efficient_codec_gets_a_higher_bitrate(tmp_path, audio):
    source = encode_file(tmp_path / "in.opus", audio, SAMPLE_RATE, "libopus", bitrate=32)
    assert get_selected_bitrate(source, ".mp3") > 1.4 * get_selected_bitrate(source, ".opus")


def test_very_low_source_bitrate_is_raised_to_the_minimum(tmp_path, audio):
    source = encode_file(tmp_path / "in.opus", audio, SAMPLE_RATE, "libopus", bitrate=6)
    assert get_selected_bitrate(source, ".opus") == 16


def test_bitrate_above_the_default_is_kept_without_a_margin(tmp_path):
    source = encode_file(tmp_path / "in.mp3", load_speech(44_100, 0.5)[:, None], 44_100, "libmp3lame", bitrate=192)
    assert get_selected_bitrate(source, ".mp3") == 192


@pytest.mark.parametrize(("extension", "expected_bitrate"), [(".mp3", 128), (".opus", 120), (".m4a", 120)])
def test_lossless_source_gets_the_default_bitrate(wav_path, extension, expected_bitrate):
    assert get_selected_bitrate(wav_path, extension) == expected_bitrate


@pytest.mark.parametrize("extension", [".mp3", ".opus", ".m4a"])
def test_bitrate_argument_sets_the_size(wav_path, extension):
    target = rewrite_file(wav_path, wav_path.with_suffix(extension), bitrate=48)
    assert 8 * target.stat().st_size / DURATION_SECONDS / 1000 == pytest.approx(48, rel=0.3)


def test_bitrate_argument_sets_the_nominal_bitrate_of_vorbis(wav_path):
    with av.open(str(rewrite_file(wav_path, wav_path.with_suffix(".ogg"), bitrate=50))) as container:
        assert container.streams.audio[0].bit_rate == pytest.approx(50_000, rel=0.01)


def test_bitrate_argument_is_rounded_to_a_supported_one(wav_path):
    assert get_selected_bitrate(wav_path, ".mp3", bitrate=100) == 96


def test_bitrate_argument_converts_alac_to_aac(tmp_path, audio):
    source = encode_file(tmp_path / "in.m4a", audio[:5000], SAMPLE_RATE, "alac")
    assert probe_file(rewrite_file(source, tmp_path / "out.m4a", bitrate=48))["codec"] == "aac"


@pytest.mark.parametrize(
    ("extension", "bitrate", "cause"),
    [
        (".wav", 64, r"\.wav file is lossless"),
        (".flac", 64, r"\.flac file is lossless"),
        (".mp3", 320, "from 8 to 160 kbps"),
        (".opus", 64_000, "from 6 to 256 kbps"),
        (".m4a", 0, "from 8 to 144 kbps"),
        (".ogg", -64, r"from \d+ to \d+ kbps"),
        (".mp3", "64k", "must be a number"),
        (".mp3", float("nan"), "must be a number"),
        (".mp3", True, "must be a number"),
    ],
)
def test_invalid_bitrate_raises(wav_path, extension, bitrate, cause):
    with pytest.raises(LatentmarkError, match=cause):
        get_selected_bitrate(wav_path, extension, bitrate=bitrate)
