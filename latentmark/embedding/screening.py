"""A cheap, conservative test of whether the waveform backend's output is readable.

A linear matched filter runs on the spectrogram that the embedder's gains should produce. It is far less sensitive than
the chip estimator, so audio that passes needs no detection. docs/audio.md gives the measured error rates.

On a short clip its cost is that of dispatching the tensor operations, so it uses as few as possible.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from latentmark.audio.overlap import OverlapBuffer
from latentmark.audio.stft import NUM_MEL_BANDS, SILENCE_RMS, rms_to_frame_power
from latentmark.mark.code import CHIPS_PER_PERIOD, PAYLOAD_BIT_COUNTS
from latentmark.mark.grid import FRAMES_PER_SLOT, NUM_CHIP_BANDS, PERIOD_FRAMES, PERIOD_SLOTS

WINDOW_FRAMES = 3 * PERIOD_FRAMES

# The z-score of the message's chips at which a window passes, by payload size.
MIN_Z_SCORES = {16: 8.0, 32: 8.5, 64: 9.5}
# The z-scores of a pilot from which the input may already carry a watermark, whose message could prevail. The first
# is for audio that was not cropped since then. The others are for the maximum over all offsets, by the pilot's payload
# size: a larger payload has a shorter pilot, which scores lower.
ALIGNED_PILOT_Z_SCORE = 3.0
PEAK_PILOT_Z_SCORES = {16: 4.4, 32: 4.2, 64: 3.8}

DYNAMIC_RANGE = 1e-6  # gains have no effect on bands with less than this fraction of the frame's highest power
QUANTIZATION_NOISE_FRACTION = 0.25  # nor on bands with less than this fraction of the power of a signal of 1 LSB
BAND_DECORRELATION = 0.4  # the weight with which each neighboring band is subtracted
MAX_FEATURE_DB = 10.0  # limits the influence of onsets
ESTIMATOR_NOISE_DB = 4.0  # for each chip: the chip estimator misses small gains even on steady sounds
DB_PER_LOG_POWER = 10 / math.log(10)


class ScreeningScores(NamedTuple):
    """The z-scores of the matched filter for one row.

    Attributes:
        message: Of the embedded chips in the predicted output.
        aligned_pilot: The highest of any pilot in the input, at the offset of the embedded chips.
        peak_pilots: The highest of each pilot in the input at any offset, by payload size.
    """

    message: float
    aligned_pilot: float
    peak_pilots: dict[int, float]


class ReadabilityScreen:
    """Tests consecutive windows of a batch, until every row has passed in one of them."""

    def __init__(self, chips: Tensor, pilots: Tensor, bits: int, quantization_step: float) -> None:
        """Prepare the matched filter.

        Args:
            chips: Shape (batch_size, PERIOD_SLOTS, NUM_CHIP_BANDS). What is embedded in each row.
            pilots: Shape (num_pilots, PERIOD_SLOTS, NUM_CHIP_BANDS). The key's pilot chips for each of
                PAYLOAD_BIT_COUNTS, with zeros elsewhere.
            bits: The payload size of `chips`.
            quantization_step: 1 LSB of the output, or 0 for floats.
        """
        self._chips = chips
        self._pilots = pilots.to(chips.device)
        self._min_z_score = MIN_Z_SCORES[bits]
        self._noise_floor = QUANTIZATION_NOISE_FRACTION * rms_to_frame_power(max(quantization_step, SILENCE_RMS))
        self._mel_power = OverlapBuffer(dim=1)
        self._gains_db = OverlapBuffer(dim=1)
        self._input_fold: Tensor | None = None  # summed over all complete windows, so that false alarms average out
        self._has_passed = [False] * len(chips)  # in a complete window
        self._last_window_scores: list[ScreeningScores] | None = None

    def add_frames(self, mel_power: Tensor, gains_db: Tensor) -> None:
        """Consume the input's next frames and their gains, each of shape (batch_size, num_frames, NUM_MEL_BANDS)."""
        if all(self._has_passed):
            return
        self._mel_power.append(mel_power)
        self._gains_db.append(gains_db)
        self._last_window_scores = None
        mel_windows = self._mel_power.pop_windows(WINDOW_FRAMES, WINDOW_FRAMES)
        gain_windows = self._gains_db.pop_windows(WINDOW_FRAMES, WINDOW_FRAMES)
        for (_, mel_window), (_, gain_window) in zip(mel_windows, gain_windows, strict=True):
            row_scores, self._input_fold = self._score_window(mel_window, gain_window)
            for row_index, scores in enumerate(row_scores):
                self._has_passed[row_index] |= self._meets_thresholds(scores)
            if all(self._has_passed):
                self._mel_power = OverlapBuffer(dim=1)
                self._gains_db = OverlapBuffer(dim=1)
                return

    def has_passed(self, row_index: int) -> bool:
        """Return whether one row has passed in any window so far, including the last and incomplete one."""
        if self._has_passed[row_index]:
            return True
        return self._mel_power.end > 0 and self._meets_thresholds(self.score_last_window(row_index))

    def score_last_window(self, row_index: int) -> ScreeningScores:
        """Score the frames after the last complete window, for a row that has not passed in a complete one."""
        if self._last_window_scores is None:
            self._last_window_scores, _ = self._score_window(self._mel_power.read(), self._gains_db.read())
        return self._last_window_scores[row_index]

    @torch.inference_mode()
    def _score_window(self, mel_power: Tensor, gains_db: Tensor) -> tuple[list[ScreeningScores], Tensor]:
        """Return each row's scores in a window, and the input's folded features up to the end of the window."""
        floored_power = (mel_power + self._noise_floor).add_(mel_power.amax(2, keepdim=True), alpha=DYNAMIC_RANGE)
        input_levels = floored_power.log()
        output_levels = torch.addcmul(input_levels, gains_db, mel_power / floored_power, value=1 / DB_PER_LOG_POWER)
        folds = _fold_features(torch.stack([output_levels, input_levels]))
        output_fold, input_fold = folds
        if self._input_fold is not None:
            input_fold += self._input_fold

        # The delay between the chips and their gains is learned, so the best offset is searched for.
        chip_peaks, offsets = _correlate_circularly(self._chips[:, None], output_fold)[:, 0].max(1)
        unit_pilots = self._pilots / torch.linalg.vector_norm(self._pilots, dim=(1, 2), keepdim=True)
        pilot_correlations = _correlate_circularly(unit_pilots[None], input_fold)

        row_scores = []
        fold_norms = torch.linalg.vector_norm(folds, dim=(2, 3)).T.tolist()
        rows = zip(chip_peaks.tolist(), offsets.tolist(), pilot_correlations.tolist(), fold_norms, strict=True)
        for chip_peak, offset, pilot_rows, (output_norm, input_norm) in rows:
            output_std = math.hypot(output_norm / math.sqrt(FRAMES_PER_SLOT * CHIPS_PER_PERIOD), ESTIMATOR_NOISE_DB)
            input_std = input_norm / math.sqrt(FRAMES_PER_SLOT * CHIPS_PER_PERIOD) or math.inf  # silence scores 0
            message_z_score = chip_peak / (math.sqrt(CHIPS_PER_PERIOD) * output_std)
            aligned_pilot_z_score = max(row[offset] for row in pilot_rows) / input_std
            peak_pilot_z_scores = {
                bits: max(row) / input_std for bits, row in zip(PAYLOAD_BIT_COUNTS, pilot_rows, strict=True)
            }
            row_scores.append(ScreeningScores(message_z_score, aligned_pilot_z_score, peak_pilot_z_scores))
        return row_scores, input_fold

    def _meets_thresholds(self, scores: ScreeningScores) -> bool:
        return (
            scores.message >= self._min_z_score
            and scores.aligned_pilot < ALIGNED_PILOT_Z_SCORE
            and all(z_score < PEAK_PILOT_Z_SCORES[bits] for bits, z_score in scores.peak_pilots.items())
        )


