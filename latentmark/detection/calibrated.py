"""Detection for the keyless methods: their extractor runs on windows, and its scores are compared with calibration."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import numpy as np
import torch
from torch import Tensor

from latentmark.audio.activity import measure_broadband_duration
from latentmark.audio.overlap import OverlapBuffer
from latentmark.audio.resample import pad_or_trim, resample
from latentmark.audio.stft import FRAME_RATE, compute_mel_power, compute_power_spectrogram
from latentmark.codecs import Codec
from latentmark.detection.base import Detector
from latentmark.errors import LatentmarkError
from latentmark.mark.accumulator import build_detection
from latentmark.mark.change_points import find_max_subarray
from latentmark.mark.segments import FrameSegment, WatermarkId, merge_segments
from latentmark.models.keyless import (
    CALIBRATED_SECONDS,
    MESSAGE_BITS,
    WINDOW_SECONDS,
    ExtractorOutput,
    KeylessModel,
    compute_speech_mask,
    decode_message,
)
from latentmark.results import Detection

CALIBRATED_FALSE_POSITIVE_RATE = 0.01
MAX_EXPECTED_BIT_ERRORS = 0.2  # in a reliable message, by the extractor's own bit probabilities
MIN_BROADBAND_SECONDS = 0.5  # a window with less broadband sound is unlike every calibration clip

# The search for the codec's frame boundaries in cropped audio.
ALIGNMENT_PROBE_SECONDS = 1.2  # the length of the excerpt on which each shift is tried
COARSE_SHIFT_SECONDS = 0.01  # the spacing of the first round's shifts; each further round halves it
NUM_ALIGNMENT_ROUNDS = 3
MIN_ALIGNMENT_CONFIDENCE_GAIN = 1.2  # the factor by which a shift must raise the mean absolute bit logit


@dataclass(frozen=True)
class _WindowResult:
    """The extractor's result for one window of one channel.

    Attributes:
        channel_id: The track's index and the channel's index in it.
        start_seconds: The start of the part that seems watermarked, from the start of the track.
        end_seconds: Its end.
        p_value: The empirical p-value of the window's score.
        bit_logits: Shape (MESSAGE_BITS,).
        presence_probability: The mean over the window's frames.
    """

    channel_id: tuple[int, int]
    start_seconds: float
    end_seconds: float
    p_value: float
    bit_logits: np.ndarray
    presence_probability: float


class CalibratedDetector(Detector):
    """Tests each window against the scores of unwatermarked calibration clips.

    The Benjamini-Hochberg procedure selects the watermarked windows. Its smallest adjusted p-value is that
    of Simes's test, and is the p-value of the whole recording.

    Raises:
        LatentmarkError: false_positive_rate is below the smallest p-value that the calibration can give.
    """

    def __init__(
        self, model: KeylessModel, codec: Codec, false_positive_rate: float = CALIBRATED_FALSE_POSITIVE_RATE
    ) -> None:
        num_clips = model.config.num_calibration_clips
        min_p_value = model.config.min_p_value
        if false_positive_rate < min_p_value:
            raise LatentmarkError(
                f"this {model.method} model was calibrated on {num_clips} clips, so false_positive_rate cannot be "
                f"below {min_p_value:.2g}; the keyed backends have a bound at any rate"
            )
        self._model = model
        self._codec = codec
        self._false_positive_rate = false_positive_rate
        self._windows: list[_WindowResult] = []
        self._num_tracks = 0
        self._shift_samples = 0  # the offset of the codec's frames that the latest realignment found

    def process_track(self, blocks: Iterable[Tensor], sample_rate: int) -> None:
        track_index = self._num_tracks
        self._num_tracks += 1
        frame_seconds = self._codec.hop_length / self._codec.sample_rate
        for start_seconds, channels in iter_windows(blocks, sample_rate, frame_seconds):
            for channel_index, waveform in enumerate(channels):
                is_duplicate = any(torch.equal(waveform, earlier) for earlier in channels[:channel_index])
                if not is_duplicate:
                    self._process_window(waveform[None], sample_rate, start_seconds, (track_index, channel_index))

    @property
    def presence_probability(self) -> float:
        """The mean over frames of the probability of a watermark, from which NeuMark's Det metric is computed."""
        if not self._windows:
            return 0.0
        return float(np.mean([window.presence_probability for window in self._windows]))

    def get_detection(self, duration_seconds: float) -> Detection:
        if not self._windows:
            return build_detection([], 0.0, 0, MESSAGE_BITS, [None], duration_seconds)
        threshold = self._false_positive_rate
        p_values = adjust_benjamini_hochberg(np.array([window.p_value for window in self._windows]))
        # Empirical p-values can equal the threshold, and must stay significant after rounding and after exp(log(p)).
        p_values[np.isclose(p_values, threshold, rtol=1e-9, atol=0)] = threshold * (1 - 1e-12)

        significant_windows = [
            replace(window, p_value=p_value)
            for window, p_value in zip(self._windows, p_values, strict=True)
            if p_value <= threshold
        ]
        significant_windows.sort(key=lambda window: window.channel_id)
        segments = merge_segments(
            segment
            for _, windows in groupby(significant_windows, key=lambda window: window.channel_id)
            for segment in _segment_channel(list(windows))
        )
        best_guess = _decode_mean_logits(self._windows)
        return build_detection(segments, math.log(p_values.min()), best_guess, MESSAGE_BITS, [None], duration_seconds)

    def _process_window(
        self, waveform: Tensor, sample_rate: int, start_seconds: float, channel_id: tuple[int, int]
    ) -> None:
        """Record the result for a waveform of shape (1, num_samples), unless the calibration does not cover it."""
        window_seconds = waveform.shape[1] / sample_rate
        if window_seconds < CALIBRATED_SECONDS[0]:
            return
        waveform = waveform.to(self._codec.device)
        waveform = (waveform - waveform.mean()).float()
        mel_power = compute_mel_power(compute_power_spectrogram(waveform, sample_rate))
        if measure_broadband_duration(mel_power, 0) < MIN_BROADBAND_SECONDS:
            return

        waveform = resample(waveform * self._codec.compute_level_gain(waveform), sample_rate, self._codec.sample_rate)
        output = self._extract_shifted(waveform, [self._shift_samples])
        p_value = self._model.compute_p_value(self._model.compute_score(output), round(window_seconds, 2)).item()
        is_readable = _decode_reliable_message(output.bit_logits[0].numpy(force=True)) is not None
        if self._model.needs_alignment and p_value <= self._false_positive_rate and not is_readable:
            # The p-value is not recomputed, because the calibration does not include a search over shifts.
            output = self._realign_frames(waveform, output)

        start_fraction, end_fraction = _locate_watermark(output, waveform)
        self._windows.append(
            _WindowResult(
                channel_id=channel_id,
                start_seconds=start_seconds + window_seconds * start_fraction,
                end_seconds=start_seconds + window_seconds * end_fraction,
                p_value=p_value,
                bit_logits=output.bit_logits[0].numpy(force=True),
                presence_probability=output.presence_logits.sigmoid().mean().item(),
            )
        )

    def _extract_shifted(self, waveform: Tensor, shifts: list[int]) -> ExtractorOutput:
        """Run the extractor on a batch with one row for each shift: the number of leading samples that are dropped."""
        batch = torch.cat([pad_or_trim(waveform[:, shift:], waveform.shape[1]) for shift in shifts])
        return self._model.extract(self._model.compute_features(self._codec, batch))

    def _realign_frames(self, waveform: Tensor, output: ExtractorOutput) -> ExtractorOutput:
        """Return the output at the codec's original frame boundaries, if that is clearly more confident.

        Cropping moves those boundaries. The shift is kept for the following windows.
        """
        hop_length = self._codec.hop_length
        probe_length = ALIGNMENT_PROBE_SECONDS * self._codec.sample_rate
        watermark_center = sum(_locate_watermark(output, waveform)) / 2 * waveform.shape[1]
        probe_start = max(round((watermark_center - probe_length / 2) / hop_length), 0) * hop_length
        shift = self._find_best_shift(waveform[:, probe_start : probe_start + round(probe_length)])

        aligned_output = self._extract_shifted(waveform, [shift])
        if aligned_output.bit_logits.abs().mean() < MIN_ALIGNMENT_CONFIDENCE_GAIN * output.bit_logits.abs().mean():
            return output
        self._shift_samples = shift
        return aligned_output

    def _find_best_shift(self, probe: Tensor) -> int:
        """Search the shifts within one codec frame, coarse to fine, for the largest mean absolute bit logit."""
        hop_length = self._codec.hop_length
        spacing = min(round(COARSE_SHIFT_SECONDS * self._codec.sample_rate), hop_length)
        shifts = list(range(0, hop_length, spacing))
        confidence_by_shift: dict[int, float] = {}
        for _ in range(NUM_ALIGNMENT_ROUNDS):
            confidences = self._extract_shifted(probe, shifts).bit_logits.abs().mean(dim=1)
            confidence_by_shift.update(zip(shifts, confidences.tolist(), strict=True))
            best_shift = max(confidence_by_shift, key=confidence_by_shift.__getitem__)
            spacing //= 2
            shifts = [(best_shift - spacing) % hop_length, (best_shift + spacing) % hop_length]
        return best_shift


