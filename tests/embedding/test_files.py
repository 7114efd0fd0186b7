"""Tests of embed_file from end to end. tests/media has those of the writer alone."""

import errno
import os
import stat
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from support.audio import KEY, SAMPLE_RATE, load_speech
from support.media import encode_file, limit_file_size, probe_file, read_samples

from latentmark import LatentmarkError, WeakMarkWarning
from latentmark.media.formats import WRITABLE_FORMATS

TITLE = "Grüße <b>世界</b>"
WAV_SUBTYPES = ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW"]
LFE_INDEX = 3


def load_stereo_speech(sample_rate, seconds=3):
    return load_speech(sample_rate, seconds)[:, None] * np.float32([1, 0.5])


@pytest.fixture
def audio(speech):
    return speech[: 3 * SAMPLE_RATE]


@pytest.fixture
def wav_path(tmp_path, audio):
    soundfile.write(tmp_path / "in.wav", audio, SAMPLE_RATE)
    return tmp_path / "in.wav"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extension", "major_format", "subtype"),
    [
        *((".wav", "WAV", subtype) for subtype in WAV_SUBTYPES),
        (".wav", "WAVEX", "PCM_24"),
        (".wav", "RF64", "PCM_24"),
        (".flac", "FLAC", "PCM_16"),
        (".flac", "FLAC", "PCM_24"),
        (".aiff", "AIFF", "PCM_16"),
        (".aiff", "AIFF", "PCM_24"),
        (".aiff", "AIFF", "FLOAT"),
        (".ogg", "OGG", "VORBIS"),
    ],
)
def test_libsndfile_format_is_kept(watermarker, tmp_path, extension, major_format, subtype):
    source = tmp_path / f"in{extension}"
    target = tmp_path / f"out{extension}"
    with soundfile.SoundFile(source, "w", 22_050, 2, subtype, format=major_format) as file:
        file.title = "A title"
        file.write(load_stereo_speech(22_050))
    watermarker.embed_file(source, target, message=7)
    with soundfile.SoundFile(target) as file:
        assert (file.samplerate, file.channels, file.frames) == (22_050, 2, 3 * 22_050)
        assert (file.format, file.subtype) == (major_format, subtype)
        assert file.title == "A title"
    assert watermarker.detect_file(target).message == 7
    assert not watermarker.detect_file(source).detected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extension", "codec", "sample_rate", "video_codec"),
    [
        (".mp3", "libmp3lame", 44_100, None),
        (".mp3", "libmp3lame", 16_000, None),
        (".opus", "libopus", 48_000, None),
        (".ogg", "libopus", 48_000, None),
        (".m4a", "aac", 44_100, None),
        (".m4a", "alac", 44_100, None),
        (".webm", "libopus", 48_000, None),
        (".mp4", "aac", 48_000, "mpeg4"),
        (".mkv", "libopus", 48_000, "mpeg4"),
    ],
)
def test_ffmpeg_format_is_kept(watermarker, tmp_path, extension, codec, sample_rate, video_codec):
    audio = load_stereo_speech(sample_rate)
    source = tmp_path / f"in{extension}"
    target = tmp_path / f"out{extension}"
    encode_file(source, audio, sample_rate, codec, video_codec=video_codec, tags={"title": TITLE})
    watermarker.embed_file(source, target, message=7)
    assert probe_file(target) == probe_file(source)
    assert probe_file(target)["title"] == TITLE
    assert 8 * target.stat().st_size / 3 > 100_000  # bits per second, from a source of 96 kbps
    assert watermarker.detect_file(target).message == 7


