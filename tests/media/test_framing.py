"""Ordinary files with unusual framing, and damage that only the framing shows."""

import io

import numpy as np
import pytest
import soundfile
from support.media_files import (
    ID3V1_TAG,
    ID3V2_TAG,
    NUM_SAMPLES,
    SAMPLE_RATE,
    TAGS,
    build_file,
    generate_noise,
    mux_audio,
    read_content,
    zero_bytes,
)

from latentmark import LatentmarkError
from latentmark.media.framing.ogg import iterate_pages
from latentmark.media.reader import open_audio_file

SEPARATORS = TAGS | {"nothing": b"", "zeros": bytes(2048), "padded_tag": ID3V1_TAG + bytes(99), "newline": b"\r\n"}
MP3_FRAME_SIZE = 192  # 64 kbps at 48 kHz
MP3_FRAME_LENGTH = 1152


@pytest.mark.parametrize("separator_name", SEPARATORS)
@pytest.mark.parametrize("format_name", ["mp3", "lame_mp3"])
def test_concatenated_mp3_files_are_gapless(tmp_path, format_name, separator_name):
    files = [build_file(format_name, seed) for seed in (0, 1)]
    expected = np.concatenate([read_content(tmp_path, content) for content in files], axis=1)
    samples = read_content(tmp_path, b"".join(content + SEPARATORS[separator_name] for content in files))
    assert samples.shape[1] == 2 * NUM_SAMPLES
    np.testing.assert_array_equal(samples, expected)


@pytest.mark.parametrize("tag_name", TAGS)
@pytest.mark.parametrize("format_name", ["mp3_without_xing", "adts"])
def test_tags_between_frames_are_skipped(tmp_path, format_name, tag_name):
    content = build_file(format_name)
    samples = read_content(tmp_path, ID3V2_TAG + (content + TAGS[tag_name]) * 2)
    np.testing.assert_array_equal(samples, read_content(tmp_path, content * 2))


def test_tag_inside_an_mp3_stream_keeps_the_decoder_state(tmp_path):
    content = build_file("mp3_without_xing")
    offset = 20 * MP3_FRAME_SIZE
    samples = read_content(tmp_path, content[:offset] + ID3V2_TAG + content[offset:])
    np.testing.assert_array_equal(samples, read_content(tmp_path, content))


def test_mp3_files_with_and_without_xing_frames_can_be_concatenated(tmp_path):
    files = [build_file(format_name) for format_name in ("mp3", "mp3_without_xing", "lame_mp3")]
    expected = np.concatenate([read_content(tmp_path, content) for content in files], axis=1)
    np.testing.assert_array_equal(read_content(tmp_path, b"".join(files)), expected)


@pytest.mark.parametrize("suffix", [bytes(5000), ID3V1_TAG], ids=["zeros", "id3v1"])
@pytest.mark.parametrize(
    "format_name", ["mp3", "mp3_without_xing", "adts", "ac3", "flac", "vorbis", "opus", "webm", "m4a", "au", "aiff"]
)
def test_padding_or_tag_after_a_file_is_ignored(tmp_path, format_name, suffix):
    content = build_file(format_name)
    np.testing.assert_array_equal(read_content(tmp_path, content + suffix), read_content(tmp_path, content))


@pytest.mark.parametrize("format_name", ["mp3", "vorbis", "webm", "m4a"])
def test_junk_after_a_complete_file_is_ignored(tmp_path, format_name):
    content = build_file(format_name)
    junk = np.random.default_rng(0).bytes(500)
    np.testing.assert_array_equal(read_content(tmp_path, content + junk), read_content(tmp_path, content))


@pytest.mark.parametrize("format_name", ["mp3", "vorbis", "webm", "m4a"])
def test_another_format_after_a_complete_file_raises(tmp_path, format_name):
    with pytest.raises(LatentmarkError, match="damaged"):
        read_content(tmp_path, build_file(format_name) + build_file("wav")[:5000])


