"""Levels and `WeakMarkWarning` in the codec backends. tests/backends/ has the rest of their behavior."""

import numpy as np
import pytest
import torch
from support.audio import KEY, SAMPLE_RATE, load_speech
from support.environment import MINIATURES_DIRECTORY, REPOSITORY_ROOT

from latentmark import Watermarker, WeakMarkWarning

pytestmark = pytest.mark.slow

GOLDEN_DIRECTORY = REPOSITORY_ROOT / "tests" / "golden" / "v1"
CODEC_DIRECTORY = MINIATURES_DIRECTORY / "encodec"


@pytest.fixture(scope="module")
def codec_watermarker():
    return Watermarker.from_pretrained(GOLDEN_DIRECTORY / "encodec", key=KEY, bits=16, codec=CODEC_DIRECTORY)


def encode_speech(watermarker, seconds):
    codec = watermarker.codec
    audio = torch.from_numpy(load_speech(codec.sample_rate, seconds))[None]
    return codec.encode(codec.pad_to_frames(audio), 8).codes[0]


@pytest.mark.parametrize("gain", [2**-16, 2**15, 2**31])
def test_output_is_proportional_to_level(codec_watermarker, speech, gain):
    # The codec's input is scaled to the nearest level in its range, which is then the same for both.
    reference_gain = 2**-4 if gain < 1 else 2**6
    expected = codec_watermarker.embed(speech * reference_gain, SAMPLE_RATE, message=1) / reference_gain
    watermarked = codec_watermarker.embed(speech * np.float32(gain), SAMPLE_RATE, message=1)
    assert watermarked.std() / gain == pytest.approx(speech.std(), rel=0.05)
    assert np.std(watermarked / gain - expected) < 0.05 * np.std(expected - speech)
    assert codec_watermarker.detect(watermarked, SAMPLE_RATE).message == 1


def test_embed_warns_at_low_strength(codec_watermarker, speech):
    with pytest.warns(WeakMarkWarning):
        watermarked = codec_watermarker.with_key(KEY, strength=0.05).embed(speech, SAMPLE_RATE, message=1)
    assert codec_watermarker.detect(watermarked, SAMPLE_RATE).message is None


def test_embed_codes_warns_at_low_strength(codec_watermarker):
    codes = encode_speech(codec_watermarker, 5)
    with pytest.warns(WeakMarkWarning) as caught:
        watermarked = codec_watermarker.with_key(KEY, strength=0.05).embed_codes(codes, message=1)
    assert caught[0].filename == __file__
    assert codec_watermarker.detect(watermarked, codec_watermarker.codec_sample_rate).message is None


def test_untrained_keyless_checkpoint_warns(speech):
    """It is also calibrated on too few clips for the default false-positive rate, which must not fail `embed`."""
    watermarker = Watermarker.from_pretrained(GOLDEN_DIRECTORY / "deltamark", codec=CODEC_DIRECTORY)
    with pytest.warns(WeakMarkWarning):
        watermarker.embed(speech[: 2 * SAMPLE_RATE], SAMPLE_RATE, message=0xBEEF)
