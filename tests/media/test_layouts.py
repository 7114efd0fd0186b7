import av
import numpy as np
import pytest
import soundfile
from support.media import encode_file, probe_file, read_samples, rewrite_file

from latentmark import LatentmarkError

SAMPLE_RATE = 48_000
NUM_SAMPLES = 7200
LFE_FREQUENCY = 60


def list_frequencies(layout):
    """Return a frequency in Hz that identifies each channel. That of an LFE channel is within its band."""
    channels = av.AudioLayout(layout).channels
    return [LFE_FREQUENCY if channel.name == "LFE" else 500 + 200 * index for index, channel in enumerate(channels)]


def create_tones(frequencies):
    return 0.3 * np.sin(2 * np.pi * np.arange(NUM_SAMPLES)[:, None] * frequencies / SAMPLE_RATE)


def measure_frequencies(path):
    """Return the frequency of each channel's tone, or None for a channel that lost it."""
    spectra = np.abs(np.fft.rfft(read_samples(path), SAMPLE_RATE // 10 * 2, axis=0))
    min_magnitude = 0.1 * NUM_SAMPLES / 2
    return [5 * int(spectrum.argmax()) if spectrum.max() > min_magnitude else None for spectrum in spectra.T]


def get_layout_name(path):
    with av.open(str(path)) as container:
        return container.streams.audio[0].layout.name


@pytest.mark.slow
@pytest.mark.parametrize("extension", [".wav", ".flac", ".aiff", ".wv", ".ogg", ".opus", ".m4a", ".mkv"])
@pytest.mark.parametrize("layout", ["2.1", "quad", "5.0", "5.1(side)", "6.0", "6.1", "7.1"])
def test_channel_order_is_kept(tmp_path, extension, layout):
    frequencies = list_frequencies(layout)
    source = encode_file(tmp_path / "in.wav", create_tones(frequencies), SAMPLE_RATE, "pcm_s16le", layout=layout)
    assert measure_frequencies(rewrite_file(source, tmp_path / f"out{extension}")) == frequencies


@pytest.mark.parametrize(
    ("extension", "layout", "expected_layout"),
    [
        (".wav", "5.1(side)", "5.1(side)"),
        (".wav", "FL+FR+LFE+TC", "4 channels (FL+FR+LFE+TC)"),
        (".flac", "6.0", "6.0"),
        (".ac3", "5.1(side)", "5.1(side)"),
        (".m4a", "5.1(side)", "5.1"),
        (".aac", "7.1", "7.1"),
        (".flv", "5.1", "5.1"),
        (".opus", "quad(side)", "quad"),
        (".opus", "6.0", "6 channels"),
        (".wma", "5.1", "5.1"),
    ],
)
def test_layout_is_kept_or_relabeled(tmp_path, extension, layout, expected_layout):
    frequencies = list_frequencies(layout)
    source = encode_file(tmp_path / "in.wav", create_tones(frequencies), SAMPLE_RATE, "pcm_s16le", layout=layout)
    target = rewrite_file(source, tmp_path / f"out{extension}")
    assert get_layout_name(target) == expected_layout
    assert measure_frequencies(target) == frequencies


@pytest.mark.slow
@pytest.mark.parametrize("extension", [".wav", ".caf", ".ogg", ".opus", ".mov", ".m4a"])
@pytest.mark.parametrize("num_channels", [3, 4, 11])
def test_channels_without_positions_are_all_kept(tmp_path, extension, num_channels):
    frequencies = list_frequencies(f"{num_channels} channels")
    soundfile.write(tmp_path / "in.wav", create_tones(frequencies), SAMPLE_RATE)
    assert measure_frequencies(rewrite_file(tmp_path / "in.wav", tmp_path / f"out{extension}")) == frequencies


@pytest.mark.parametrize(
    ("extension", "expected_order"),
    [(".mov", [0, 1, 2, 3, 4, 5]), (".wav", [0, 2, 1, 5, 3, 4]), (".m4a", [0, 2, 1, 5, 3, 4])],
)
def test_film_order_is_sorted_where_the_format_needs_it(tmp_path, extension, expected_order):
    layout = "FL+FC+FR+SL+SR+LFE"
    frequencies = list_frequencies(layout)
    source = encode_file(tmp_path / "in.mov", create_tones(frequencies), SAMPLE_RATE, "pcm_s16le", layout=layout)
    target = rewrite_file(source, tmp_path / f"out{extension}")
    assert measure_frequencies(target) == [frequencies[index] for index in expected_order]


def test_surround_alac_stays_alac(tmp_path):
    frequencies = list_frequencies("5.1")
    source = encode_file(tmp_path / "in.m4a", create_tones(frequencies), SAMPLE_RATE, "alac", layout="5.1")
    target = rewrite_file(source, tmp_path / "out.m4a")
    assert probe_file(target)["codec"] == "alac"
    assert measure_frequencies(target) == frequencies


@pytest.mark.parametrize(("extension", "num_channels"), [(".mp3", 6), (".ac3", 8), (".flac", 9)])
def test_too_many_channels_raise(tmp_path, extension, num_channels):
    soundfile.write(tmp_path / "in.wav", np.zeros((100, num_channels)), SAMPLE_RATE)
    with pytest.raises(LatentmarkError, match=f"cannot hold {num_channels} channels"):
        rewrite_file(tmp_path / "in.wav", tmp_path / f"out{extension}")
