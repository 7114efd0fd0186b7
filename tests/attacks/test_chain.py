from dataclasses import replace

import numpy as np
import pytest
import torch
from support.audio import SAMPLE_RATE, apply_attack

from latentmark import LatentmarkError
from latentmark.attacks import AttackChain, AttackContext
from latentmark.attacks.chain import ValueRange


@pytest.fixture
def waveform():
    return np.linspace(-0.5, 0.5, SAMPLE_RATE, dtype=np.float32)


def test_chain_applies_every_step_and_pass(waveform):
    np.testing.assert_allclose(apply_attack(waveform, "boost:times=3 + gain:-20"), waveform * 0.1331, atol=1e-6)


@pytest.mark.parametrize(
    ("text", "equivalent_text"),
    [
        ("gain:+6", "gain:6"),
        ("gain:db=+6", "gain:6"),
        ("gain:+.5", "gain:0.5"),
        ("gain:-6..+6", "gain:-6..6"),
        ("gain:+3..+6", "gain:3..6"),
        ("lowpass:1e+3", "lowpass:1000"),
        ("lowpass:1E+3..2.5e+3", "lowpass:1000..2500"),
        ("gain:+6,times=+2+mp3+gain:+1 + lowpass:1e+3", "gain:6,times=2+mp3+gain:1+lowpass:1000"),
    ],
)
def test_plus_before_number_is_a_sign(text, equivalent_text):
    assert AttackChain(text).steps == AttackChain(equivalent_text).steps


def test_positive_gain_amplifies(waveform):
    np.testing.assert_allclose(apply_attack(waveform, "gain:+20"), waveform * 10, rtol=1e-6)


@pytest.mark.parametrize("text", ["noise", "noise:20", "noise:snr=20..20", " noise:times=1,snr=2e1 "])
def test_equivalent_steps_compare_equal(text):
    assert AttackChain(text).steps == AttackChain("noise:snr=20").steps


@pytest.mark.parametrize("text", ["noise:21", "noise:20..21", "noise:times=2", "gain:20"])
def test_different_steps_compare_unequal(text):
    assert AttackChain(text).steps != AttackChain("noise:snr=20").steps


def test_chain_accepts_parsed_steps(waveform):
    [step] = AttackChain("gain:20,times=3").steps
    single_pass = AttackChain([replace(step, times=ValueRange(1, 1))])
    audio = torch.from_numpy(waveform)[None]
    torch.testing.assert_close(single_pass(audio, AttackContext(SAMPLE_RATE, np.random.default_rng(0))), audio * 10)


def test_max_pass_count_sums_upper_bounds():
    assert AttackChain("mp3+boost:times=2..5").max_pass_count == 6


def test_chain_enforces_max_seconds(waveform):
    context = AttackContext(SAMPLE_RATE, np.random.default_rng(0), max_seconds=3)
    with pytest.raises(LatentmarkError, match="longer than 3 s"):
        AttackChain("fast:0.5,times=100")(torch.from_numpy(waveform)[None], context)


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("", "unknown attack ''"),
        ("mp3+", "unknown attack ''"),
        ("mp3+nonexistent", "unknown attack 'nonexistent'"),
        ("noise:loud", "must be a number"),
        ("noise:10+6", "must be a number"),
        ("noise:30..10", "must be a number"),
        ("noise:nan", "must be a number"),
        ("noise:db=3", "no setting"),
        ("mimi:33", "1 to 32"),
        ("mimi:1.5", "an integer"),
        ("echo:0.1,0.2", "twice"),
    ],
)
def test_invalid_text_raises(text, expected_error):
    with pytest.raises(LatentmarkError, match=expected_error):
        AttackChain(text)