@pytest.mark.slow
@pytest.mark.parametrize("extension", {id(value): key for key, value in WRITABLE_FORMATS.items()}.values())
def test_watermark_is_readable_in_every_format(watermarker, wav_path, extension):
    target = wav_path.with_name(f"out{extension}")
    watermarker.embed_file(wav_path, target, message=7)
    assert watermarker.detect_file(target).message == 7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extension", "num_channels"),
    [
        (".mp3", 1),
        *((extension, count) for extension in (".flac", ".aiff", ".ogg", ".opus", ".m4a", ".webm") for count in (1, 6)),
    ],
)
def test_conversion_keeps_length_and_channel_levels(watermarker, tmp_path, extension, num_channels):
    levels = np.linspace(1, 0.2, num_channels)
    soundfile.write(tmp_path / "in.wav", load_speech(24_000, 2)[:, None] * levels, 24_000)
    watermarker.embed_file(tmp_path / "in.wav", tmp_path / f"out{extension}", message=7, verify=True)
    watermarker.embed_file(tmp_path / f"out{extension}", tmp_path / "back.wav", message=7)
    result, sample_rate = soundfile.read(tmp_path / "back.wav", always_2d=True)
    assert len(result) == 2 * sample_rate
    full_band = [index for index in range(num_channels) if index != LFE_INDEX]
    result_levels = result.std(axis=0) / result.std(axis=0)[0]
    np.testing.assert_allclose(result_levels[full_band], levels[full_band], atol=0.05)


@pytest.mark.slow
def test_file_equals_embedded_array(watermarker, tmp_path):
    audio = (load_stereo_speech(44_100, 14) * 32767).astype(np.int16)
    soundfile.write(tmp_path / "in.wav", audio, 44_100)
    fractions = []
    watermarker.embed_file(tmp_path / "in.wav", tmp_path / "out.wav", message=7, verify=True, progress=fractions.append)
    written = soundfile.read(tmp_path / "out.wav", dtype="int16")[0]
    assert np.abs(written.astype(int) - watermarker.embed(audio, 44_100, message=7)).max() <= 1
    assert watermarker.detect_file(tmp_path / "out.wav").segments == watermarker.detect(written, 44_100).segments
    assert fractions == sorted(fractions)
    assert fractions[-1] == pytest.approx(1)


def test_voice_note_stays_small_and_readable(watermarker, tmp_path, audio):
    source = encode_file(tmp_path / "in.opus", audio[:, None], SAMPLE_RATE, "libopus", bitrate=16)
    watermarker.embed_file(source, tmp_path / "out.opus", message=7)
    assert (tmp_path / "out.opus").stat().st_size < 2 * source.stat().st_size
    assert watermarker.detect_file(tmp_path / "out.opus").message == 7


def test_bitrate_reaches_the_encoder(watermarker, wav_path):
    watermarker.embed_file(wav_path, wav_path.with_suffix(".mp3"), message=7, bitrate=32)
    assert 8 * wav_path.with_suffix(".mp3").stat().st_size / 3 == pytest.approx(32_000, rel=0.1)


@pytest.mark.parametrize("name", ["LOUD.WAV", "音声 ملف.wav", "wrong.mp3", "none", "a:b%d?.wav", "x" * 250 + ".wav"])
def test_unusual_file_name_is_accepted(watermarker, wav_path, name):
    source = wav_path.rename(wav_path.with_name(name))
    target = wav_path.parent / "out" / (name if name.lower().endswith(".wav") else "out.wav")
    watermarker.embed_file(str(source), target, message=7)
    assert watermarker.detect_file(target.rename(target.with_name(name))).message == 7


@pytest.mark.skipif(sys.platform != "linux", reason="other systems require Unicode file names")
@pytest.mark.parametrize("extension", [".wav", ".ogg", ".m4a"])
def test_path_that_is_not_utf_8_is_written(watermarker, wav_path, extension):
    target = wav_path.parent / os.fsdecode(b"caf\xe9/\xe9" + extension.encode())
    watermarker.embed_file(wav_path, target, message=7)
    assert watermarker.detect_file(target).message == 7


def test_irregular_wav_keeps_its_samples_and_windows_1252_tag(watermarker, wav_path, audio):
    content = wav_path.read_bytes()
    tag = b"LIST\x12\0\0\0INFOINAM\x06\0\0\0caf\xe9\0\0"
    wav_path.write_bytes(b"RIFF\xff\xff\xff\xff" + content[8:36] + tag + b"data\xff\xff\xff\xff" + content[44:])
    watermarker.embed_file(wav_path, wav_path.with_suffix(".flac"), message=7)
    with soundfile.SoundFile(wav_path.with_suffix(".flac")) as file:
        assert file.frames == len(audio)
        assert file.title == "café"


