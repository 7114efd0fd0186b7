"""`Watermarker` with batches, threads and worker processes, and under a host program's torch settings."""

import multiprocessing
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.audio import KEY, SAMPLE_RATE, load_speech

from latentmark import LatentmarkError, Watermarker

LONG_SPEECH = load_speech(SAMPLE_RATE, 40)
CONVERSIONS = [
    lambda mono: mono,
    torch.from_numpy,
    lambda mono: np.stack([mono, mono], 1),
    lambda mono: (mono * 32767).astype(np.int16),
]
START_METHODS = sorted({"spawn", "fork"} & set(multiprocessing.get_all_start_methods()))


def get_clip(index, num_samples=3 * SAMPLE_RATE):
    return LONG_SPEECH[999 * index :][:num_samples]


def embed_and_detect(watermarker, message):
    watermarked = watermarker.embed(get_clip(message), SAMPLE_RATE, message=message)
    return watermarked.tobytes(), watermarker.detect(watermarked, SAMPLE_RATE)


def get_global_state():
    return {
        "grad": torch.is_grad_enabled(),
        "num_threads": torch.get_num_threads(),
        "dtype": torch.get_default_dtype(),
        "cudnn_benchmark": torch.backends.cudnn.benchmark,
        "torch_rng": torch.get_rng_state().tolist(),
        "numpy_rng": np.random.get_state()[1].tolist(),
    }


@pytest.fixture
def rerun_self_test(monkeypatch):
    """Make the next embedding run the backend's self-test, as the first one in a process does."""
    monkeypatch.setattr("latentmark.backends.waveform._self_test_results", {})


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(24000, 60000), st.sampled_from(CONVERSIONS)), max_size=5))
def test_batch_methods_equal_single_calls(watermarker, clip_specs):
    clips = [convert(get_clip(index, num_samples)) for index, (num_samples, convert) in enumerate(clip_specs)]
    messages = range(len(clips))
    outputs = watermarker.embed_batch(clips, SAMPLE_RATE, messages=messages)
    for clip, message, output in zip(clips, messages, outputs, strict=True):
        expected = watermarker.embed(clip, SAMPLE_RATE, message=message)
        assert type(output) is type(expected)
        assert output.dtype == expected.dtype
        np.testing.assert_allclose(output, expected, atol=1 if output.dtype == np.int16 else 1e-5)

    detections = watermarker.detect_batch(outputs, SAMPLE_RATE)
    assert detections == [watermarker.detect(output, SAMPLE_RATE) for output in outputs]
    assert [detection.message for detection in detections] == list(messages)


def test_detect_batch_runs_unequal_clips_in_one_forward_pass(watermarker):
    clips = [get_clip(0, 2 * SAMPLE_RATE + 77 * index**2) for index in range(8)]
    forward_calls = []
    with watermarker.implementation.model.chip_estimator.register_forward_hook(lambda *_: forward_calls.append(None)):
        detections = watermarker.detect_batch(clips, SAMPLE_RATE)
    expected_p_values = [watermarker.detect(clip, SAMPLE_RATE).p_value for clip in clips]
    assert len(forward_calls) == 1
    assert [detection.p_value for detection in detections] == pytest.approx(expected_p_values, rel=1e-3)


@pytest.mark.parametrize(
    ("messages", "expected_error"), [([1], "2 clips and 1 messages"), (1, "messages must be a list")]
)
def test_embed_batch_rejects_invalid_messages(watermarker, speech, messages, expected_error):
    with pytest.raises(LatentmarkError, match=expected_error):
        watermarker.embed_batch([speech, speech], SAMPLE_RATE, messages=messages)


def test_detect_batch_rejects_a_single_stereo_clip(watermarker, speech):
    with pytest.raises(LatentmarkError, match="single clip"):
        watermarker.detect_batch(np.stack([speech, speech], 1), SAMPLE_RATE)


@pytest.mark.slow
def test_threads_share_a_watermarker(watermarker, rerun_self_test):
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(partial(embed_and_detect, watermarker), range(18)))
    assert results == [embed_and_detect(watermarker, message) for message in range(18)]


def test_pickle_is_unchanged_by_use():
    """`datasets.map` keys its cache on the pickle."""
    watermarker = Watermarker(key=KEY, bits=32)
    original_pickle = pickle.dumps(watermarker)
    assert embed_and_detect(pickle.loads(original_pickle), 1) == embed_and_detect(watermarker, 1)
    assert pickle.dumps(watermarker) == original_pickle


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("start_method", START_METHODS)
def test_worker_process_embeds_and_detects(watermarker, monkeypatch, request, start_method):
    # A spawned worker imports this module by the name that pytest gave it, which is relative to the root directory.
    monkeypatch.syspath_prepend(os.fspath(request.config.rootpath))
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    watermarker.embed(LONG_SPEECH, SAMPLE_RATE, message=1)  # starts the thread pool that a fork loses
    with multiprocessing.get_context(start_method).Pool(1) as pool:
        results = pool.map_async(partial(embed_and_detect, watermarker), range(3)).get(timeout=120)
    assert [detection.message for _, detection in results] == [0, 1, 2]


def test_global_state_is_unchanged(rerun_self_test):
    expected = get_global_state()
    embed_and_detect(Watermarker(key=KEY), 1)
    assert get_global_state() == expected


@pytest.mark.parametrize(
    "enter_mode", [partial(torch.autocast, "cpu"), torch.inference_mode, partial(torch.device, "meta")]
)
def test_result_does_not_depend_on_torch_mode(watermarker, rerun_self_test, enter_mode):
    with enter_mode():
        result = embed_and_detect(Watermarker(key=KEY, device="cpu"), 1)
    assert result == embed_and_detect(watermarker, 1)
    assert watermarker.implementation.is_screen_valid()


@pytest.mark.slow
def test_core_accepts_float64_default_and_imports_no_heavy_package():
    program = """
import sys, torch
torch.set_default_dtype(torch.float64)
from latentmark import Watermarker, samples
watermarker = Watermarker(key="k")
audio, sample_rate = samples.speech()
assert watermarker.detect(watermarker.embed(audio, sample_rate, message=1), sample_rate).message == 1
assert not {"torchaudio", "transformers", "accelerate", "torch._dynamo", "scipy"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
