"""Counts wrong messages on simulated soft chips: a key's pattern in Gaussian noise, with no audio or network."""

import numpy as np
import torch
from torch import Tensor

from latentmark.audio.stft import FRAME_RATE, compute_band_centers, compute_band_weights
from latentmark.evaluation.adapters import KEY_BYTES
from latentmark.evaluation.dataset import sample_message
from latentmark.evaluation.progress import track_progress
from latentmark.evaluation.report import Report, format_table
from latentmark.mark.accumulator import DEFAULT_FALSE_POSITIVE_RATE, EvidenceAccumulator
from latentmark.mark.code import PAYLOAD_BIT_COUNTS, Code
from latentmark.mark.grid import (
    FRAMES_PER_SLOT,
    NUM_CHIP_BANDS,
    NUM_SOFT_BANDS,
    PERIOD_SLOTS,
    compute_band_projection,
    interpolate_over_time,
)
from latentmark.mark.sync import SpreadingCodeSet

# By payload size, a range of z-scores around the detection threshold at the default false-positive rate.
NEAR_THRESHOLD_Z_RANGES = {16: (6.5, 9.5), 32: (8.0, 11.0), 64: (10.5, 13.5)}
FULL_LENGTH_FRAMES = 3 * FRAME_RATE
FULL_LENGTH_PROBABILITY = 2 / 3
TRUNCATED_FRAME_RANGE = (80, 240)
PADDING_SLOTS = 2  # cover the fractional slot offset and the interpolation at the end
COUNT_NAMES = ("trials", "detected", "message right", "message wrong")


def simulate_soft_chips(chips: Tensor, num_frames: int, z_score: float, rng: np.random.Generator) -> Tensor:
    """Simulate the chip estimator's output for a watermark at a random time offset.

    Args:
        chips: Shape (PERIOD_SLOTS, NUM_CHIP_BANDS). One period.
        num_frames: The length of the output.
        z_score: The approximate z-score of the correct hypothesis.
        rng: Draws the offset and the noise.

    Returns:
        Shape (num_frames, NUM_SOFT_BANDS), with unit norm.
    """
    num_slots = num_frames // FRAMES_PER_SLOT + PADDING_SLOTS
    slot_offset = int(rng.integers(PERIOD_SLOTS))
    repeated_chips = chips[(torch.arange(num_slots) + slot_offset) % PERIOD_SLOTS]
    num_chips = (num_slots - PADDING_SLOTS) * NUM_CHIP_BANDS
    num_periods = max(num_chips / chips.numel(), 1)
    amplitude = z_score / np.sqrt(num_chips - z_score * z_score * num_periods)
    noise = torch.from_numpy(rng.standard_normal(repeated_chips.shape, np.float32))
    noisy_chips = amplitude * repeated_chips + noise

    # A right inverse of the detector's band projection, so that it recovers `noisy_chips` without crosstalk.
    band_weights = compute_band_weights(compute_band_centers(NUM_SOFT_BANDS), NUM_CHIP_BANDS).T
    band_expansion = torch.linalg.solve(band_weights @ compute_band_projection(torch.ones(1))[0], band_weights)
    slot_positions = (torch.arange(num_frames) + int(rng.integers(FRAMES_PER_SLOT))) / FRAMES_PER_SLOT
    soft_chips = interpolate_over_time(noisy_chips[None], slot_positions[None])[0] @ band_expansion
    return soft_chips / soft_chips.norm()


def count_message_errors(num_trials: int, rng: np.random.Generator) -> Report:
    """Decode simulated watermarks near the threshold, cycling through the payload sizes. A third are truncated."""
    counts_by_bits = {bits: dict.fromkeys(COUNT_NAMES, 0) for bits in PAYLOAD_BIT_COUNTS}
    for trial_index in track_progress(range(num_trials), "trials"):
        bits = PAYLOAD_BIT_COUNTS[trial_index % len(PAYLOAD_BIT_COUNTS)]
        key = rng.bytes(KEY_BYTES)
        message = sample_message(rng, bits)
        is_full_length = rng.random() < FULL_LENGTH_PROBABILITY
        num_frames = FULL_LENGTH_FRAMES if is_full_length else int(rng.integers(*TRUNCATED_FRAME_RANGE))
        z_score = rng.uniform(*NEAR_THRESHOLD_Z_RANGES[bits])
        soft_chips = simulate_soft_chips(Code(key, bits).chips(message), num_frames, z_score, rng)

        accumulator = EvidenceAccumulator({None: SpreadingCodeSet(key)}, DEFAULT_FALSE_POSITIVE_RATE)
        accumulator.add_chunks([(0, soft_chips)])
        detection = accumulator.get_detection(num_frames / FRAME_RATE)
        payloads = {(segment.message, segment.bits) for segment in detection.segments if segment.message is not None}

        counts = counts_by_bits[bits]
        counts["trials"] += 1
        if detection.detected:
            counts["detected"] += 1
        if (message, bits) in payloads:
            counts["message right"] += 1
        if payloads - {(message, bits)}:
            counts["message wrong"] += 1
    rows = [[bits, *counts.values()] for bits, counts in counts_by_bits.items()]
    return Report({"bits": counts_by_bits}, [format_table(["bits", *COUNT_NAMES], rows)])
