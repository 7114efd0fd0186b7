"""The real codec architectures with random weights. `python tests/miniatures/full_size.py BACKEND` times a fit."""

import sys
import time
from contextlib import suppress

import torch

from latentmark import LatentmarkError
from latentmark.backends.registry import create_head_store
from latentmark.fitting import trainer

SPEECHTOKENIZER_CONFIG = {
    "n_filters": 64,
    "strides": [8, 5, 4, 2],
    "dimension": 1024,
    "semantic_dimension": 768,
    "bidirectional": True,
    "dilation_base": 2,
    "residual_kernel_size": 3,
    "n_residual_layers": 1,
    "lstm_layers": 2,
    "activation": "ELU",
    "sample_rate": 16000,
    "codebook_size": 1024,
    "n_q": 8,
}


def create_full_size_model(backend):
    """Return EnCodec or SpeechTokenizer. Its codebooks are filled, as an adapter rejects empty ones."""
    torch.manual_seed(0)
    if backend == "encodec":
        from transformers import EncodecConfig, EncodecModel

        model = EncodecModel(EncodecConfig())
    else:
        from latentmark.codecs._speechtokenizer import SpeechTokenizer

        model = SpeechTokenizer(SPEECHTOKENIZER_CONFIG)
    for module in model.modules():
        if hasattr(module, "inited"):
            module.embed.normal_(0, 0.02)
            module.inited.fill_(1)
    return model


def time_first_round(backend):
    """A head for random weights cannot pass the acceptance test, so the later rounds are skipped."""
    trainer.ROUND_TARGET_SI_SNRS_DB = trainer.ROUND_TARGET_SI_SNRS_DB[:1]
    model = create_full_size_model(backend)
    start_time = time.monotonic()
    store = create_head_store(backend, model, torch.device("cpu"))
    with suppress(LatentmarkError):
        trainer.fit_head(store.create_untrained, store.model, trainer.HeadTrainingConfig())
    print(f"loading, one round and its acceptance test took {time.monotonic() - start_time:.0f} s")


if __name__ == "__main__":
    time_first_round(sys.argv[1])
