"""`WeakMarkWarning` predicts whether `detect` returns the message, and ordinary audio does not need the detector."""

import warnings

import numpy as np
import pytest
import soundfile
import soxr
import torch
from support.audio import KEY, SAMPLE_RATE, load_speech

from latentmark import Watermarker, WeakMarkWarning, samples
from latentmark.detection.keyed import KeyedDetector

MAX_MISS_RATE = 0.02
MAX_FALSE_ALARM_RATE = 0.15
NUM_TRIALS = 50
SPEECH = load_speech(SAMPLE_RATE, 30)


def draw_log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def draw_speech(rng, min_seconds=1, max_seconds=4):
    num_samples = round(rng.uniform(min_seconds, max_seconds) * SAMPLE_RATE)
    start = rng.integers(len(SPEECH) - num_samples)
    return SPEECH[start : start + num_samples]


def draw_times(rng):
    return np.arange(round(rng.uniform(2, 4) * SAMPLE_RATE)) / SAMPLE_RATE


def draw_sung_note(rng):
    """A harmonic note with vibrato and breath noise."""
    times = draw_times(rng)
    vibrato = draw_log_uniform(rng, 0.001, 0.05) * np.sin(2 * np.pi * rng.uniform(4.5, 7) * times)
    phases = 2 * np.pi * draw_log_uniform(rng, 100, 600) * np.cumsum(1 + vibrato) / SAMPLE_RATE
    note = sum(np.sin(number * phases) / number for number in range(1, rng.integers(2, 13)))
    return 0.3 * note + rng.normal(0, draw_log_uniform(rng, 1e-5, 1e-2), len(times))


def draw_beeps(rng):
    """Dual tones between stretches of digital silence."""
    times = draw_times(rng)
    tones = np.sin(2 * np.pi * rng.uniform(600, 1000) * times) + np.sin(2 * np.pi * rng.uniform(1200, 1500) * times)
    return 0.25 * tones * (times / draw_log_uniform(rng, 0.08, 0.5) % 1 < 0.6)


def draw_quiet_pcm(rng):
    return (draw_speech(rng) * draw_log_uniform(rng, 2, 200)).round().astype(np.int16)


def draw_mostly_silence(rng):
    return np.pad(draw_speech(rng, 0.2, 1.5), rng.integers(2 * SAMPLE_RATE, size=2))


def draw_clipped_speech(rng):
    return np.clip(draw_speech(rng) * draw_log_uniform(rng, 2, 1000), -1, 1)


def draw_narrowband_speech(rng):
    return soxr.resample(soxr.resample(draw_speech(rng), SAMPLE_RATE, 4000), 4000, SAMPLE_RATE)


def embed_and_detect(watermarker, audio, message):
    """Return whether `embed` warned, and whether `detect` returns the message."""
    with warnings.catch_warnings(record=True, action="always", category=WeakMarkWarning) as caught:
        watermarked = watermarker.embed(audio, SAMPLE_RATE, message=message)
    return bool(caught), watermarker.detect(watermarked, SAMPLE_RATE).message == message


def assert_warnings_predict_failures(outcomes):
    has_warned, is_readable = np.array(outcomes).T
    assert 0 < is_readable.sum() < len(outcomes), "the population must have both outcomes"
    assert np.mean(~is_readable & ~has_warned) <= MAX_MISS_RATE
    assert np.mean(has_warned[is_readable]) <= MAX_FALSE_ALARM_RATE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("draw_audio", "strength_range"),
    [
        pytest.param(lambda rng: draw_speech(rng, 0.2, 2), (1, 1), id="short speech"),
        pytest.param(draw_speech, (0.05, 4), id="any strength"),
        pytest.param(draw_sung_note, (0.7, 2), id="singing"),
        pytest.param(draw_beeps, (1, 4), id="beeps"),
        pytest.param(draw_quiet_pcm, (1, 1), id="quiet PCM"),
        pytest.param(draw_mostly_silence, (1, 1), id="mostly silence"),
        pytest.param(draw_clipped_speech, (0.5, 1.5), id="clipped"),
        pytest.param(draw_narrowband_speech, (0.5, 1.5), id="narrowband"),
    ],
)
def test_warning_predicts_failure(watermarker, draw_audio, strength_range):
    rng = np.random.default_rng(0)
    outcomes = []
    for _ in range(NUM_TRIALS):
        bits = int(rng.choice([16, 32, 64]))
        trial_watermarker = watermarker.with_key(KEY, bits=bits, strength=draw_log_uniform(rng, *strength_range))
        outcomes.append(embed_and_detect(trial_watermarker, draw_audio(rng), int(rng.integers(2**16))))
    assert_warnings_predict_failures(outcomes)