@cache
@torch.inference_mode(False)
def _get_band_filter(device: torch.device) -> Tensor:
    """Shape (NUM_MEL_BANDS, NUM_CHIP_BANDS). Averages log power into chip bands in dB, and subtracts the neighbors."""
    mel_bands_per_chip = NUM_MEL_BANDS // NUM_CHIP_BANDS
    averaging = torch.eye(NUM_CHIP_BANDS, dtype=torch.float32).repeat_interleave(mel_bands_per_chip, 0)
    averaging *= DB_PER_LOG_POWER / mel_bands_per_chip
    padded = F.pad(averaging, (1, 1), mode="replicate")
    return (averaging - BAND_DECORRELATION * (padded[:, 2:] + padded[:, :-2])).to(device)


def _fold_features(log_power: Tensor) -> Tensor:
    """Whiten (..., num_frames, NUM_MEL_BANDS) log power, and sum it over the periods of the code.

    The difference between bands removes the loudness, and the second difference between slots the spectral envelope.

    Returns:
        Shape (..., PERIOD_FRAMES, NUM_CHIP_BANDS), in dB. Its shift of one slot only moves the best offset.
    """
    levels = log_power @ _get_band_filter(log_power.device)
    slopes = levels[..., FRAMES_PER_SLOT:, :] - levels[..., :-FRAMES_PER_SLOT, :]
    features = slopes[..., :-FRAMES_PER_SLOT, :] - slopes[..., FRAMES_PER_SLOT:, :]
    features = F.pad(features.clamp_(-MAX_FEATURE_DB, MAX_FEATURE_DB), (0, 0, 0, WINDOW_FRAMES - features.shape[-2]))
    return features.unflatten(-2, (-1, PERIOD_FRAMES)).sum(-3)


def _correlate_circularly(templates: Tensor, folds: Tensor) -> Tensor:
    """Correlate chips with folded features at every offset in frames.

    Args:
        templates: Shape (batch_size or 1, num_templates, PERIOD_SLOTS, NUM_CHIP_BANDS).
        folds: Shape (batch_size, PERIOD_FRAMES, NUM_CHIP_BANDS).

    Returns:
        Shape (batch_size, num_templates, PERIOD_FRAMES).
    """
    # products[row, template * PERIOD_SLOTS + slot, frame], over two periods. An offset is a diagonal of it.
    products = templates.flatten(1, 2) @ torch.cat([folds, folds], 1).mT
    row_stride, slot_stride, _ = products.stride()
    diagonals = products.as_strided(
        (len(folds), templates.shape[1], PERIOD_SLOTS, PERIOD_FRAMES),
        (row_stride, PERIOD_SLOTS * slot_stride, slot_stride + FRAMES_PER_SLOT, 1),
    )
    return diagonals.sum(2)
