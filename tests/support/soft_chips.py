"""Detection on synthetic soft chips, with no audio and no network."""

from typing import NamedTuple

import numpy as np
import torch

from latentmark.audio.stft import FRAME_RATE
from latentmark.mark.accumulator import CHUNK_FRAMES, CHUNK_OVERLAP_FRAMES, EvidenceAccumulator
from latentmark.mark.grid import FRAMES_PER_SLOT, NUM_CHIP_BANDS, PERIOD_SLOTS, compute_band_projection
from latentmark.mark.sync import SpreadingCodeSet

CODE_SET = SpreadingCodeSet(b"a key for tests")
CLEAN_AMPLITUDE = 0.6  # over noise of unit variance; about the evidence per second of unattacked speech


class Piece(NamedTuple):
    """Part of an edit. Its watermark starts at slot 0; with message None, it has only noise."""

    message: int | None
    seconds: float
    amplitude: float = CLEAN_AMPLITUDE


def convert_to_soft_bands(chip_bands):
    """Return the soft chips whose projection at the original pitch is chip_bands, of shape (num_frames, 16)."""
    return torch.as_tensor(chip_bands, dtype=torch.float32) @ compute_band_projection(torch.ones(1))[0].pinverse()


def simulate_edit(pieces, bits, seed=0, speed=1.0):
    """Return the soft chips of concatenated pieces, played at `speed`."""
    rng = np.random.default_rng(seed)
    parts = []
    for piece in pieces:
        slot_indices = np.rint(np.arange(round(piece.seconds * FRAME_RATE)) / FRAMES_PER_SLOT).astype(int)
        part = rng.standard_normal((slot_indices[-1] + 1, NUM_CHIP_BANDS))[slot_indices]
        if piece.message is not None:
            part += piece.amplitude * CODE_SET.codes[bits].chips(piece.message).numpy()[slot_indices % PERIOD_SLOTS]
        parts.append(part)
    frames = np.concatenate(parts)
    return convert_to_soft_bands(frames[np.arange(0, len(frames), speed).astype(int)])


def split_into_chunks(*views):
    """Yield the (start frame, soft chips) pairs of one track, whose first view is the downmix."""
    last_start = max(len(views[0]) - CHUNK_OVERLAP_FRAMES, 1)
    for start_frame in range(0, last_start, CHUNK_FRAMES - CHUNK_OVERLAP_FRAMES):
        for view in views:
            yield start_frame, view[start_frame : start_frame + CHUNK_FRAMES]


def detect_soft_chips(*views, code_set=CODE_SET, false_positive_rate=1e-6):
    accumulator = EvidenceAccumulator({None: code_set}, false_positive_rate)
    accumulator.add_chunks(split_into_chunks(*views))
    return accumulator.get_detection(len(views[0]) / FRAME_RATE)


def assert_segments_match(segments, pieces, tolerance_seconds, speed=1.0):
    """Assert that there is one segment for each watermarked piece, with its message and its boundaries."""
    boundaries = np.cumsum([0, *(piece.seconds / speed for piece in pieces)])
    indices = np.array([index for index, piece in enumerate(pieces) if piece.message is not None], int)
    np.testing.assert_equal([segment.message for segment in segments], [pieces[index].message for index in indices])
    np.testing.assert_allclose([segment.start for segment in segments], boundaries[indices], atol=tolerance_seconds)
    np.testing.assert_allclose([segment.end for segment in segments], boundaries[indices + 1], atol=tolerance_seconds)