@pytest.mark.slow
def test_warning_predicts_failure_on_watermarked_audio(watermarker):
    rng = np.random.default_rng(0)
    outcomes = []
    for trial_index in range(NUM_TRIALS):
        key = f"key {trial_index}"
        first_watermarker = watermarker.with_key(key, bits=int(rng.choice([16, 32, 64])), strength=rng.uniform(1, 2))
        audio = first_watermarker.embed(draw_speech(rng, 3, 5), SAMPLE_RATE, message=1)
        num_cropped_samples = rng.choice([0, rng.integers(SAMPLE_RATE // 2)])
        outcomes.append(embed_and_detect(watermarker.with_key(key), audio[num_cropped_samples:], 0xBEEF))
    assert_warnings_predict_failures(outcomes)


@pytest.mark.parametrize(
    "audio",
    [
        pytest.param(np.zeros(48000), id="silent"),
        pytest.param(SPEECH[8000:11000], id="short"),
        pytest.param(np.array([0.5]), id="one sample"),
        pytest.param(0.5 * np.sin(np.arange(48000) * 0.17), id="tone"),
        pytest.param(1e-14 * SPEECH[:48000], id="below the power floor"),
    ],
)
def test_embed_warns_for_audio_that_cannot_carry_a_watermark(watermarker, audio):
    with pytest.warns(WeakMarkWarning) as caught:
        watermarked = watermarker.embed(audio, SAMPLE_RATE, message=1)
    assert watermarked.shape == audio.shape
    assert caught[0].filename == __file__
    assert not watermarker.detect(audio, SAMPLE_RATE).detected


def test_embed_warns_if_one_row_of_a_batch_is_unreadable(watermarker, speech):
    with pytest.warns(WeakMarkWarning):
        watermarker.embed(np.stack([speech, 0 * speech])[:, None], SAMPLE_RATE, message=1)


def test_embed_batch_warns_once_for_each_unreadable_clip(watermarker):
    clips = [SPEECH[:999], SPEECH[:48000], SPEECH[8000:24000], np.zeros(48000, np.float32)]
    with pytest.warns(WeakMarkWarning) as caught:
        watermarker.embed_batch(clips, SAMPLE_RATE, messages=[1, 2, 3, 4])
    assert len(caught) == 2
    assert "clip 0" in str(caught[0].message)
    assert "clip 3" in str(caught[1].message)


def test_embed_file_warns_at_low_strength_and_writes_the_file(watermarker, tmp_path):
    with pytest.warns(WeakMarkWarning, match="output.wav") as caught:
        watermarker.with_key(KEY, strength=0.05).embed_file(samples.SPEECH, tmp_path / "output.wav", message=5)
    assert caught[0].filename == __file__
    assert soundfile.info(tmp_path / "output.wav").frames == soundfile.info(samples.SPEECH).frames


@pytest.mark.parametrize("bits", [16, 32, 64])
@pytest.mark.parametrize("seconds", [3, 20])
@pytest.mark.parametrize("gain", [1, 2**15])
def test_ordinary_speech_does_not_run_the_detector(watermarker, monkeypatch, bits, seconds, gain):
    """This bounds the cost of the warning. It fails if new bundled weights do not pass the screen's self-test."""
    assert watermarker.implementation.is_screen_valid()
    monkeypatch.delattr(KeyedDetector, "__init__")
    watermarker.with_key(KEY, bits=bits).embed(gain * SPEECH[: seconds * SAMPLE_RATE], SAMPLE_RATE, message=1)


def test_checkpoint_with_untrained_chip_estimator_warns(speech, tmp_path):
    """Its embedder is intact, so the gains alone look readable."""
    model = Watermarker(key=KEY, device="cpu").implementation.model
    generator = torch.Generator().manual_seed(0)
    for parameter in model.chip_estimator.parameters():
        parameter.data.normal_(0, 0.05, generator=generator)
    model.save(tmp_path)
    with pytest.warns(WeakMarkWarning):
        Watermarker.from_pretrained(tmp_path, key=KEY).embed(speech, SAMPLE_RATE, message=1)
