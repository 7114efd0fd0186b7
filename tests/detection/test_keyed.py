import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.audio import KEY, SAMPLE_RATE, load_speech

from latentmark.audio.buffer import AudioBuffer
from latentmark.detection.keyed import estimate_soft_chips_batch, iter_soft_chips


def list_messages(detection):
    return [segment.message for segment in detection.segments]


def test_message_survives_removal_of_pauses(watermarker):
    frames = watermarker.embed(load_speech(SAMPLE_RATE, 8), SAMPLE_RATE, message=7).reshape(-1, 320)
    is_loud = frames.std(axis=1) > 0.1 * frames.std()
    is_kept = np.convolve(is_loud, np.ones(3), "same") > 0
    num_cuts = np.abs(np.diff(is_kept.astype(int))).sum()
    assert num_cuts >= 8
    assert watermarker.detect(frames[is_kept].ravel(), SAMPLE_RATE).message == 7


def test_message_survives_music_at_10_db_snr(watermarker, watermarked_speech):
    times = np.arange(len(watermarked_speech)) / SAMPLE_RATE
    semitones = np.random.default_rng(0).integers(0, 30, (3, 99))
    frequencies = 110 * 2 ** (semitones / 12)[:, (times * 4).astype(int)]
    chords = sum(np.sin(2 * np.pi * frequencies * harmonic * times).sum(axis=0) / harmonic for harmonic in range(1, 9))
    music = chords * np.exp(-8 * (times % 0.25))
    music *= watermarked_speech.std() / music.std() / 10**0.5
    assert watermarker.detect(watermarked_speech + music, SAMPLE_RATE).message == 0xBEEF


@pytest.mark.parametrize(
    "list_channels",
    [
        lambda watermarked, other: [watermarked, 3 * other],
        lambda watermarked, other: [0 * watermarked, watermarked],
        lambda watermarked, other: [watermarked, -watermarked],
        lambda watermarked, other: [other, other, other, other, watermarked, other],
    ],
    ids=["beside louder speech", "beside silence", "opposite polarity", "one of six"],
)
def test_watermark_is_detected_in_multichannel_audio(watermarker, speech, watermarked_speech, list_channels):
    audio = np.stack(list_channels(watermarked_speech, speech[::-1]))
    assert list_messages(watermarker.detect(audio, SAMPLE_RATE)) == [0xBEEF]


@pytest.mark.parametrize("weights", [(0.5, 0.5), (1, 0), (0, 1)], ids=["downmix", "left", "right"])
def test_stereo_watermark_survives_conversion_to_mono(watermarker, speech, weights):
    stereo = watermarker.embed(np.stack([speech, speech[::-1]]), SAMPLE_RATE, message=7)
    assert watermarker.detect(np.array(weights, np.float32) @ stereo, SAMPLE_RATE).message == 7


@pytest.mark.parametrize(("first_bits", "second_bits"), [(16, 32), (64, 16)])
def test_superposed_payload_sizes_are_both_listed(watermarker, speech, first_bits, second_bits):
    waveform = watermarker.with_key(KEY, bits=first_bits).embed(speech, SAMPLE_RATE, message=1)
    waveform = watermarker.with_key(KEY, bits=second_bits).embed(waveform, SAMPLE_RATE, message=2)
    segments = watermarker.detect(waveform, SAMPLE_RATE).segments
    assert {(segment.bits, segment.message) for segment in segments} >= {(first_bits, 1), (second_bits, 2)}


def test_superposed_keys_are_both_listed(watermarker, watermarked_speech):
    waveform = watermarker.with_key("second", bits=32).embed(watermarked_speech, SAMPLE_RATE, message=2**31)
    segments = watermarker.detect(waveform, SAMPLE_RATE, keys={"first": KEY, "second": "second"}).segments
    assert {(segment.key_name, segment.message) for segment in segments} == {("first", 0xBEEF), ("second", 2**31)}


def test_superposed_messages_are_both_listed(watermarker, watermarked_speech):
    waveform = watermarker.embed(watermarked_speech, SAMPLE_RATE, message=1)
    assert set(list_messages(watermarker.detect(waveform, SAMPLE_RATE))) == {1, 0xBEEF}


@pytest.mark.slow
@given(st.integers(0, 2**16 - 1), st.sampled_from([0x0001, 0x0100, 0xFFFF, 0x8001]), st.sampled_from([0, 0, 1234]))
def test_embedding_twice_never_gives_third_message(watermarker, speech, first_message, flipped_bits, crop_samples):
    second_message = first_message ^ flipped_bits
    waveform = watermarker.embed(speech[: 3 * SAMPLE_RATE], SAMPLE_RATE, message=first_message)[crop_samples:]
    detection = watermarker.detect(watermarker.embed(waveform, SAMPLE_RATE, message=second_message), SAMPLE_RATE)
    assert detection.detected
    assert {detection.message, *list_messages(detection)} <= {first_message, second_message}


def test_padded_clip_in_batch_has_same_soft_chips_as_alone(watermarker, speech):
    chip_estimator = watermarker.implementation.model.chip_estimator
    short_clip = speech[: 2 * SAMPLE_RATE + 77]
    clips = [AudioBuffer(speech, SAMPLE_RATE), AudioBuffer(short_clip, SAMPLE_RATE)]
    _, [(_, batched)] = estimate_soft_chips_batch(chip_estimator, clips)
    [(_, expected)] = iter_soft_chips(chip_estimator, [torch.tensor(short_clip)[None]], SAMPLE_RATE)
    torch.testing.assert_close(batched, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("block_length", [100, 7001])
def test_soft_chips_do_not_depend_on_block_length(watermarker, speech, block_length):
    chip_estimator = watermarker.implementation.model.chip_estimator
    waveform = torch.tensor(speech[: 2 * SAMPLE_RATE])[None]
    [(_, expected)] = iter_soft_chips(chip_estimator, [waveform], SAMPLE_RATE)
    [(_, actual)] = iter_soft_chips(chip_estimator, waveform.split(block_length, dim=1), SAMPLE_RATE)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
