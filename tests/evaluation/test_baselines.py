"""AudioSeal and WavMark run with random weights, so their adapters are compared with the packages' own output."""

import importlib.util
import sys

import numpy as np
import pytest
import torch
from support.audio import SAMPLE_RATE
from support.environment import skip_or_fail

from latentmark.evaluation.baselines import AudioSealAdapter, UntrainedAudioSealAdapter, WavMarkAdapter
from latentmark.evaluation.dataset import AudioClip

CPU = torch.device("cpu")
MESSAGE = 0xBEEF
MESSAGE_BITS = [int(bit) for bit in f"{MESSAGE:016b}"]


@pytest.fixture
def clip(speech):
    return AudioClip(torch.tensor(speech)[None], SAMPLE_RATE).truncate(1.2)


@pytest.fixture
def audioseal_adapter(tmp_path, monkeypatch):
    """Loaded from files with the layout of the published weights."""
    untrained = UntrainedAudioSealAdapter(CPU)
    from audioseal import loader
    from omegaconf import OmegaConf

    for filename, card_name, network in [
        ("generator_base.pth", "audioseal_wm_16bits", untrained.generator),
        ("detector_base.pth", "audioseal_detector_16bits", untrained.detector),
    ]:
        config = OmegaConf.to_container(loader.load_local_model_config(card_name))
        state = {name.replace(".inner_conv", ""): value for name, value in network.state_dict().items()}
        torch.save({"xp.cfg": config, "model": state}, tmp_path / filename)
    monkeypatch.setenv("LATENTMARK_AUDIOSEAL", str(tmp_path))
    return AudioSealAdapter(CPU)


def create_wavmark_model(num_layers):
    from wavmark.models.my_model import Model

    return Model(SAMPLE_RATE, num_bit=32, n_fft=1000, hop_length=400, num_layers=num_layers).eval()


@pytest.mark.slow
def test_audioseal_adapter_matches_package(audioseal_adapter, clip):
    from audioseal.libs.moshi.utils.compile import no_compile

    with torch.no_grad(), no_compile():
        expected_audio = audioseal_adapter.generator(clip.waveform[None], message=torch.tensor([MESSAGE_BITS]))
        class_probabilities, _ = audioseal_adapter.detector(expected_audio)
        watermarked_fraction, expected_bits = audioseal_adapter.detector.detect_watermark(expected_audio)

    watermarked = audioseal_adapter.embed(clip, MESSAGE, 0)
    detection = audioseal_adapter.detect(watermarked, 0)
    torch.testing.assert_close(watermarked.waveform, expected_audio[0])
    assert detection.presence_probability == pytest.approx(class_probabilities[0, 1].mean().item(), abs=1e-6)
    assert detection.detected == (float(watermarked_fraction) > 0.5)
    assert [int(bit) for bit in f"{detection.best_guess:016b}"] == expected_bits[0].tolist()


@pytest.mark.slow
def test_wavmark_adapter_matches_package(clip, monkeypatch):
    import wavmark

    model = create_wavmark_model(num_layers=1)  # the published depth is 8 times slower
    monkeypatch.setattr(wavmark, "load_model", lambda source: model)
    expected_audio, _ = wavmark.encode_watermark(model, clip.waveform[0].numpy(), np.array(MESSAGE_BITS))
    expected_bits, _ = wavmark.decode_watermark(model, expected_audio)

    adapter = WavMarkAdapter(CPU)
    watermarked = adapter.embed(clip, MESSAGE, 0)
    np.testing.assert_allclose(watermarked.waveform[0].numpy(), expected_audio, atol=1e-6)
    assert adapter.detect(watermarked, 0).detected == (expected_bits is not None)


@pytest.mark.slow
def test_wavmark_adapter_loads_local_weights_and_packs_decoded_bits(clip, tmp_path, monkeypatch):
    """Random weights never decode a message, so the package's result is substituted."""
    weights_path = tmp_path / "wavmark.pkl"
    torch.save(create_wavmark_model(num_layers=8).state_dict(), weights_path)
    monkeypatch.setenv("LATENTMARK_WAVMARK", str(weights_path))
    monkeypatch.setattr("wavmark.decode_watermark", lambda model, signal: (np.array(MESSAGE_BITS), {}))
    assert WavMarkAdapter(CPU).detect(clip, 0).payload == (MESSAGE, 16)


def test_missing_baseline_package_is_reported_as_not_run(run_bench, speech_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "audioseal", None)
    output = run_bench("neumark", "--data", speech_directory, "--clips", 1, "--model", "audioseal")
    assert 'pip install ".[peers]"' in output.report["not_run"]["audioseal"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "has_message"), [("perth", False), ("aware", True)])
def test_baseline_with_real_weights_detects_its_watermark(run_bench, speech_directory, name, has_message):
    if not importlib.util.find_spec(name):
        skip_or_fail(f"{name} is not installed")
    options = ["--model", name, "--clips", 1, "--seconds", 1.5, "--attack", "none", "--judged", 0]
    metrics = run_bench("--data", speech_directory, *options).report["attacks"]["none"]
    assert metrics["message_accuracy"]["value"] == 1
    assert metrics["false_positives"] == 0
    assert (metrics["bit_accuracy"] is not None) == has_message
