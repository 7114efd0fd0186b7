"""Signal processing attacks: filters, noise, level changes, resampling and cropping. All are differentiable."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from latentmark.attacks.registry import AttackContext, Setting, register_attack
from latentmark.audio.resample import pad_or_trim, resample
from latentmark.errors import LatentmarkError

FIR_HALF_LENGTHS_PER_SECOND = 40  # the windowed sinc extends 25 ms to each side
MAX_FREQUENCY_HZ = 96_000
SECONDS_PER_DAY = 86_400


@register_attack("none")
def pass_through(audio: Tensor, context: AttackContext) -> Tensor:
    """No change."""
    return audio


@register_attack("lowpass", hz=Setting("5000", 100, MAX_FREQUENCY_HZ))
def apply_lowpass(audio: Tensor, context: AttackContext, cutoff_hz: float) -> Tensor:
    """Low-pass filter with a cutoff of `hz`."""
    half_length = context.sample_rate // FIR_HALF_LENGTHS_PER_SECOND
    cutoff = min(2 * cutoff_hz / context.sample_rate, 1.0)  # as a fraction of the Nyquist frequency
    sinc = cutoff * torch.sinc(cutoff * torch.arange(-half_length, half_length + 1))
    return _convolve(audio, sinc * torch.blackman_window(len(sinc), periodic=False), delay=half_length)


@register_attack("highpass", hz=Setting("500", 20, MAX_FREQUENCY_HZ))
def apply_highpass(audio: Tensor, context: AttackContext, cutoff_hz: float) -> Tensor:
    """High-pass filter with a cutoff of `hz`."""
    return audio - apply_lowpass(audio, context, cutoff_hz)


@register_attack("bandpass", low=Setting("300", 20, MAX_FREQUENCY_HZ), high=Setting("8000", 100, MAX_FREQUENCY_HZ))
def apply_bandpass(audio: Tensor, context: AttackContext, low_hz: float, high_hz: float) -> Tensor:
    """Band-pass filter from `low` to `high` Hz."""
    if low_hz >= high_hz:
        raise LatentmarkError(f"bandpass needs low < high, not low={low_hz:g} and high={high_hz:g}")
    return apply_lowpass(audio, context, high_hz) - apply_lowpass(audio, context, low_hz)


@register_attack("smooth", samples=Setting("2..9", 1, 1000, is_integer=True))
def apply_moving_average(audio: Tensor, context: AttackContext, window_length: int) -> Tensor:
    """Moving average over `samples` samples."""
    return _convolve(audio, torch.full((window_length,), 1 / window_length), delay=(window_length - 1) // 2)


@register_attack("resample", rate=Setting("32000", 2000, 192_000, is_integer=True))
def resample_round_trip(audio: Tensor, context: AttackContext, sample_rate: int) -> Tensor:
    """Resample to `rate` Hz and back."""
    return apply_at_sample_rate(lambda resampled: resampled, audio, context, sample_rate)


@register_attack("echo", delay=Setting("0.1..0.5", 0.001, 5), gain=Setting("0.1..0.5", 0, 1))
def add_echo(audio: Tensor, context: AttackContext, delay_seconds: float, gain: float) -> Tensor:
    """Add a copy that is delayed by `delay` seconds and scaled by `gain`."""
    delayed = F.pad(audio, (round(delay_seconds * context.sample_rate), 0))
    return audio + gain * delayed[:, : audio.shape[1]]


@register_attack("reverb", seconds=Setting("0.4", 0.01, 10), wet=Setting("0", -60, 20))
def apply_reverb(audio: Tensor, context: AttackContext, rt60_seconds: float, wet_db: float) -> Tensor:
    """Reverberation with an RT60 of `seconds`, `wet` dB above the direct sound."""
    tail_length = round(rt60_seconds * context.sample_rate)
    decay = torch.logspace(0, -60 / 20, tail_length, device=audio.device)
    tail = _generate_white_noise(audio, context, tail_length) * decay
    wet_gain = 10 ** (wet_db / 20)
    impulse_response = F.pad(wet_gain * F.normalize(tail), (1, 0), value=1.0)  # the first tap is the direct sound
    return _convolve(audio, impulse_response / math.hypot(1, wet_gain))


@register_attack("white", deviation=Setting("0.001", 0, 1))
def add_white_noise(audio: Tensor, context: AttackContext, std: float) -> Tensor:
    """Add white noise with a standard deviation of `deviation`."""
    return audio + std * _generate_white_noise(audio, context)


@register_attack("pink", peak=Setting("0.01", 0, 1))
def add_pink_noise(audio: Tensor, context: AttackContext, peak: float) -> Tensor:
    """Add pink noise with a peak amplitude of `peak`."""
    white_spectrum = torch.fft.rfft(_generate_white_noise(audio, context))
    magnitudes = torch.arange(1, white_spectrum.shape[1] + 1, device=audio.device).rsqrt()
    noise = torch.fft.irfft(white_spectrum * magnitudes, audio.shape[1])
    return audio + peak * F.normalize(noise, p=math.inf)


@register_attack("noise", snr=Setting("20", -40, 120))
def add_noise_at_snr(audio: Tensor, context: AttackContext, snr_db: float) -> Tensor:
    """Add white noise at an SNR of `snr` dB."""
    rms = audio.detach().square().mean().sqrt()
    return audio + rms * 10 ** (-snr_db / 20) * _generate_white_noise(audio, context)


@register_attack("gain", db=Setting("-12..12", -120, 60))
def apply_gain(audio: Tensor, context: AttackContext, gain_db: float) -> Tensor:
    """Change the level by `db` dB."""
    return audio * 10 ** (gain_db / 20)


@register_attack("boost")
def boost_amplitude(audio: Tensor, context: AttackContext) -> Tensor:
    """Raise the amplitude by 10%."""
    return audio * 1.1


@register_attack("duck")
def duck_amplitude(audio: Tensor, context: AttackContext) -> Tensor:
    """Lower the amplitude by 10%."""
    return audio * 0.9


@register_attack("polarity")
def invert_polarity(audio: Tensor, context: AttackContext) -> Tensor:
    """Invert the polarity."""
    return -audio


@register_attack("clip", level=Setting("0.5", 0.001, 1))
def clip_peaks(audio: Tensor, context: AttackContext, peak_fraction: float) -> Tensor:
    """Hard-clip at `level` times the peak amplitude."""
    threshold = peak_fraction * audio.detach().abs().max()
    return audio.clamp(-threshold, threshold)


@register_attack("quantize", bits=Setting("8", 2, 24, is_integer=True))
def reduce_bit_depth(audio: Tensor, context: AttackContext, bit_depth: int) -> Tensor:
    """Quantize to `bits` bits, without dither."""
    full_scale = 2.0 ** (bit_depth - 1)
    quantized = (audio * full_scale).round() / full_scale
    return audio + (quantized - audio).detach()  # the straight-through estimator


@register_attack("dropout", share=Setting("0.01", 0, 1))
def zero_random_samples(audio: Tensor, context: AttackContext, probability: float) -> Tensor:
    """Zero each sample with probability `share`. NeuMark's silence masking is 0.2."""
    return audio * ~_draw_sample_mask(audio, context, probability)


