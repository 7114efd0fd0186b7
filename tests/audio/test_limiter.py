"""The level of the audio does not affect the watermark, and the watermark respects full scale and silence."""

import numpy as np
import pytest
from support.audio import SAMPLE_RATE, load_speech

SPEECH = load_speech(SAMPLE_RATE, 3)
NORMALIZED_SPEECH = SPEECH / np.abs(SPEECH).max()


def compute_relative_error(watermarked, expected, original):
    return np.std(watermarked - expected) / np.std(expected - original)


@pytest.mark.parametrize("peak", [1e-7, 1e-5, 1e-2, 1.7, 4, 128, 16_000, 1e6, 1e9])
def test_watermark_is_proportional_to_level(watermarker, peak):
    expected = 4 * watermarker.embed(NORMALIZED_SPEECH / 4, SAMPLE_RATE, message=1)
    watermarked = watermarker.embed(NORMALIZED_SPEECH * np.float32(peak), SAMPLE_RATE, message=1)
    assert compute_relative_error(watermarked / peak, expected, NORMALIZED_SPEECH) < 0.2
    assert watermarker.detect(watermarked, SAMPLE_RATE).message == 1


@pytest.mark.parametrize("peak", [1.7, 2**15, 2**31, 2**32])
def test_watermark_above_full_scale_survives_noise(watermarker, peak):
    watermarked = watermarker.embed(NORMALIZED_SPEECH * np.float32(peak), SAMPLE_RATE, message=1) / np.float32(peak)
    noise = np.random.default_rng(0).normal(0, NORMALIZED_SPEECH.std() * 10 ** (-10 / 20), len(SPEECH))
    assert watermarker.detect(watermarked + noise, SAMPLE_RATE).message == 1


@pytest.mark.parametrize("gain", [1, 20], ids=["normalized", "clipped"])
@pytest.mark.parametrize("full_scale", [1, 2**15 - 1, 2**23 - 1, 2**31 - 128, 2**32])
def test_output_stays_within_full_scale(watermarker, full_scale, gain):
    audio = np.clip(gain * NORMALIZED_SPEECH, -1, 1) * np.float32(full_scale)
    watermarked = watermarker.embed(audio, SAMPLE_RATE, message=1)
    assert float(np.abs(watermarked).max()) <= full_scale
    assert watermarker.detect(watermarked, SAMPLE_RATE).message == 1


def test_each_clip_of_a_batch_has_its_own_full_scale(watermarker):
    clips = [np.clip(3 * NORMALIZED_SPEECH, -1, 1), 30_000 * NORMALIZED_SPEECH]
    unit_output, int16_output = watermarker.embed_batch(clips, SAMPLE_RATE, messages=[1, 1])
    assert np.abs(unit_output).max() <= 1
    np.testing.assert_allclose(int16_output, watermarker.embed(clips[1], SAMPLE_RATE, message=1), atol=1)


def test_digital_silence_is_preserved(watermarker, speech):
    audio = np.concatenate([np.zeros(5000), speech[20000:50000], np.zeros(9000), speech[50000:]]).astype(np.float32)
    watermarked = watermarker.embed(audio, SAMPLE_RATE, message=1)
    assert not watermarked[:5000].any()
    assert not watermarked[35000:44000].any()
