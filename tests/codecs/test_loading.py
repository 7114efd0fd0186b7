import json
import os
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from support.audio import KEY, SAMPLE_RATE, apply_attack
from support.environment import MINIATURES_DIRECTORY

from latentmark import LatentmarkError, Watermarker
from latentmark.codecs._speechtokenizer import SpeechTokenizer as SpeechTokenizerModel

pytestmark = pytest.mark.slow

ENCODEC_DIRECTORY = MINIATURES_DIRECTORY / "encodec"
DOWNLOAD_PROGRAM = """
import json, time, latentmark
for backend in "encodec", "speechtokenizer":
    start_time = time.monotonic()
    try:
        latentmark.Watermarker(backend, key="k").load_embedder()
    except latentmark.LatentmarkError as error:
        print(json.dumps([str(error), time.monotonic() - start_time]))
"""


def load_codec(backend, source):
    return Watermarker(backend, key=KEY, codec=source, device="cpu").codec


def create_random_model(name):
    """Return a small DAC or WavTokenizer with random weights."""
    torch.manual_seed(0)
    if name == "wavtokenizer":
        config = transformers.WavTokenizerConfig(
            num_filters=4,
            hidden_size=16,
            codebook_dim=16,
            decoder_hidden_size=32,
            decoder_intermediate_size=32,
            decoder_num_layers=1,
        )
        model = transformers.WavTokenizerModel(config)
        model.encoder_model.quantizer.codebook.embed.normal_()
        return model
    config = transformers.DacConfig(
        encoder_hidden_size=4,
        decoder_hidden_size=32,
        downsampling_ratios=[2, 4, 5, 8],
        n_codebooks=32,
        sampling_rate={"dac16": 16_000, "dac24": 24_000}[name],
    )
    return transformers.DacModel(config)


@pytest.fixture
def weights_path(tmp_path):
    """The weights file in a copy of the EnCodec miniature."""
    return shutil.copytree(ENCODEC_DIRECTORY, tmp_path / "encodec") / "model.safetensors"


@pytest.mark.parametrize("name", ["encodec", "speechtokenizer", "dac16", "dac24", "wavtokenizer"])
def test_smoke_attack_loads_codec_from_environment_variable(name, tmp_path, monkeypatch, speech):
    """It shows that each adapter loads and runs. It cannot show that the output is correct."""
    directory = MINIATURES_DIRECTORY / name
    if not directory.is_dir():
        directory = tmp_path
        create_random_model(name).save_pretrained(directory)
    monkeypatch.setenv(f"LATENTMARK_{name.upper()}", str(directory))
    audio = speech[: SAMPLE_RATE + 123].copy()

    attacked = apply_attack(audio, name)

    assert attacked.shape == audio.shape
    assert attacked.dtype == audio.dtype
    assert np.isfinite(attacked).all()
    assert not np.array_equal(attacked, audio)


def test_missing_weight_raises(weights_path):
    weights = safetensors.torch.load(weights_path.read_bytes())
    del weights["decoder.layers.0.conv.bias"]
    safetensors.torch.save_file(weights, weights_path)
    with pytest.raises(LatentmarkError, match=r"1 missing keys.*decoder\.layers\.0\.conv\.bias"):
        load_codec("encodec", weights_path.parent)


def test_unexpected_weight_raises(weights_path):
    weights = safetensors.torch.load(weights_path.read_bytes())
    safetensors.torch.save_file(weights | {"extra_weight": torch.ones(1)}, weights_path)
    with pytest.raises(LatentmarkError, match=r"1 unexpected keys.*extra_weight"):
        load_codec("encodec", weights_path.parent)


def test_truncated_weights_raise(weights_path):
    os.truncate(weights_path, 99_999)
    with pytest.raises(LatentmarkError, match="cannot load the EnCodec model"):
        load_codec("encodec", weights_path.parent)


@pytest.mark.parametrize(
    ("backend", "source", "expected_error"),
    [
        ("encodec", MINIATURES_DIRECTORY / "absent", "neither a directory nor a Hub id"),
        ("mimi", ENCODEC_DIRECTORY, "no config.json for MimiModel: model_type is 'encodec'"),
        ("speechtokenizer", ENCODEC_DIRECTORY, "cannot load the SpeechTokenizer model"),
        ("encodec", torch.nn.Linear(1, 1), "loaded EnCodec model, not Linear"),
        ("encodec", 5, "loaded EnCodec model, not int"),
    ],
)
def test_invalid_source_raises(backend, source, expected_error):
    with pytest.raises(LatentmarkError, match=expected_error):
        load_codec(backend, source)


def test_untrained_encodec_raises():
    with pytest.raises(LatentmarkError, match="untrained"):
        load_codec("encodec", transformers.EncodecModel(transformers.EncodecConfig(num_filters=2)))


def test_untrained_speechtokenizer_raises():
    config_path = MINIATURES_DIRECTORY / "speechtokenizer" / "speechtokenizer_hubert_avg" / "config.json"
    with pytest.raises(LatentmarkError, match="untrained"):
        load_codec("speechtokenizer", SpeechTokenizerModel(json.loads(config_path.read_text())))


def test_unreachable_hub_fails_quickly_with_remedy(tmp_path):
    with socket.socket() as closed_port:  # bound but not listening, so connections are refused
        closed_port.bind(("127.0.0.1", 0))
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed_port.getsockname()[1]}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "*",
        }
        output = subprocess.check_output([sys.executable, "-c", DOWNLOAD_PROGRAM], env=environment, text=True)

    repo_ids = ["facebook/encodec_24khz", "OpenMOSS-Team/SpeechTokenizer"]
    for line, repo_id in zip(output.splitlines(), repo_ids, strict=True):
        message, elapsed_seconds = json.loads(line)
        assert repo_id in message
        assert "codec=" in message
        assert elapsed_seconds < 10