def adjust_benjamini_hochberg(p_values: np.ndarray) -> np.ndarray:
    """Return the Benjamini-Hochberg adjusted p-values, in the order of p_values, which has shape (num_tests,)."""
    num_tests = len(p_values)
    order = np.argsort(p_values, kind="stable")
    scaled = p_values[order] * num_tests / np.arange(1, num_tests + 1)
    adjusted = np.empty(num_tests)
    adjusted[order] = np.minimum.accumulate(scaled[::-1])[::-1]
    return adjusted


def iter_windows(blocks: Iterable[Tensor], sample_rate: int, frame_seconds: float) -> Iterator[tuple[float, Tensor]]:
    """Split a track into half-overlapping windows of WINDOW_SECONDS that start on the codec's frame boundaries.

    A final window ends with the track, unless the others leave at most one codec frame uncovered.

    Args:
        blocks: Consecutive blocks of shape (num_channels, num_samples).
        sample_rate: In Hz.
        frame_seconds: The duration of one codec frame, which need not be an integer number of samples.

    Yields:
        The start in seconds, and the window, of shape (num_channels, num_samples).
    """
    window_length = WINDOW_SECONDS * sample_rate
    stride_frames = math.ceil(WINDOW_SECONDS / 2 / frame_seconds)

    def get_frame_start(frame_index: int) -> int:
        return round(frame_index * frame_seconds * sample_rate)

    samples = OverlapBuffer()
    start_frame = 0
    num_covered_samples = 0
    for block in blocks:
        samples.append(block)
        while (start := get_frame_start(start_frame)) + window_length <= samples.end:
            num_covered_samples = start + window_length
            start_frame += stride_frames
            yield start / sample_rate, samples.read(start, num_covered_samples)
        if num_covered_samples > 0:
            samples.discard_before(num_covered_samples - window_length)

    max_uncovered_samples = frame_seconds * sample_rate if num_covered_samples > 0 else 0
    if samples.end - num_covered_samples > max_uncovered_samples:
        start_frame = math.floor((samples.end - window_length) / sample_rate / frame_seconds)
        start = max(get_frame_start(start_frame), samples.start)
        yield start / sample_rate, samples.read(start)


