"""Objective quality metrics, computed by their usual implementations."""

import math
import warnings
from collections.abc import Callable

import numpy as np
from torch import Tensor

from latentmark.audio.metrics import compute_si_snr
from latentmark.audio.resample import resample_to_mono
from latentmark.errors import require_extra

SPEECH_SAMPLE_RATE = 16_000
MUSIC_SAMPLE_RATE = 48_000
MAX_PESQ_SAMPLES = 20 * SPEECH_SAMPLE_RATE  # PESQ's reference code has a fixed-size array of utterances
METRIC_DECIMALS = {"PESQ": 2, "ViSQOL": 2, "STOI": 3, "SI-SNR": 1}


def compute_quality_metrics(
    reference: Tensor, degraded: Tensor, sample_rate: int, *, is_music: bool = False
) -> dict[str, float]:
    """Return the metrics that are defined for this pair. PESQ and STOI, for example, need enough speech.

    All but SI-SNR use the mono mix at 16 kHz, and PESQ uses only its first 20 s.

    Args:
        reference: Shape (num_channels, num_samples).
        degraded: The same shape.
        sample_rate: Of both, in Hz.
        is_music: Compute only SI-SNR and ViSQOL, the latter in its audio mode at 48 kHz.
    """
    with require_extra("bench"):
        import pesq
        import pystoi
        import visqol
    metric_sample_rate = MUSIC_SAMPLE_RATE if is_music else SPEECH_SAMPLE_RATE
    mono_reference = resample_to_mono(reference, sample_rate, metric_sample_rate)[0].double().numpy(force=True)
    mono_degraded = resample_to_mono(degraded, sample_rate, metric_sample_rate)[0].double().numpy(force=True)
    if not np.any(mono_reference):
        return {}

    visqol_api = visqol.VisqolApi()
    visqol_api.create(mode="audio" if is_music else "speech", use_lattice_model=False)
    metric_functions: dict[str, Callable[[], float]] = {
        "PESQ": lambda: pesq.pesq(
            SPEECH_SAMPLE_RATE, mono_reference[:MAX_PESQ_SAMPLES], mono_degraded[:MAX_PESQ_SAMPLES], "wb"
        ),
        "ViSQOL": lambda: visqol_api.measure_from_arrays(mono_reference, mono_degraded, metric_sample_rate).moslqo,
        "STOI": lambda: pystoi.stoi(mono_reference, mono_degraded, SPEECH_SAMPLE_RATE),
        "SI-SNR": lambda: compute_si_snr(reference, degraded),
    }
    if is_music:
        del metric_functions["PESQ"], metric_functions["STOI"]

    scores = {}
    for name, compute_metric in metric_functions.items():
        with warnings.catch_warnings():
            warnings.filterwarnings("error", module="pystoi")  # it warns, and returns 1e-5, on too little speech
            try:
                score = float(compute_metric())
            except (pesq.PesqError, RuntimeWarning, ValueError):
                continue
        if math.isfinite(score):
            scores[name] = score
    return scores
