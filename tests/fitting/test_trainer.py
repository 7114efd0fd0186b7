import math

import pytest
import torch
from miniatures.full_size import create_full_size_model
from support.audio import KEY
from support.environment import MINIATURES_DIRECTORY

from latentmark import LatentmarkError, Watermarker
from latentmark.backends.registry import create_head_store
from latentmark.codecs.config import CodecConfig
from latentmark.fitting import acceptance, examples, trainer

pytestmark = pytest.mark.slow


def test_head_that_fails_acceptance_test_raises_and_is_not_cached(cache_directory, monkeypatch):
    monkeypatch.setattr(trainer, "ROUND_STEPS", 1)
    monkeypatch.setattr(trainer, "MAX_REGRESSION_CLIPS", 6)
    monkeypatch.setattr(acceptance, "NUM_CLIPS", 2)
    rng_state = torch.get_rng_state()

    expected_error = "failed the acceptance test after 3 rounds: 0 of 2 messages decoded"
    with torch.inference_mode(), pytest.raises(LatentmarkError, match=expected_error):
        Watermarker("encodec", key=KEY, codec=MINIATURES_DIRECTORY / "encodec").load_embedder()

    assert list(cache_directory.rglob("*.safetensors")) == []
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize(
    ("backend", "expected_config"),
    [("encodec", CodecConfig(24_000, 320, 128, 32)), ("speechtokenizer", CodecConfig(16_000, 320, 1024, 8))],
)
def test_training_updates_head_of_full_size_codec(backend, expected_config, monkeypatch):
    monkeypatch.setattr(trainer, "MAX_REGRESSION_CLIPS", 2)
    monkeypatch.setattr(examples, "CLIP_SECONDS", 0.5)
    store = create_head_store(backend, create_full_size_model(backend), torch.device("cpu"))
    assert store.codec.config == expected_config
    embedder = store.create_untrained()

    head_trainer = trainer.HeadTrainer(embedder, store.model, trainer.HeadTrainingConfig())
    head_trainer.run_round(num_steps=2, max_seconds=math.inf, target_si_snr_db=16)

    assert embedder.network.bias.any()
    assert all(parameter.isfinite().all() for parameter in embedder.network.parameters())