def _locate_watermark(output: ExtractorOutput, waveform: Tensor) -> tuple[float, float]:
    """Return the start and end of the frames with the most evidence, as fractions of the window. Pauses are neutral."""
    num_frames = output.presence_logits.shape[1]
    hop_length = math.ceil(waveform.shape[1] / num_frames)
    speech_mask = compute_speech_mask(pad_or_trim(waveform, num_frames * hop_length), hop_length)
    # A negative mean is removed, so that a weak watermark still has frames with positive evidence.
    evidence = output.presence_logits - output.presence_logits.mean().clamp(max=0)
    start, end = find_max_subarray((evidence * speech_mask)[0].numpy(force=True))
    return start / num_frames, end / num_frames


def _segment_channel(windows: list[_WindowResult]) -> Iterator[FrameSegment]:
    """Merge one channel's significant windows, which are in time order, while they overlap and agree on the message."""
    runs = [[windows[0]]]
    for previous, window in pairwise(windows):
        if window.start_seconds > previous.end_seconds:
            runs.append([])
        runs[-1].append(window)

    for run in runs:
        messages = [_decode_reliable_message(window.bit_logits) for window in run]
        # A window that straddles two watermarks can decode as a third message, which neither neighbor has.
        confirmed_messages = messages.copy()
        for index in range(1, len(run) - 1):
            if messages[index] not in (messages[index - 1], messages[index + 1]):
                confirmed_messages[index] = None
        for message, pairs in groupby(zip(confirmed_messages, run, strict=True), key=lambda pair: pair[0]):
            yield _merge_windows([window for _, window in pairs], is_reliable=message is not None)


def _merge_windows(windows: list[_WindowResult], *, is_reliable: bool) -> FrameSegment:
    return FrameSegment(
        start_frame=FRAME_RATE * min(window.start_seconds for window in windows),
        end_frame=FRAME_RATE * max(window.end_seconds for window in windows),
        watermark=WatermarkId(key_index=0, bits=MESSAGE_BITS, message=_decode_mean_logits(windows)),
        is_reliable=is_reliable,
        log_p_value=math.log(min(window.p_value for window in windows)),
    )


def _decode_mean_logits(windows: list[_WindowResult]) -> int:
    return decode_message(np.mean([window.bit_logits for window in windows], axis=0))


def _decode_reliable_message(bit_logits: np.ndarray) -> int | None:
    """Return the message, or None if more than MAX_EXPECTED_BIT_ERRORS of its bits are expected to be wrong."""
    error_probabilities = (1 - np.tanh(np.abs(bit_logits) / 2)) / 2  # sigmoid(-|logit|), without overflow
    return decode_message(bit_logits) if error_probabilities.sum() <= MAX_EXPECTED_BIT_ERRORS else None
