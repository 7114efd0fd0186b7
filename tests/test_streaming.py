import gc
import itertools
import types
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.audio import KEY, SAMPLE_RATE, load_speech

from latentmark import LatentmarkError, WeakMarkWarning

SAMPLE_RATES = [8000, 11025, 16000, 22050, 44100, 48000]
MAX_DELAY_SECONDS = 0.120
MESSAGE = 9
FLOAT32_BYTES = 4
PATTERN_BYTES = 100_000  # a bound on the chips, the pilots and the screen's sums


def stream_audio(watermarker, audio, sample_rate, chunk_lengths):
    """Push `audio` in chunks that cycle through `chunk_lengths`. Return the output and the longest delay in seconds."""
    stream = watermarker.stream(sample_rate, message=MESSAGE)
    outputs = []
    num_input_samples = num_output_samples = max_delay = 0
    for chunk_length in itertools.cycle(chunk_lengths):
        chunk = audio[num_input_samples : num_input_samples + chunk_length]
        outputs.append(stream.push(chunk))
        num_input_samples += len(chunk)
        num_output_samples += len(outputs[-1])
        max_delay = max(max_delay, num_input_samples - num_output_samples)
        if num_input_samples == len(audio):
            return np.concatenate([*outputs, stream.flush()]), max_delay / sample_rate


