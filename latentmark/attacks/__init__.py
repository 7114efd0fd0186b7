"""The registry of attacks that training, evaluation, the command line and the demo share."""

from latentmark.attacks import dsp, ffmpeg_filters, lossy_codecs, neural_codecs  # noqa: F401  (they register attacks)
from latentmark.attacks.chain import AttackChain, AttackStep
from latentmark.attacks.registry import ATTACKS, AttackContext

__all__ = ["ATTACKS", "AttackChain", "AttackContext", "AttackStep"]
