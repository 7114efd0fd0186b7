"""SpeechTokenizer, through the `speechtokenizer` package."""

import json
from pathlib import Path

import torch
from torch import nn

from latentmark.codecs.loading import HubRepository, copy_package_model
from latentmark.codecs.seanet import SeanetCodec
from latentmark.errors import require_extra

CONFIG_FILENAME = "config.json"
WEIGHTS_FILENAME = "SpeechTokenizer.pt"


class SpeechTokenizer(SeanetCodec):
    returns_codebooks_first = True
    repository = HubRepository(
        "SpeechTokenizer",
        "OpenMOSS-Team/SpeechTokenizer",
        "4d54939beef00572fa7bfe41ee35a335c3732f51",
        subfolder="speechtokenizer_hubert_avg",
        filenames=(CONFIG_FILENAME, WEIGHTS_FILENAME),
    )

    def _load_model(self, directory: Path) -> nn.Module:
        with require_extra("speechtokenizer"):
            from latentmark.codecs._speechtokenizer import SpeechTokenizer as SpeechTokenizerModel
        model = SpeechTokenizerModel(json.loads((directory / CONFIG_FILENAME).read_bytes())).float()
        model.load_state_dict(torch.load(directory / WEIGHTS_FILENAME, map_location="cpu", weights_only=True))
        return model

    def _copy_model(self, model: nn.Module) -> nn.Module | None:
        return copy_package_model("speechtokenizer.model.SpeechTokenizer", model)
