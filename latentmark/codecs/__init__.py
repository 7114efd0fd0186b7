"""Adapters for neural audio codecs.

The codecs in `CODECS` implement `Codec`, which exposes their latents and codes. `lyra.Lyra` has only a round trip,
so it serves as an attack and is not a `Codec`.
"""

from latentmark.codecs.base import Codec
from latentmark.codecs.dac import Dac16, Dac24
from latentmark.codecs.encodec import Encodec
from latentmark.codecs.mimi import Mimi
from latentmark.codecs.speechtokenizer import SpeechTokenizer
from latentmark.codecs.wavtokenizer import WavTokenizer

CODECS: dict[str, type[Codec]] = {
    "encodec": Encodec,
    "speechtokenizer": SpeechTokenizer,
    "mimi": Mimi,
    "dac16": Dac16,
    "dac24": Dac24,
    "wavtokenizer": WavTokenizer,
}

__all__ = ["CODECS", "Codec", "Dac16", "Dac24", "Encodec", "Mimi", "SpeechTokenizer", "WavTokenizer"]
