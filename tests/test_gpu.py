"""A CUDA GPU gives the CPU's results. On such a machine, the tests that name no device also run on the GPU."""

import numpy as np
import pytest
import torch
from support.audio import KEY, SAMPLE_RATE
from support.environment import MINIATURES_DIRECTORY, REPOSITORY_ROOT

from latentmark import Watermarker, WeakMarkWarning, samples

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

TOLERANCE = 2e-3  # convolutions use TF32 by default


@pytest.fixture(scope="module")
def gpu_watermarker():
    return Watermarker(key=KEY)


def test_embed_matches_cpu(gpu_watermarker, speech, watermarked_speech):
    watermarked = gpu_watermarker.embed(torch.tensor(speech, device="cuda"), SAMPLE_RATE, message=0xBEEF)
    assert watermarked.device.type == "cuda"
    np.testing.assert_allclose(watermarked.cpu().numpy(), watermarked_speech, atol=TOLERANCE)
    assert gpu_watermarker.detect(watermarked, SAMPLE_RATE).message == 0xBEEF


@pytest.mark.parametrize("gain", [1, 8, 32767])
def test_batch_matches_cpu(gpu_watermarker, watermarker, speech, gain):
    clips = [gain * speech, gain * speech[: 2 * SAMPLE_RATE], (32767 * speech).astype(np.int16)]
    outputs = gpu_watermarker.embed_batch(clips, SAMPLE_RATE, messages=[1, 2, 3])
    np.testing.assert_allclose(outputs[0], watermarker.embed(clips[0], SAMPLE_RATE, message=1), atol=gain * TOLERANCE)
    assert [detection.message for detection in gpu_watermarker.detect_batch(outputs, SAMPLE_RATE)] == [1, 2, 3]


@pytest.mark.parametrize("chunk_device", ["cpu", "cuda"])
def test_stream_matches_cpu(gpu_watermarker, speech, watermarked_speech, chunk_device):
    stream = gpu_watermarker.stream(SAMPLE_RATE, message=0xBEEF)
    chunks = torch.tensor(speech, device=chunk_device).split(4000)
    output = torch.cat([*map(stream.push, chunks), stream.flush()])
    assert output.device.type == chunk_device
    assert stream.is_readable
    np.testing.assert_allclose(output.cpu().numpy(), watermarked_speech, atol=TOLERANCE)


@pytest.mark.parametrize("extension", ["wav", "mp3", "ogg"])
def test_file_is_detected_on_cpu(gpu_watermarker, watermarker, tmp_path, extension):
    gpu_watermarker.embed_file(samples.SPEECH, tmp_path / f"out.{extension}", message=5, verify=True)
    assert watermarker.detect_file(tmp_path / f"out.{extension}").message == 5


def test_silence_warns(gpu_watermarker):
    with pytest.warns(WeakMarkWarning):
        gpu_watermarker.embed(torch.zeros(SAMPLE_RATE, device="cuda"), SAMPLE_RATE, message=1)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["encodec", "speechtokenizer"])
def test_head_fitted_on_gpu_is_detected_on_cpu(backend, watermarker, speech, tmp_path, monkeypatch):
    monkeypatch.setenv("LATENTMARK_CACHE", str(tmp_path))
    codec_watermarker = Watermarker(backend, key=KEY, codec=MINIATURES_DIRECTORY / backend)
    assert watermarker.detect(codec_watermarker.embed(speech, SAMPLE_RATE, message=7), SAMPLE_RATE).message == 7


@pytest.mark.filterwarnings("ignore::latentmark.WeakMarkWarning")
@pytest.mark.parametrize(("method", "codec_name"), [("deltamark", "encodec"), ("neumark", "speechtokenizer")])
def test_keyless_detection_matches_cpu(method, codec_name, speech):
    checkpoint = REPOSITORY_ROOT / "tests" / "golden" / "v1" / method
    gpu, cpu = (
        Watermarker.from_pretrained(checkpoint, codec=MINIATURES_DIRECTORY / codec_name, device=device)
        for device in ("cuda", "cpu")
    )
    watermarked = gpu.embed(speech, SAMPLE_RATE, message=7)
    expected = cpu.detect(watermarked, SAMPLE_RATE, false_positive_rate=0.5)
    detection = gpu.detect(watermarked, SAMPLE_RATE, false_positive_rate=0.5)
    assert detection.p_value == pytest.approx(expected.p_value, abs=0.13)  # one rank of its 7 calibration clips
