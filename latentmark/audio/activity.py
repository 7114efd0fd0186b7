"""Measures how much of a signal is broadband sound, as opposed to silence or tones."""

from torch import Tensor

from latentmark.audio.stft import FRAME_RATE, SILENCE_RMS, rms_to_frame_power

# A frame is broadband if this many mel bands are within 50 dB of its loudest. A tone has fewer.
MIN_ACTIVE_BANDS = 12
ACTIVE_BAND_POWER_RATIO = 1e-5


def measure_broadband_duration(mel_power: Tensor, quantization_step: float) -> Tensor:
    """Return the seconds of broadband sound in each row, with shape (batch_size,).

    Args:
        mel_power: Shape (batch_size, num_frames, NUM_MEL_BANDS).
        quantization_step: 1 LSB of the audio, or 0 for floats. A frame with a lower RMS counts as silent.
    """
    is_band_active = mel_power > ACTIVE_BAND_POWER_RATIO * mel_power.amax(2, keepdim=True)
    is_broadband = is_band_active.sum(2) >= MIN_ACTIVE_BANDS
    is_audible = mel_power.sum(2) > rms_to_frame_power(max(quantization_step, SILENCE_RMS))
    return (is_broadband & is_audible).sum(1) / FRAME_RATE