@pytest.mark.parametrize("extension", [".wav", ".flac", ".mp3", ".ogg"])
def test_truncated_source_writes_nothing(watermarker, wav_path, audio, extension):
    source = wav_path.with_name(f"cut{extension}")
    soundfile.write(source, audio, SAMPLE_RATE)
    os.truncate(source, source.stat().st_size * 9 // 10)
    with pytest.raises(LatentmarkError, match=r"cut\..*truncated"):
        watermarker.embed_file(source, wav_path.with_name("out.wav"), message=7)
    assert sorted(wav_path.parent.iterdir()) == [source, wav_path]


def test_existing_target_is_kept_without_overwrite(watermarker, wav_path):
    content = wav_path.read_bytes()
    with pytest.raises(LatentmarkError, match="exists"):
        watermarker.embed_file(wav_path, wav_path, message=7)
    assert wav_path.read_bytes() == content


def test_overwrite_replaces_the_source_and_keeps_its_mode(watermarker, wav_path):
    wav_path.chmod(0o640)
    watermarker.embed_file(wav_path, wav_path, message=7, overwrite=True)
    assert watermarker.detect_file(wav_path).message == 7
    assert stat.S_IMODE(wav_path.stat().st_mode) == 0o640


@pytest.mark.parametrize("extension", [".wav", ".ogg", ".m4a"])
def test_full_disk_leaves_the_target_unchanged(watermarker, wav_path, extension):
    target = wav_path.with_name(f"out{extension}")
    watermarker.embed_file(wav_path, target, message=7)
    max_size = target.stat().st_size - 200
    target.write_bytes(b"old content")
    with limit_file_size(max_size), pytest.raises(LatentmarkError, match="cannot be written"):
        watermarker.embed_file(wav_path, target, message=7, overwrite=True)
    assert target.read_bytes() == b"old content"
    assert sorted(wav_path.parent.iterdir()) == [wav_path, target]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), BrokenPipeError(errno.EPIPE, "Broken pipe")], ids=repr)
def test_exception_from_progress_passes_through_and_writes_nothing(watermarker, wav_path, error):
    def interrupt(fraction):
        assert not wav_path.with_name("out.wav").exists()
        raise error

    with pytest.raises(type(error)) as error_info:
        watermarker.embed_file(wav_path, wav_path.with_name("out.wav"), message=7, progress=interrupt)
    assert error_info.value is error
    assert list(wav_path.parent.iterdir()) == [wav_path]


def test_output_that_cannot_be_decoded_is_not_written(watermarker, tmp_path, audio):
    soundfile.write(tmp_path / "in.wav", audio[:40], SAMPLE_RATE)
    with pytest.raises(LatentmarkError, match=r"out\.mp2 was not written: its 40 samples"):
        watermarker.embed_file(tmp_path / "in.wav", tmp_path / "out.mp2", message=7)
    assert not (tmp_path / "out.mp2").exists()


def test_silence_fails_verification(watermarker, tmp_path):
    soundfile.write(tmp_path / "in.wav", np.zeros(SAMPLE_RATE), SAMPLE_RATE)
    with pytest.raises(LatentmarkError, match=r"could not be read back.*silent"):
        watermarker.embed_file(tmp_path / "in.wav", tmp_path / "out.wav", message=7, verify=True)
    assert not (tmp_path / "out.wav").exists()


def test_silence_warns_without_verification(watermarker, tmp_path):
    soundfile.write(tmp_path / "in.wav", np.zeros(SAMPLE_RATE), SAMPLE_RATE)
    with pytest.warns(WeakMarkWarning, match=r"\.wav"):
        watermarker.embed_file(tmp_path / "in.wav", tmp_path / "out.wav", message=7)


