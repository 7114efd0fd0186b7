"""WAV and related files whose declared sizes are wrong, and the chunks that are found in them."""

import io

import numpy as np
import pytest
from support.media_files import (
    ID3V2_TAG,
    SAMPLE_RATE,
    TAGS,
    build_chunk,
    build_file,
    build_wav,
    generate_noise,
    read_content,
    to_floats,
)

from latentmark import LatentmarkError
from latentmark.media.reader import open_audio_file
from latentmark.media.riff import Chunk, iterate_forms

SAMPLES = generate_noise(20_000)
AUDIO_SIZE = SAMPLES.nbytes
INFO_CHUNK = build_chunk(b"LIST", b"INFO" + build_chunk(b"INAM", b"caf\xe9\0\0"))  # Latin-1, as Windows writes it
UNDERSTATED_SIZES = [0, 2, 36, 4096, AUDIO_SIZE // 2 + 1, AUDIO_SIZE - 44, AUDIO_SIZE - 2]
OVERSTATED_SIZES = [
    *(0xFFFFFFFF, 0xFFFFFFFF - 36, 0x80000000, 0x7FFFFFFF, 0x7FFFFF9B, 0x7FFFF000, 0x7FFF0000, 0x7F000000),
    *(0x3FFFFFFF, 0x0FFFFFFF, 2 * 10**9, 10**9 - 36, 999_999_999, 10**7, 100 * 2**20, 3_123_456_789),
    2 * SAMPLE_RATE * 3600,
]
TRAILERS = TAGS | {
    "info": INFO_CHUNK,
    "several_chunks": build_chunk(b"cue ", bytes(4)) + build_chunk(b"abcd", b"odd") + build_chunk(b"id3 ", ID3V2_TAG),
    "chunk_without_padding": build_chunk(b"iXML", b"odd")[:-1],
}


@pytest.mark.parametrize("data_size", UNDERSTATED_SIZES + OVERSTATED_SIZES)
@pytest.mark.parametrize("num_copies", [1, 2])
def test_placeholder_size_reads_all_samples(tmp_path, data_size, num_copies):
    samples = read_content(tmp_path, build_wav(SAMPLES, data_size=data_size) * num_copies)
    np.testing.assert_array_equal(samples, np.tile(to_floats(SAMPLES), num_copies))


@pytest.mark.parametrize("riff_size", [0, 36, AUDIO_SIZE, AUDIO_SIZE + 44, 0xFFFFFFFF])
def test_wrong_riff_size_is_ignored(tmp_path, riff_size):
    np.testing.assert_array_equal(read_content(tmp_path, build_wav(SAMPLES, riff_size=riff_size)), to_floats(SAMPLES))


def test_data_size_that_counts_the_header_is_corrected_by_the_riff_size(tmp_path):
    content = build_wav(SAMPLES, data_size=AUDIO_SIZE + 44, riff_size=AUDIO_SIZE + 36)
    np.testing.assert_array_equal(read_content(tmp_path, content), to_floats(SAMPLES))


@pytest.mark.parametrize("trailer_name", TRAILERS)
@pytest.mark.parametrize("data_size", [None, 0, 4096, 0xFFFFFFFF])
def test_trailing_metadata_is_not_audio(tmp_path, trailer_name, data_size):
    content = build_wav(SAMPLES, data_size=data_size, trailer=TRAILERS[trailer_name])
    np.testing.assert_array_equal(read_content(tmp_path, content * 2), np.tile(to_floats(SAMPLES), 2))


@pytest.mark.parametrize("filler", [bytes(1), bytes(2048), b"\r\n", b"\r\n0\r\n\r\n"])
def test_trailing_filler_is_not_audio(tmp_path, filler):
    np.testing.assert_array_equal(read_content(tmp_path, build_wav(SAMPLES) + filler), to_floats(SAMPLES))


@pytest.mark.parametrize("data_size", [0, 36])
def test_silence_after_a_placeholder_is_audio(tmp_path, data_size):
    assert read_content(tmp_path, build_wav(np.zeros(1000), data_size=data_size)).shape == (1, 1000)


@pytest.mark.parametrize("lookalike", [b"LIST\x04\0\0\0", b"TAG\0", b"RIFF", ID3V2_TAG])
def test_samples_that_resemble_metadata_are_audio(tmp_path, lookalike):
    samples = np.concatenate([SAMPLES[0], np.frombuffer(lookalike, "<i2"), SAMPLES[0]])
    np.testing.assert_array_equal(read_content(tmp_path, build_wav(samples, data_size=0))[0], to_floats(samples))


def test_many_lookalikes_do_not_hide_the_trailer(tmp_path):
    samples = np.frombuffer(b"TAG\x01\x80\x80\x80\x80" * 10_000 + b"\x01\x80", "<i2")
    content = build_wav(samples, data_size=0xFFFFFFFF, trailer=INFO_CHUNK)
    np.testing.assert_array_equal(read_content(tmp_path, content)[0], to_floats(samples))


def test_chunk_size_beyond_any_file_offset_raises(tmp_path):
    content = build_file("caf")
    with pytest.raises(LatentmarkError, match="ends before its audio chunk"):
        read_content(tmp_path, content[:12] + b"\xff" + content[13:])


def test_second_data_chunk_is_audio(tmp_path):
    content = build_wav(SAMPLES, trailer=build_chunk(b"data", SAMPLES.tobytes()))
    np.testing.assert_array_equal(read_content(tmp_path, content), np.tile(to_floats(SAMPLES), 2))


def test_empty_header_before_a_file_is_skipped(tmp_path):
    content = build_wav(SAMPLES[:, :0]) + build_wav(SAMPLES)
    np.testing.assert_array_equal(read_content(tmp_path, content), to_floats(SAMPLES))


def test_concatenated_files_may_differ_in_bit_depth(tmp_path):
    samples = read_content(tmp_path, build_file("wav") + build_file("rf64"))
    np.testing.assert_array_equal(samples, np.tile(to_floats(generate_noise()), 2))


@pytest.mark.parametrize(("format_name", "chunk_id"), [("aiff", b"SSND"), ("rifx", b"data")])
def test_understated_big_endian_size_reads_all_samples(tmp_path, format_name, chunk_id):
    content = build_file(format_name)
    size_offset = content.index(chunk_id) + 4
    content = content[:size_offset] + (1000).to_bytes(4, "big") + content[size_offset + 4 :]
    np.testing.assert_array_equal(read_content(tmp_path, content), to_floats(generate_noise()))


@pytest.mark.parametrize("data_size", [AUDIO_SIZE + 2, 320_000, 2**20, 11_520_000, 123_456_780, 1_234_567_890])
@pytest.mark.parametrize("next_file", [b"", build_wav(SAMPLES)], ids=["alone", "concatenated"])
def test_truncated_file_is_not_taken_for_a_stream(tmp_path, data_size, next_file):
    with pytest.raises(LatentmarkError, match="truncated"):
        read_content(tmp_path, build_wav(SAMPLES, data_size=data_size) + next_file)


@pytest.mark.parametrize(
    ("suffix", "cause"),
    [
        (INFO_CHUNK[:-4], "truncated or damaged after the metadata"),
        (b"fLaC" + SAMPLES.tobytes(), "another format"),
        (build_wav(SAMPLES, sample_rate=8000), "from 48000 Hz, 1 ch to 8000 Hz, 1 ch"),
    ],
    ids=["truncated_chunk", "other_format", "other_sample_rate"],
)
def test_unusable_suffix_raises(tmp_path, suffix, cause):
    with pytest.raises(LatentmarkError, match=cause):
        read_content(tmp_path, build_wav(SAMPLES) + suffix)


@pytest.mark.parametrize("position", ["header", "trailer"])
@pytest.mark.parametrize("data_size", [None, 0xFFFFFFFF])
def test_latin1_tag_is_decoded(tmp_path, position, data_size):
    path = tmp_path / "input.wav"
    path.write_bytes(build_wav(SAMPLES, data_size=data_size, **{position: INFO_CHUNK}))
    with open_audio_file(path) as reader:
        assert reader.tags["title"] == "café"


def test_iterate_forms_corrects_the_audio_size():
    file = io.BytesIO(build_wav(SAMPLES, data_size=0, trailer=INFO_CHUNK))
    (form,) = iterate_forms(file)
    assert form.chunks == [
        Chunk(b"fmt ", 20, 16),
        Chunk(b"data", 44, AUDIO_SIZE),
        Chunk(b"LIST", 52 + AUDIO_SIZE, len(INFO_CHUNK) - 8),
    ]