def measure_tensor_bytes(root):
    """Sum the storage of all tensors that are reachable from `root`, other than through classes and functions."""
    storage_sizes = {}
    visited_ids = set()
    pending = [root]
    while pending:
        value = pending.pop()
        if id(value) in visited_ids or isinstance(value, type | types.FunctionType | types.ModuleType):
            continue
        visited_ids.add(id(value))
        if isinstance(value, torch.Tensor):
            storage_sizes[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes()
        else:
            pending += gc.get_referents(value)
    return sum(storage_sizes.values())


@pytest.mark.slow
@given(
    sample_rate=st.sampled_from(SAMPLE_RATES),
    chunk_lengths=st.lists(st.integers(0, 9000), max_size=5),
    num_channels=st.sampled_from([None, 1, 2]),
    gain=st.sampled_from([0.5, 3]),
)
def test_stream_equals_embed_for_any_chunking(watermarker, sample_rate, chunk_lengths, num_channels, gain):
    audio = np.clip(gain * load_speech(sample_rate, 2.3), -1, 1)
    if num_channels:
        audio = np.stack([audio, audio[::-1]][:num_channels], 1)
    output, max_delay = stream_audio(watermarker, audio, sample_rate, [*chunk_lengths, 701])
    np.testing.assert_allclose(output, watermarker.embed(audio, sample_rate, message=MESSAGE), atol=1e-4)
    assert max_delay <= MAX_DELAY_SECONDS


@pytest.mark.parametrize("peak", [1.1, 3, 2**15 - 1, 50_000, 2**31])
def test_stream_equals_embed_above_full_scale(watermarker, peak):
    speech = load_speech(SAMPLE_RATE, 2.3)
    audio = speech * np.float32(peak / np.abs(speech).max())
    output, _ = stream_audio(watermarker, audio, SAMPLE_RATE, [701, 4000, 33])
    np.testing.assert_allclose(output, watermarker.embed(audio, SAMPLE_RATE, message=MESSAGE), atol=1e-4 * peak)


@pytest.mark.slow
@pytest.mark.parametrize("sample_rate", [8000, 11025])
def test_stream_of_single_samples_equals_embed(watermarker, sample_rate):
    audio = (load_speech(sample_rate, 1.2) * 32767).astype(np.int16)
    output, max_delay = stream_audio(watermarker, audio, sample_rate, [1])
    assert output.dtype == np.int16
    assert np.abs(output.astype(int) - watermarker.embed(audio, sample_rate, message=MESSAGE)).max() <= 1
    assert max_delay <= MAX_DELAY_SECONDS


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::latentmark.WeakMarkWarning")
@given(sample_rate=st.sampled_from(SAMPLE_RATES), cut_seconds=st.floats(0.5, 1.5), noise_peak=st.sampled_from([1, 99]))
def test_embed_looks_ahead_at_most_120_ms(watermarker, sample_rate, cut_seconds, noise_peak):
    audio = np.clip(2 * load_speech(sample_rate, 2), -1, 1)
    cut_sample = round(cut_seconds * sample_rate)
    noise = np.random.default_rng(0).uniform(-noise_peak, noise_peak, sample_rate).astype(np.float32)
    output = watermarker.embed(np.concatenate([audio[:cut_sample], noise]), sample_rate, message=MESSAGE)
    expected = watermarker.embed(audio, sample_rate, message=MESSAGE)
    num_final_samples = cut_sample - round(MAX_DELAY_SECONDS * sample_rate)
    np.testing.assert_allclose(output[:num_final_samples], expected[:num_final_samples], atol=1e-5)


def test_stream_equals_embed_across_block_boundaries(watermarker):
    audio = load_speech(48000, 25)
    output, _ = stream_audio(watermarker, audio, 48000, [100_003])
    np.testing.assert_allclose(output, watermarker.embed(audio, 48000, message=MESSAGE), atol=1e-4)


def test_interleaved_streams_are_independent_and_copy_their_input(watermarker, speech):
    audio = speech[:48000]
    streams = {message: watermarker.stream(SAMPLE_RATE, message=message) for message in (1, 2)}
    outputs = {message: [] for message in streams}
    reused_buffer = torch.empty(4000)
    for chunk in torch.tensor(audio).split(len(reused_buffer)):
        for message, stream in streams.items():
            outputs[message].append(stream.push(reused_buffer.copy_(chunk)))
            reused_buffer.zero_()
    for message, stream in streams.items():
        expected = watermarker.embed(audio, SAMPLE_RATE, message=message)
        np.testing.assert_allclose(torch.cat([*outputs[message], stream.flush()]), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("strength", "num_pushes", "max_buffered_seconds"),
    [(1.0, 5, 1.5), pytest.param(0.05, 30, 75, marks=pytest.mark.slow)],
)
def test_stream_memory_is_bounded(watermarker, speech, strength, num_pushes, max_buffered_seconds):
    watermarker = watermarker.with_key(KEY, strength=strength)
    stream = watermarker.stream(SAMPLE_RATE, message=1)
    for _ in range(num_pushes):
        stream.push(speech)
        stream.push(speech[:1])  # the stream refers to the last chunk for its format
        stream_bytes = measure_tensor_bytes(stream) - measure_tensor_bytes(watermarker)
        assert stream_bytes < max_buffered_seconds * SAMPLE_RATE * FLOAT32_BYTES + PATTERN_BYTES


def test_is_readable_follows_the_output_so_far(watermarker, speech):
    stream = watermarker.stream(SAMPLE_RATE, message=1)
    assert not stream.is_readable
    stream.push(speech[:4000])
    assert not stream.is_readable
    stream.push(speech[4000:])
    assert stream.is_readable
    stream.flush()
    assert stream.is_readable


@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_is_readable_ignores_changes_to_returned_chunks(watermarker, speech, dtype):
    stream = watermarker.with_key(KEY, strength=0.4).stream(SAMPLE_RATE, message=1)
    stream.push((20_000 * speech[:64000]).astype(dtype)).fill(0)
    assert stream.is_readable


@pytest.mark.parametrize(
    ("silent_seconds", "speech_seconds", "strength", "expected"),
    [
        (0, 0.05, 1.0, False),
        (0, 1.2, 1.0, True),
        (0, 6, 0.05, False),
        pytest.param(0, 70, 0.04, False, marks=pytest.mark.slow),
        pytest.param(0, 70, 0.25, True, marks=pytest.mark.slow),
        pytest.param(55, 1.2, 1.0, True, marks=pytest.mark.slow),
    ],
)
def test_is_readable_and_warning_match_detect(watermarker, silent_seconds, speech_seconds, strength, expected):
    audio = np.pad(load_speech(SAMPLE_RATE, speech_seconds), silent_seconds * SAMPLE_RATE)
    stream = watermarker.with_key(KEY, strength=strength).stream(SAMPLE_RATE, message=1)
    outputs = [stream.push(chunk) for chunk in np.array_split(audio, 9)]
    with warnings.catch_warnings(record=True, action="always", category=WeakMarkWarning) as caught:
        outputs.append(stream.flush())
    assert (watermarker.detect(np.concatenate(outputs), SAMPLE_RATE).message == 1) is expected
    assert stream.is_readable is expected
    assert [warning.filename for warning in caught] == ([] if expected else [__file__])


@pytest.mark.parametrize(
    ("chunk", "expected_error"),
    [
        (np.zeros((9, 2), np.float32), "channel"),
        (np.zeros(9, np.int16), "int16"),
        (np.full(9, np.nan), "NaN"),
        (np.zeros((1, 1, 9), np.float32), r"\(time, channels\)"),
    ],
)
def test_invalid_chunk_raises_and_leaves_the_stream_intact(watermarker, speech, chunk, expected_error):
    stream = watermarker.stream(SAMPLE_RATE, message=1)
    stream.push(speech[:100])
    with pytest.raises(LatentmarkError, match=expected_error):
        stream.push(chunk)
    with pytest.warns(WeakMarkWarning):
        assert len(stream.flush()) == 100


def test_flushed_stream_raises(watermarker, speech):
    stream = watermarker.stream(SAMPLE_RATE, message=1)
    assert len(stream.flush()) == 0
    with pytest.raises(LatentmarkError, match="flushed"):
        stream.push(speech)
    with pytest.raises(LatentmarkError, match="flushed"):
        stream.flush()


@pytest.mark.parametrize("chunk", [torch.zeros(0), torch.zeros(0, 2, dtype=torch.int16), np.zeros((0, 2), np.int16)])
def test_flush_after_only_empty_chunks_has_their_format(watermarker, chunk):
    stream = watermarker.stream(SAMPLE_RATE, message=1)
    stream.push(chunk)
    output = stream.flush()
    assert type(output) is type(chunk)
    assert output.shape == chunk.shape
    assert output.dtype == chunk.dtype


def test_empty_chunks_do_not_set_the_format(watermarker, speech):
    stream = watermarker.stream(SAMPLE_RATE, message=1)
    for chunk in np.array([]), torch.tensor(speech), np.array([]):
        stream.push(chunk)
    assert stream.flush().dtype == torch.float32
