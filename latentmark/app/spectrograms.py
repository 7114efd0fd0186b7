"""Renders mel spectrograms and the watermark's gains as HTML. The labels are text, so they are legible at any width."""

import base64
import io

import numpy as np
from PIL import Image
from torch import Tensor

from latentmark.audio.stft import compute_mel_power, compute_power_spectrogram
from latentmark.evaluation.dataset import AudioClip

Colormap = list[tuple[int, int, int]]  # RGB colors, evenly spaced from 0 to 1

DYNAMIC_RANGE_DB = 70
MAX_GAIN_DB = 6
LEVEL_COLORMAP: Colormap = [(10, 8, 32), (70, 20, 110), (175, 55, 110), (245, 130, 60), (252, 245, 180)]
GAIN_COLORMAP: Colormap = [(40, 100, 200), (245, 245, 245), (215, 70, 40)]


def render_spectrograms(original: AudioClip, unwatermarked: AudioClip, watermarked: AudioClip) -> str:
    """Render three figures. `unwatermarked` is the backend's reconstruction, against which the gains are measured."""
    original_db = _compute_mel_db(original)
    unwatermarked_db = _compute_mel_db(unwatermarked)
    watermarked_db = _compute_mel_db(watermarked)
    floor_db = original_db.max() - DYNAMIC_RANGE_DB
    gains_db = (watermarked_db - unwatermarked_db).masked_fill(unwatermarked_db <= floor_db, 0)

    original_image = _encode_image((original_db - floor_db) / DYNAMIC_RANGE_DB, LEVEL_COLORMAP)
    watermarked_image = _encode_image((watermarked_db - floor_db) / DYNAMIC_RANGE_DB, LEVEL_COLORMAP)
    gain_image = _encode_image((1 + gains_db / MAX_GAIN_DB) / 2, GAIN_COLORMAP)
    gain_legend = f"from -{MAX_GAIN_DB} dB (blue) to +{MAX_GAIN_DB} dB (red)"
    return (
        _render_figure("Original", original_image, original.duration)
        + _render_figure("Watermarked", watermarked_image, original.duration)
        + _render_figure("Watermark", gain_image, original.duration, gain_legend)
    )


def _compute_mel_db(clip: AudioClip) -> Tensor:
    """Return the mean power of the channels in dB, with shape (num_frames, num_bands)."""
    return 10 * compute_mel_power(compute_power_spectrogram(clip.waveform, clip.sample_rate).mean(0)).log10()


def _encode_image(values: Tensor, colormap: Colormap) -> str:
    """Return a PNG data URL of (num_frames, num_bands) values from 0 to 1, with the lowest band at the bottom."""
    image_values = values.T.flip(0).numpy()
    stops = np.linspace(0, 1, len(colormap))
    pixels = np.stack([np.interp(image_values, stops, channel) for channel in zip(*colormap, strict=True)], axis=2)
    file = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _render_figure(title: str, image_url: str, duration_seconds: float, legend: str = "") -> str:
    return (
        f'<figure class="lm-figure"><figcaption><b>{title}</b> <span>{legend}</span></figcaption>'
        f'<img alt="{title}: level by time and frequency" src="{image_url}">'
        '<div class="lm-axis"><span>0 s</span><span>mel scale, 50 Hz to 7.8 kHz</span>'
        f"<span>{duration_seconds:.1f} s</span></div></figure>"
    )