@register_attack("replace", share=Setting("0.2", 0, 1))
def restore_random_samples(audio: Tensor, context: AttackContext, probability: float) -> Tensor:
    """Replace each sample by the unwatermarked original's with probability `share`."""
    if context.original is None or context.original.shape != audio.shape:
        raise LatentmarkError("replace needs the unwatermarked original, with the same length and channel count")
    return torch.where(_draw_sample_mask(audio, context, probability), context.original, audio)


@register_attack("crop", start=Setting("0..0.5", 0, SECONDS_PER_DAY), end=Setting("0", 0, SECONDS_PER_DAY))
def crop_ends(audio: Tensor, context: AttackContext, start_seconds: float, end_seconds: float) -> Tensor:
    """Remove the first `start` seconds and the last `end` seconds."""
    start_sample = round(start_seconds * context.sample_rate)
    end_sample = max(audio.shape[1] - round(end_seconds * context.sample_rate), 0)
    return audio[:, start_sample:end_sample]


@register_attack("fast", factor=Setting("0.8..1.2", 0.5, 2))
def change_speed(audio: Tensor, context: AttackContext, factor: float) -> Tensor:
    """Multiply the playback speed by `factor`, which changes both pitch and duration."""
    return resample(audio, context.sample_rate * factor, context.sample_rate)


def apply_at_sample_rate(
    process: Callable[[Tensor], Tensor], audio: Tensor, context: AttackContext, sample_rate: int
) -> Tensor:
    """Run `process` on `audio` resampled to `sample_rate`, and restore the input's sample rate, length and device."""
    processed = process(resample(audio, context.sample_rate, sample_rate)).to(audio.device)
    return pad_or_trim(resample(processed, sample_rate, context.sample_rate), audio.shape[1])


def _generate_white_noise(audio: Tensor, context: AttackContext, num_samples: int | None = None) -> Tensor:
    """Return unit-variance Gaussian noise for each channel of `audio`, by default of the same length."""
    shape = (len(audio), num_samples or audio.shape[1])
    return torch.from_numpy(context.rng.standard_normal(shape, dtype="float32")).to(audio.device)


def _draw_sample_mask(audio: Tensor, context: AttackContext, probability: float) -> Tensor:
    """Return a Bernoulli mask of shape (num_samples,), which all channels share."""
    return torch.from_numpy(context.rng.random(audio.shape[1]) < probability).to(audio.device)


def _convolve(audio: Tensor, impulse_response: Tensor, delay: int = 0) -> Tensor:
    """Convolve by FFT, advance the result by `delay` samples, and keep the length of `audio`."""
    num_samples = audio.shape[1]
    fft_size = 2 ** math.ceil(math.log2(num_samples + impulse_response.shape[-1]))
    spectrum = torch.fft.rfft(audio, fft_size) * torch.fft.rfft(impulse_response.to(audio.device), fft_size)
    return torch.fft.irfft(spectrum, fft_size)[:, delay : delay + num_samples]
