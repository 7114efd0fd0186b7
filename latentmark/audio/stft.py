"""A short-time Fourier transform with the same frames and bands at every sample rate, so nothing is resampled."""

import math
from functools import cache, lru_cache
from typing import TypeVar

import torch
from torch import Tensor

FRAME_RATE = 100
BIN_HZ = 25  # a 40 ms window
NUM_BINS = 320  # up to 8 kHz; higher frequencies are neither analyzed nor modified
FRAMES_PER_WINDOW = FRAME_RATE // BIN_HZ  # also the number of frames that cover each sample
HANN_MEAN_SQUARE = 3 / 8

NUM_MEL_BANDS = 64
MEL_MIN_HZ = 50.0
MEL_MAX_HZ = 7800.0
MEL_BREAK_HZ = 700  # the mel scale is linear below this frequency and logarithmic above it
_MEL_RANGE_RATIO = (MEL_BREAK_HZ + MEL_MAX_HZ) / (MEL_BREAK_HZ + MEL_MIN_HZ)

POWER_FLOOR = 1e-24
SILENCE_RMS = 1e-7  # float audio below this level counts as silent

FrameIndex = TypeVar("FrameIndex", int, Tensor)


def compute_band_centers(num_bands: int) -> Tensor:
    """Return the center frequencies in Hz of `num_bands` bands of equal mel width."""
    mel_positions = (torch.arange(num_bands, dtype=torch.float32) + 0.5) / num_bands
    return (MEL_BREAK_HZ + MEL_MIN_HZ) * _MEL_RANGE_RATIO**mel_positions - MEL_BREAK_HZ


def compute_band_weights(frequencies_hz: Tensor, num_bands: int) -> Tensor:
    """Return the triangular weights that interpolate mel bands, with shape (*frequencies_hz.shape, num_bands)."""
    log_ratios = ((MEL_BREAK_HZ + frequencies_hz) / (MEL_BREAK_HZ + MEL_MIN_HZ)).log()
    mel_positions = log_ratios / torch.tensor(_MEL_RANGE_RATIO).log()  # 0 at MEL_MIN_HZ and 1 at MEL_MAX_HZ
    band_positions = mel_positions[..., None] * num_bands - 0.5
    return (1 - (band_positions - torch.arange(num_bands)).abs()).clamp(min=0)


@cache
@torch.inference_mode(False)
def _get_mel_filterbank(device: torch.device) -> Tensor:
    """Shape (NUM_BINS, NUM_MEL_BANDS). It sums bins into bands; its transpose interpolates band gains at the bins."""
    return compute_band_weights(torch.arange(NUM_BINS, dtype=torch.float32) * BIN_HZ, NUM_MEL_BANDS).to(device)


def get_window_length(sample_rate: int) -> int:
    return round(sample_rate / BIN_HZ)


