"""Compares the adapter with an unmodified `MimiModel`."""

import pickle

import pytest
import torch
import transformers
from support.audio import load_speech

from latentmark.audio.metrics import compute_si_snr
from latentmark.checkpoint import compute_fingerprint
from latentmark.codecs import Mimi
from latentmark.codecs.causal_conv import CausalConv
from latentmark.codecs.mimi import DECODER_CHUNK_FRAMES

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def reference_model(mimi_directory):
    return transformers.MimiModel.from_pretrained(mimi_directory, dtype=torch.float32).requires_grad_(False)


@pytest.fixture(scope="module")
def codec(mimi_directory):
    return pickle.loads(pickle.dumps(Mimi(mimi_directory, CPU)))


@pytest.fixture(scope="module")
def audio(codec):
    return codec.pad_to_frames(torch.from_numpy(load_speech(codec.sample_rate, 3))[None])


@pytest.fixture(scope="module")
def codes(reference_model, audio):
    return reference_model.encode(audio[:, None], num_quantizers=8).audio_codes


def test_adapter_replaces_convolutions_only_in_its_own_model(codec, reference_model):
    assert any(isinstance(module, CausalConv) for module in codec.model.modules())
    assert not any(isinstance(module, CausalConv) for module in reference_model.modules())


def test_fingerprint_is_that_of_unmodified_model(codec, reference_model):
    assert codec.fingerprint == compute_fingerprint(reference_model)


def test_encode_matches_library(codec, audio, codes):
    assert (codec.encode(audio, 8).codes == codes).float().mean() > 0.99


def test_rvq_embeddings_sum_to_latents(codec, codes):
    torch.testing.assert_close(codec.get_rvq_embeddings(codes).sum(1), codec.dequantize(codes), atol=1e-4, rtol=0)


def test_chunked_decode_matches_library(codec, reference_model, codes):
    long_codes = codes.repeat(1, 1, 4)
    assert 2 * long_codes.shape[2] > DECODER_CHUNK_FRAMES  # the decoder upsamples by 2
    expected = reference_model.decode(long_codes).audio_values[:, 0]
    assert compute_si_snr(expected, codec.decode(codec.dequantize(long_codes))) > 80


def test_adapter_matches_library_without_replaced_convolutions(reference_model, codes, monkeypatch):
    """This is the code that runs on a GPU."""
    monkeypatch.setattr("latentmark.codecs.mimi.replace_cpu_convolutions", lambda model: None)
    codec = Mimi(reference_model, CPU)
    short_codes = codes[..., :10]
    expected = reference_model.decode(short_codes).audio_values[:, 0]
    assert compute_si_snr(expected, codec.decode(codec.dequantize(short_codes))) > 80
