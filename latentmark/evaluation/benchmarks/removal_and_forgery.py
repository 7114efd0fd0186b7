"""Removal and forgery by an attacker who has the bundled networks and watermarked audio, but not the key."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from latentmark.audio.resample import resample_to_mono
from latentmark.audio.stft import STFT, apply_gains, compute_mel_power, compute_power_spectrogram, count_frames
from latentmark.embedding.waveform import embed_chips
from latentmark.errors import LatentmarkError
from latentmark.evaluation.adapters import embed_without_warning
from latentmark.evaluation.dataset import AudioClip, sample_message
from latentmark.evaluation.intervals import estimate_proportion
from latentmark.evaluation.metrics import METRIC_DECIMALS
from latentmark.evaluation.progress import track_progress
from latentmark.evaluation.report import Report, format_table
from latentmark.evaluation.runner import estimate_mean_quality
from latentmark.mark.grid import FRAMES_PER_SLOT, NUM_CHIP_BANDS, PERIOD_SLOTS, compute_band_projection
from latentmark.models.waveform import WaveformModel
from latentmark.watermarker import Watermarker

SAMPLE_RATE = 16_000
MIN_AVERAGED_CLIPS = 2
AVERAGED_CANCELLATION_STRENGTH = 0.8
SINGLE_CLIP_CANCELLATION_STRENGTHS = (0.3, 0.6, 1.0)
RELATIVE_POWER_FLOOR = 1e-7


@torch.no_grad()
def measure_removal_and_forgery(
    watermarker: Watermarker, clips: Sequence[AudioClip], num_victims: int, rng: np.random.Generator
) -> Report:
    """All clips get one key and one message. The attacker modifies the first `num_victims` and averages the rest."""
    min_clips = num_victims + MIN_AVERAGED_CLIPS
    if len(clips) < min_clips:
        raise LatentmarkError(f"{num_victims} victims need at least {min_clips} clips, and there are {len(clips)}")
    message = sample_message(rng, watermarker.bits)
    originals = [resample_to_mono(clip.waveform, clip.sample_rate, SAMPLE_RATE) for clip in clips]
    watermarked = [embed_without_warning(watermarker, waveform, SAMPLE_RATE, message) for waveform in originals]
    references = [AudioClip(waveform, SAMPLE_RATE) for waveform in originals[:num_victims]]

    metrics_by_attack = {}
    rows = []
    for name, attack_victim in track_progress(_create_attacks(originals, watermarked, num_victims).items(), "threats"):
        attacked = [attack_victim(index) for index in range(num_victims)]
        detections = watermarker.detect_batch(attacked, SAMPLE_RATE)
        detected = estimate_proportion([detection.detected for detection in detections])
        accuracy = estimate_proportion([detection.message == message for detection in detections])
        quality = estimate_mean_quality(references, [AudioClip(waveform, SAMPLE_RATE) for waveform in attacked])
        metrics_by_attack[name] = {"detected": detected, "message_accuracy": accuracy, "quality": quality}
        quality_cells = [
            f"{quality[metric].value:.{decimals}f}" if metric in quality else ""
            for metric, decimals in METRIC_DECIMALS.items()
        ]
        rows.append([name, detected.format_percent(), accuracy.format_percent(), *quality_cells])

    blocks = [
        f"{num_victims} clips. Quality is against the unwatermarked original.",
        format_table(["attack", "detected, %", "message accuracy, %", *METRIC_DECIMALS], rows),
    ]
    return Report({"attacks": metrics_by_attack}, blocks)


def _create_attacks(
    originals: Sequence[Tensor], watermarked: Sequence[Tensor], num_victims: int
) -> dict[str, Callable[[int], Tensor]]:
    """Return functions from a victim's index to the attacker's output, by their JSON keys.

    All waveforms have shape (1, num_samples).
    """
    model = WaveformModel.load()
    averaged_clips = torch.cat(list(watermarked[num_victims:]))
    mean_waveform = averaged_clips.mean(0)
    mean_log_spectrogram = _compute_mean_log_spectrogram(averaged_clips)
    averaged_chips = _estimate_chips(model, averaged_clips)

    def subtract_waveform(index: int) -> Tensor:
        return watermarked[index] - mean_waveform

    def subtract_log_spectrogram(index: int) -> Tensor:
        return _apply_mel_gains(watermarked[index], -mean_log_spectrogram)

    def cancel_averaged_chips(index: int) -> Tensor:
        return embed_chips(
            model.embedder, watermarked[index], SAMPLE_RATE, -averaged_chips, AVERAGED_CANCELLATION_STRENGTH
        )

    def cancel_clip_chips(index: int, strength: float) -> Tensor:
        chips = _estimate_chips(model, watermarked[index])
        return embed_chips(model.embedder, watermarked[index], SAMPLE_RATE, -chips, strength)

    def copy_chips(index: int) -> Tensor:
        chips = _estimate_chips(model, watermarked[index - 1])
        return embed_chips(model.embedder, originals[index], SAMPLE_RATE, chips, 1.0)

    attacks: dict[str, Callable[[int], Tensor]] = {
        "nothing": lambda index: watermarked[index],
        f"subtract the mean waveform of {len(averaged_clips)} clips": subtract_waveform,
        "subtract their mean log spectrogram": subtract_log_spectrogram,
        "embed the opposite of what the reader sees in them": cancel_averaged_chips,
    }
    for strength in SINGLE_CLIP_CANCELLATION_STRENGTHS:
        name = f"the same from the clip alone, at strength {strength}"
        attacks[name] = partial(cancel_clip_chips, strength=strength)
    attacks["copy what it sees in one clip onto an unmarked one"] = copy_chips
    return attacks


def _compute_mean_log_spectrogram(waveforms: Tensor) -> Tensor:
    """Average the log mel spectrograms of (batch_size, num_samples), and center each band and each frame.

    Returns:
        Shape (num_frames, NUM_MEL_BANDS), in dB.
    """
    mel_power = compute_mel_power(compute_power_spectrogram(waveforms, SAMPLE_RATE))
    power_floor = RELATIVE_POWER_FLOOR * mel_power.mean((1, 2), keepdim=True)
    levels_db = 10 * (mel_power + power_floor).log10().mean(0)
    levels_db = levels_db - levels_db.mean(0)
    return levels_db - levels_db.mean(1, keepdim=True)


def _apply_mel_gains(waveform: Tensor, gains_db: Tensor) -> Tensor:
    """Apply gains of shape (num_frames, NUM_MEL_BANDS) to a waveform of shape (1, num_samples)."""
    stft = STFT(SAMPLE_RATE, 0, count_frames(waveform.shape[1], SAMPLE_RATE), waveform.device)
    return apply_gains(waveform, stft, stft.forward(stft.select_samples(waveform)), gains_db)


def _estimate_chips(model: WaveformModel, waveforms: Tensor) -> Tensor:
    """Sum the soft chips of (batch_size, num_samples) over the batch and over the periods.

    Returns:
        Their signs, of shape (PERIOD_SLOTS, NUM_CHIP_BANDS).
    """
    soft_chips = model.chip_estimator(compute_mel_power(compute_power_spectrogram(waveforms, SAMPLE_RATE))).sum(0)
    slot_chips = soft_chips[::FRAMES_PER_SLOT] @ compute_band_projection(torch.ones(1))[0]
    num_padding_slots = -len(slot_chips) % PERIOD_SLOTS
    periods = F.pad(slot_chips, (0, 0, 0, num_padding_slots)).view(-1, PERIOD_SLOTS, NUM_CHIP_BANDS)
    return periods.sum(0).sign()
