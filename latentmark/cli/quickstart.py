"""`latentmark quickstart`."""

from typing import Annotated

import numpy as np
import typer

from latentmark import samples
from latentmark.attacks import AttackChain, AttackContext
from latentmark.cli.output import print_line
from latentmark.formatting import format_detection, format_message
from latentmark.keys import generate_key
from latentmark.results import Detection
from latentmark.watermarker import Watermarker

MESSAGE = 0xBEEF
SIGNAL_ATTACKS = {
    "the marked sample": "none",
    "a 2 s excerpt": "crop:1.3,end=3",
    "MP3 at 32 kbps": "mp3:32",
    "Opus at 12 kbps": "opus:12",
    "a telephone line": "telephone",
    "white noise at 20 dB SNR": "noise:20",
    "reverberation": "reverb",
    "15% faster": "fast:1.15",
}
NEURAL_ATTACKS = {"Mimi at 4.4 kbps": "mimi:32", "Mimi at 1.1 kbps": "mimi:8"}


def run_quickstart(
    use_mimi: Annotated[
        bool, typer.Option("--mimi", help="Also attack with the Mimi codec: a 385 MB download.")
    ] = False,
) -> None:
    """Watermark a bundled speech sample, attack it, and print the detections."""
    audio, sample_rate = samples.speech()
    watermarker = Watermarker(key=generate_key())
    print_line(f"Embedding {format_message(MESSAGE, watermarker.bits)} in a speech sample under a new key. Detections:")
    watermarked = watermarker.embed(audio, sample_rate, message=MESSAGE)
    context = AttackContext(sample_rate, np.random.default_rng(0))
    attacks = SIGNAL_ATTACKS | NEURAL_ATTACKS if use_mimi else SIGNAL_ATTACKS
    for label, chain_text in attacks.items():
        print_detection(label, watermarker.detect(AttackChain(chain_text)(watermarked, context), sample_rate))
    print_detection("the unmarked original", watermarker.detect(audio, sample_rate))
    other_watermarker = watermarker.with_key(generate_key())
    print_detection("the marked sample, another key", other_watermarker.detect(watermarked, sample_rate))


def print_detection(label: str, detection: Detection) -> None:
    print_line(f"  {label:<34}{format_detection(detection)}")