def get_frame_start(frame_index: FrameIndex, sample_rate: int) -> FrameIndex:
    """Return the first sample of a frame's window. Each frame is rounded separately, so fractional hops never drift."""
    center_sample = (frame_index * sample_rate + FRAME_RATE // 2) // FRAME_RATE
    return center_sample - get_window_length(sample_rate) // 2


def count_frames(num_samples: int, sample_rate: int) -> int:
    """Count the frames, from frame 0, that are centered within the first `num_samples` samples."""
    return math.ceil(num_samples * FRAME_RATE / sample_rate)


def count_complete_frames(num_samples: int, sample_rate: int) -> int:
    """Return the index of the first frame whose window extends past the first `num_samples` samples."""
    frame_index = count_frames(num_samples, sample_rate)
    while get_frame_start(frame_index - 1, sample_rate) + get_window_length(sample_rate) > num_samples:
        frame_index -= 1
    return frame_index


def pad_replicate(audio: Tensor, left_padding: int, right_padding: int) -> Tensor:
    """Pad the last axis with its first and last samples, as zeros would turn a DC offset into a click.

    A negative padding removes samples.
    """
    row_shape = audio.shape[:-1]
    left = audio[..., :1].expand(*row_shape, max(left_padding, 0))
    middle = audio[..., max(-left_padding, 0) : audio.shape[-1] + min(right_padding, 0)]
    right = audio[..., -1:].expand(*row_shape, max(right_padding, 0))
    return torch.cat([left, middle, right], -1)


class STFT:
    """The transform for the frames from `start_frame` to `end_frame - 1`.

    Attributes:
        start_sample: The absolute index of the first sample of the first window. It may be negative.
        end_sample: One more than the absolute index of the last sample of the last window.
    """

    def __init__(self, sample_rate: int, start_frame: int, end_frame: int, device: torch.device) -> None:
        self._window_length = get_window_length(sample_rate)
        self._analysis_window, self._synthesis_window = _get_windows(self._window_length, device)
        self.start_sample = get_frame_start(start_frame, sample_rate)
        self.end_sample = get_frame_start(end_frame - 1, sample_rate) + self._window_length
        self._sample_indices = None  # of all windows; with an integer hop length, strided views replace them
        if sample_rate % FRAME_RATE:
            frame_indices = torch.arange(start_frame, end_frame, device=device)
            window_starts = get_frame_start(frame_indices, sample_rate) - self.start_sample
            self._sample_indices = (window_starts[:, None] + torch.arange(self._window_length, device=device)).flatten()

    def select_samples(self, audio: Tensor, audio_start_sample: int = 0) -> Tensor:
        """Trim or pad (..., num_samples) audio, which begins at `audio_start_sample`, to the input of `forward`."""
        audio_end_sample = audio_start_sample + audio.shape[-1]
        return pad_replicate(audio, audio_start_sample - self.start_sample, self.end_sample - audio_end_sample)

    def forward(self, samples: Tensor) -> Tensor:
        """Map (num_rows, end_sample - start_sample) samples to a complex (num_rows, num_frames, num_bins) spectrum.

        num_bins is NUM_BINS, or fewer if the sample rate is below 16 kHz.
        """
        if self._sample_indices is None:
            frames = samples.unfold(1, self._window_length, self._window_length // FRAMES_PER_WINDOW)
        else:
            indices = self._sample_indices.expand(len(samples), -1)
            frames = samples.gather(1, indices).unflatten(1, (-1, self._window_length))
        # A DC offset affects only the two lowest bins, which are below every mel band. It is subtracted before the
        # transform, so that its rounding errors do not reach the other bins.
        spectrum = torch.fft.rfft((frames - frames[..., :1]).mul_(self._analysis_window))[..., :NUM_BINS]
        spectrum[..., :2] = 0
        return spectrum

    def inverse(self, spectrum: Tensor) -> Tensor:
        """Invert `forward` by overlap-add. The result is valid wherever FRAMES_PER_WINDOW frames cover a sample."""
        frames = torch.fft.irfft(spectrum, self._window_length, norm="forward")
        num_rows, num_frames, _ = frames.shape
        samples = frames.new_zeros(num_rows, self.end_sample - self.start_sample)
        if self._sample_indices is not None:
            windowed_frames = (frames * self._synthesis_window).flatten(1)
            return samples.scatter_add_(1, self._sample_indices.expand(num_rows, -1), windowed_frames)
        hops = samples.view(num_rows, -1, self._window_length // FRAMES_PER_WINDOW)
        frame_parts = frames.chunk(FRAMES_PER_WINDOW, 2)
        window_parts = self._synthesis_window.chunk(FRAMES_PER_WINDOW)
        for hop_index in range(FRAMES_PER_WINDOW):
            hops[:, hop_index : hop_index + num_frames].addcmul_(frame_parts[hop_index], window_parts[hop_index])
        return samples


@lru_cache(16)
@torch.inference_mode(False)
def _get_windows(window_length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the analysis and synthesis windows, normalized so that power does not depend on the sample rate."""
    window = torch.hann_window(window_length, dtype=torch.float32, device=device)
    return window / window_length, window / (FRAMES_PER_WINDOW * HANN_MEAN_SQUARE)


def compute_bin_power(spectrum: Tensor) -> Tensor:
    """Return the squared magnitude of a complex spectrum."""
    squares = torch.view_as_real(spectrum).square()
    return squares[..., 0] + squares[..., 1]


def compute_power_spectrogram(audio: Tensor, sample_rate: int) -> Tensor:
    """Map complete (num_rows, num_samples) clips to (num_rows, num_frames, num_bins) power."""
    stft = STFT(sample_rate, 0, count_frames(audio.shape[1], sample_rate), audio.device)
    return compute_bin_power(stft.forward(stft.select_samples(audio)))


def compute_mel_power(power: Tensor) -> Tensor:
    """Map (..., num_bins) power to (..., NUM_MEL_BANDS). Bands above the Nyquist frequency get POWER_FLOOR."""
    return power @ _get_mel_filterbank(power.device)[: power.shape[-1]] + POWER_FLOOR


def rms_to_frame_power(rms: float) -> float:
    """Return a frame's power, summed over all bins, for a signal whose level is `rms`."""
    return rms**2 * HANN_MEAN_SQUARE / 2


def compute_gain_perturbation(spectrum: Tensor, gains_db: Tensor) -> Tensor:
    """Return what to add to a (..., num_frames, num_bins) spectrum to apply (..., num_frames, NUM_MEL_BANDS) gains."""
    relative_changes = (gains_db * (math.log(10) / 20)).exp() - 1
    return spectrum * (relative_changes @ _get_mel_filterbank(spectrum.device)[: spectrum.shape[-1]].T)


def apply_gains(audio: Tensor, stft: STFT, spectrum: Tensor, gains_db: Tensor) -> Tensor:
    """Apply `gains_db` to complete (num_rows, num_samples) clips, whose transform under `stft` is `spectrum`."""
    perturbation = stft.inverse(compute_gain_perturbation(spectrum, gains_db))
    return audio + perturbation[:, -stft.start_sample :][:, : audio.shape[1]]