@pytest.mark.parametrize("format_name", ["flac", "wav", "vorbis"])
def test_leading_id3_tag_is_skipped(tmp_path, format_name):
    content = build_file(format_name)
    np.testing.assert_array_equal(read_content(tmp_path, ID3V2_TAG + content), read_content(tmp_path, content))


@pytest.mark.parametrize("has_xing_frame", [True, False])
def test_variable_bitrate_mp3_has_its_true_duration(tmp_path, has_xing_frame):
    # An estimate from the bitrate of the leading silence would be several times too long.
    samples = np.concatenate([np.zeros(2 * SAMPLE_RATE, np.int16), generate_noise()[0]])
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, SAMPLE_RATE, format="MP3", bitrate_mode="VARIABLE", compression_level=0)
    content = buffer.getvalue()
    assert b"Xing" in content
    path = tmp_path / "input.mp3"
    path.write_bytes(content if has_xing_frame else content[content.index(b"\xff\xfb", 4) :])
    with open_audio_file(path) as reader:
        num_samples = sum(block.shape[1] for block in reader.read_blocks())
    assert len(samples) <= num_samples <= len(samples) + 2 * MP3_FRAME_LENGTH
    assert reader.duration_seconds == pytest.approx(num_samples / SAMPLE_RATE, abs=0.05)


def test_mp3_truncated_between_frames_raises(tmp_path):
    with pytest.raises(LatentmarkError, match=r"truncated or damaged: it has \d+ of the \d+ frames"):
        read_content(tmp_path, build_file("mp3")[:-MP3_FRAME_SIZE])


def test_zeroed_mp3_frames_are_not_taken_for_padding(tmp_path):
    content = zero_bytes(build_file("mp3_without_xing"), 20 * MP3_FRAME_SIZE, 3 * MP3_FRAME_SIZE)
    with pytest.raises(LatentmarkError, match=f"no valid audio frame at byte {20 * MP3_FRAME_SIZE}"):
        read_content(tmp_path, content)


def test_ogg_chain_may_change_codec(tmp_path):
    assert read_content(tmp_path, build_file("vorbis") + build_file("opus")).shape == (1, 2 * NUM_SAMPLES)


def test_missing_ogg_page_raises(tmp_path):
    content = mux_audio(generate_noise(), "ogg", "libopus", {"page_duration": "200000"})
    pages = [page.data for page in iterate_pages(io.BytesIO(content))]
    with pytest.raises(LatentmarkError, match="page is missing"):
        read_content(tmp_path, b"".join(pages[:4] + pages[5:]))


def test_vorbis_without_its_last_page_raises(tmp_path):
    content = build_file("vorbis")
    with pytest.raises(LatentmarkError, match="no last page"):
        read_content(tmp_path, content[: content.rindex(b"OggS")])


def test_live_opus_without_a_last_page_is_read(tmp_path):
    content = build_file("opus")
    samples = read_content(tmp_path, content[: content.rindex(b"OggS")])
    assert samples.shape[1] == pytest.approx(SAMPLE_RATE, abs=0.01 * SAMPLE_RATE)  # each page holds a second


def test_matroska_checksum_is_verified(tmp_path):
    content = mux_audio(generate_noise(), "matroska", "pcm_s16le")
    with pytest.raises(LatentmarkError, match="wrong checksum"):
        read_content(tmp_path, zero_bytes(content, content.index(generate_noise()[0, 100:110].tobytes()), 2))


def test_concatenated_video_files_raise(tmp_path):
    with pytest.raises(LatentmarkError, match="concatenation of video files"):
        read_content(tmp_path, mux_audio(generate_noise(), "matroska", "flac", video="mpeg4") * 2)


def test_concatenated_amr_files_give_all_their_frames(tmp_path):
    rng = np.random.default_rng(0)
    content = b"#!AMR\n" + b"".join(b"\x3c" + rng.bytes(31) for _ in range(50))  # 12.2 kbps, 160 samples each
    assert read_content(tmp_path, content * 2).shape == (1, 2 * 50 * 160)