@pytest.mark.parametrize(("old_message", "old_bits"), [(1, 16), (2, 32)])
def test_stronger_old_message_fails_verification(watermarker, tmp_path, speech, old_message, old_bits):
    old_watermarker = watermarker.with_key(KEY, bits=old_bits, strength=2)
    soundfile.write(tmp_path / "in.wav", old_watermarker.embed(speech, SAMPLE_RATE, message=old_message), SAMPLE_RATE)
    with pytest.raises(LatentmarkError, match=rf"already carries the message {old_message} \({old_bits} bits\)"):
        watermarker.embed_file(tmp_path / "in.wav", tmp_path / "out.wav", message=2, verify=True)
    assert not (tmp_path / "out.wav").exists()


@pytest.mark.parametrize(
    ("source_peak", "target_name", "expected_peak"),
    [
        (16_384, "out.flac", 0.5),
        (16_384, "out.mp3", 0.5),
        (2**30, "out.flac", 0.5),
        (8, "out.flac", 1),
        (16_384, "out.wav", 16_384),
        (16_384, "out.wv", 16_384),
    ],
)
def test_float_audio_is_scaled_only_where_it_would_clip(
    watermarker, tmp_path, audio, source_peak, target_name, expected_peak
):
    normalized = audio / np.abs(audio).max()
    soundfile.write(tmp_path / "in.wav", normalized * source_peak, SAMPLE_RATE, "FLOAT")
    watermarker.embed_file(tmp_path / "in.wav", tmp_path / target_name, message=7, verify=True)
    assert read_samples(tmp_path / target_name).std() == pytest.approx(expected_peak * normalized.std(), rel=0.1)


@pytest.mark.slow
def test_late_peak_gives_one_gain_for_the_whole_file(watermarker, tmp_path):
    audio = load_stereo_speech(48_000, 18)
    audio[-100] = 4
    soundfile.write(tmp_path / "in.wav", audio, 48_000, "FLOAT")
    fractions = []
    watermarker.embed_file(tmp_path / "in.wav", tmp_path / "out.flac", message=7, progress=fractions.append)
    result = soundfile.read(tmp_path / "out.flac")[0]
    assert result.shape == audio.shape
    assert result[:48_000].std() == pytest.approx(audio[:48_000].std() / 4, rel=0.05)
    assert fractions == sorted(fractions)


def test_overshoot_of_a_lossy_decoder_keeps_the_level(watermarker, tmp_path, audio):
    clipped = (8 * audio / np.abs(audio).max()).clip(-1, 1)
    source = encode_file(tmp_path / "in.m4a", clipped[:, None], SAMPLE_RATE, "aac", bitrate=32)
    decoded = read_samples(source)
    assert np.abs(decoded).max() > 1.15
    watermarker.embed_file(source, tmp_path / "out.wav", message=7)
    assert read_samples(tmp_path / "out.wav").std() == pytest.approx(decoded.std(), rel=0.05)


# It prints the peak RSS after each file. ru_maxrss would start from the peak of the parent process.
MEMORY_SCRIPT = """
import pathlib, re, sys
from latentmark import Watermarker

watermarker = Watermarker(key="a key", device="cpu")
for source in sys.argv[1:]:
    watermarker.embed_file(source, source + ".flac", message=7, verify=True)
    print(re.search("VmHWM:(.*)kB", pathlib.Path("/proc/self/status").read_text())[1])
"""
MAX_PEAK_RSS_GROWTH_KIB = 10 * 1024


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_peak_rss_does_not_grow_with_length(tmp_path):
    """The longer file has 31 MB more samples as float32. tracemalloc would not see a leak of torch's memory."""
    audio = load_speech(48_000, 20)
    sources = [tmp_path / "short.wav", tmp_path / "long.wav"]
    for source, num_repeats in zip(sources, (6, 14), strict=True):
        soundfile.write(source, np.tile(audio, num_repeats), 48_000)
    # With a fixed threshold glibc returns each freed block to the system, so fragmentation does not raise the peak.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}
    command = [sys.executable, "-c", MEMORY_SCRIPT, *map(str, sources)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    short_peak_kib, long_peak_kib = map(int, result.stdout.split())
    assert long_peak_kib - short_peak_kib < MAX_PEAK_RSS_GROWTH_KIB
