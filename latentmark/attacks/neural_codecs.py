"""Round trips through neural codecs. The variable LATENTMARK_<ATTACK> can name a codec's directory or Hub id."""

from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from latentmark.attacks.dsp import apply_at_sample_rate
from latentmark.attacks.registry import AttackContext, Setting, register_attack
from latentmark.codecs import CODECS, Codec
from latentmark.codecs.loading import DownloadError, get_weights_source
from latentmark.codecs.lyra import Lyra
from latentmark.errors import LatentmarkError

ENCODEC_CODEBOOKS_BY_KBPS = {1.5: 2, 3: 4, 6: 8, 12: 16, 24: 32}


@register_attack("mimi", codebooks=Setting("32", 1, 32, is_integer=True))
def apply_mimi(audio: Tensor, context: AttackContext, num_codebooks: int) -> Tensor:
    """The Mimi neural codec, at 137.5 bit/s per codebook."""
    return _apply_codec("mimi", audio, context, num_codebooks)


@register_attack("encodec", kbps=Setting("6", 1.5, 24))
def apply_encodec(audio: Tensor, context: AttackContext, kbps: float) -> Tensor:
    """The 24 kHz EnCodec neural codec, at 1.5, 3, 6, 12 or 24 kbps."""
    if kbps not in ENCODEC_CODEBOOKS_BY_KBPS:
        raise LatentmarkError(f"encodec's kbps must be 1.5, 3, 6, 12 or 24, not {kbps:g}")
    return _apply_codec("encodec", audio, context, ENCODEC_CODEBOOKS_BY_KBPS[kbps])


@register_attack("speechtokenizer", codebooks=Setting("8", 1, 8, is_integer=True))
def apply_speechtokenizer(audio: Tensor, context: AttackContext, num_codebooks: int) -> Tensor:
    """The SpeechTokenizer neural codec, at 500 bit/s per codebook."""
    return _apply_codec("speechtokenizer", audio, context, num_codebooks)


@register_attack("dac16", codebooks=Setting("12", 1, 12, is_integer=True))
def apply_dac16(audio: Tensor, context: AttackContext, num_codebooks: int) -> Tensor:
    """The 16 kHz DAC neural codec, at 500 bit/s per codebook."""
    return _apply_codec("dac16", audio, context, num_codebooks)


@register_attack("dac24", codebooks=Setting("32", 1, 32, is_integer=True))
def apply_dac24(audio: Tensor, context: AttackContext, num_codebooks: int) -> Tensor:
    """The 24 kHz DAC neural codec, at 750 bit/s per codebook."""
    return _apply_codec("dac24", audio, context, num_codebooks)


@register_attack("wavtokenizer")
def apply_wavtokenizer(audio: Tensor, context: AttackContext) -> Tensor:
    """The WavTokenizer neural codec: one codebook, at 480 bit/s."""
    return _apply_codec("wavtokenizer", audio, context, num_codebooks=1)


@register_attack("lyra", kbps=Setting("6", 3.2, 9.2))
def apply_lyra(audio: Tensor, context: AttackContext, kbps: float) -> Tensor:
    """The Lyra v2 neural codec at 3.2, 6 or 9.2 kbps, from the directory in LATENTMARK_LYRA."""
    directory = get_weights_source("lyra")
    if directory is None:
        raise LatentmarkError(
            "set LATENTMARK_LYRA to the directory with Lyra's models (lyra/model_coeffs in google/lyra)"
        )
    return apply_at_sample_rate(partial(Lyra(Path(directory)).round_trip, kbps=kbps), audio, context, Lyra.sample_rate)


@cache
def _load_codec(name: str, source: str | None, device: torch.device) -> Codec:
    return CODECS[name](source, device)


def _apply_codec(name: str, audio: Tensor, context: AttackContext, num_codebooks: int) -> Tensor:
    try:
        codec = _load_codec(name, get_weights_source(name), context.device or audio.device)
    except DownloadError as error:
        raise LatentmarkError(
            f"{error.problem}. Set LATENTMARK_{name.upper()} to a directory with its files"
        ) from error
    return apply_at_sample_rate(
        lambda resampled: codec.round_trip(resampled.to(codec.device), num_codebooks), audio, context, codec.sample_rate
    )
