"""For a generated file in each format: intact or concatenated, it is read; damaged, it keeps its length or raises."""

import numpy as np
import pytest
from support.media_files import (
    NUM_SAMPLES,
    PYAV_FORMATS,
    SOUNDFILE_FORMATS,
    build_file,
    generate_noise,
    read_content,
    to_floats,
    zero_bytes,
)

from latentmark import LatentmarkError

NUM_TRIALS = 8
STREAMED_PCM_FORMATS = [f"streamed_{muxer}" for muxer in ("wav", "w64", "aiff", "caf", "au")]
FORMATS = [*SOUNDFILE_FORMATS, *PYAV_FORMATS, *STREAMED_PCM_FORMATS, "streamed_flac"]
LOSSLESS_FORMATS = [
    *"wav rifx rf64 w64 aiff caf au flac streamed_flac mka alac wavpack avi".split(),
    *STREAMED_PCM_FORMATS,
]
CHECKSUMMED_FORMATS = ["flac", "streamed_flac", "vorbis", "opus", "mka", "wavpack", "ac3", "eac3"]
# These do not record the encoder's delay and padding, so they have up to a frame more or less than their input.
UNTRIMMED_FORMATS = [
    *("mp3_without_xing", "mp2", "adts", "ac3", "eac3", "mpegts", "fragmented_m4a", "flv", "wma", "live_webm"),
]
# These declare no length, so the loss of their last frames leaves a valid file.
UNBOUNDED_FORMATS = ["mp3_without_xing", "mp2", "adts", "ac3", "eac3", "streamed_flac", "fragmented_m4a"]
MAX_FRAME_LENGTH = 2048


def read_or_none(directory, content):
    try:
        return read_content(directory, content)
    except LatentmarkError:
        return None


@pytest.mark.parametrize("format_name", LOSSLESS_FORMATS)
def test_lossless_file_gives_its_input(tmp_path, format_name):
    np.testing.assert_array_equal(read_content(tmp_path, build_file(format_name)), to_floats(generate_noise()))


@pytest.mark.parametrize("format_name", [name for name in FORMATS if name not in LOSSLESS_FORMATS])
def test_lossy_file_has_the_length_of_its_input(tmp_path, format_name):
    tolerance = MAX_FRAME_LENGTH if format_name in UNTRIMMED_FORMATS else 0
    assert read_content(tmp_path, build_file(format_name)).shape[1] == pytest.approx(NUM_SAMPLES, abs=tolerance)


@pytest.mark.parametrize("format_name", [name for name in FORMATS if name != "wavpack"])
def test_concatenated_files_give_all_their_samples(tmp_path, format_name):
    files = [build_file(format_name, seed) for seed in (0, 1, 0)]
    expected = np.concatenate([read_content(tmp_path, content) for content in files], axis=1)
    samples = read_content(tmp_path, b"".join(files))
    assert samples.shape == expected.shape
    if format_name in UNTRIMMED_FORMATS:  # one decoder runs across the joins, and its noise generator with it
        assert np.corrcoef(samples[0], expected[0])[0, 1] > 0.7
    else:
        np.testing.assert_array_equal(samples, expected)


def test_concatenated_wavpack_files_raise(tmp_path):
    with pytest.raises(LatentmarkError, match="damaged"):
        read_content(tmp_path, build_file("wavpack") * 2)


@pytest.mark.parametrize("format_name", [name for name in FORMATS if name not in STREAMED_PCM_FORMATS])
def test_truncated_file_raises_or_is_complete(tmp_path, format_name):
    content = build_file(format_name)
    expected = read_content(tmp_path, content)
    # An odd size is never between two frames of constant size, which would leave a valid file if it has no length.
    for size in 2 * np.random.default_rng(0).integers(0, len(content) // 2, NUM_TRIALS) + 1:
        samples = read_or_none(tmp_path, content[:size])
        assert samples is None or np.array_equal(samples, expected), f"truncated to {size} bytes"


@pytest.mark.parametrize("format_name", [name for name in FORMATS if name != "wma"])
@pytest.mark.parametrize("hole_size", [300, 4096])
def test_file_with_zeroed_bytes_raises_or_keeps_its_length(tmp_path, format_name, hole_size):
    content = build_file(format_name)
    expected = read_content(tmp_path, content)
    end = len(content) - hole_size - (1000 if format_name in UNBOUNDED_FORMATS else 0)
    for offset in np.random.default_rng(hole_size).integers(0, end, NUM_TRIALS):
        samples = read_or_none(tmp_path, zero_bytes(content, offset, hole_size))
        assert samples is None or samples.shape[1] >= expected.shape[1], f"zeroed from byte {offset}"


@pytest.mark.parametrize("format_name", CHECKSUMMED_FORMATS)
def test_checksummed_file_with_zeroed_bytes_raises_or_is_exact(tmp_path, format_name):
    content = build_file(format_name)
    expected = read_content(tmp_path, content)
    for offset in np.random.default_rng(0).integers(0, len(content), NUM_TRIALS):
        samples = read_or_none(tmp_path, zero_bytes(content, offset, 4))
        assert samples is None or np.array_equal(samples, expected), f"zeroed from byte {offset}"


@pytest.mark.parametrize("format_name", ["wav", "aiff", "flac", "mp3", "adts", "vorbis", "opus", "webm", "m4a"])
def test_truncated_first_file_of_two_raises(tmp_path, format_name):
    content = build_file(format_name)
    with pytest.raises(LatentmarkError, match=r"truncated|damaged"):
        read_content(tmp_path, content[: len(content) // 2 + 1] + content)
