import pytest
import torch

from latentmark.losses.stft import STFTResolution, compute_stft


@pytest.fixture
def audio():
    return torch.randn(2, 3075, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("window_length", [256, 1411])
def test_centered_stft_matches_torch_with_zero_padding(audio, window_length):
    window = torch.hann_window(window_length)
    expected = torch.stft(audio, window_length, 100, window=window, pad_mode="constant", return_complex=True)
    torch.testing.assert_close(compute_stft(audio, STFTResolution(window_length, 100)), expected)


def test_uncentered_stft_zero_pads_each_complete_window(audio):
    frames = audio.unfold(1, 410, 205) * torch.hann_window(410)
    expected = torch.fft.rfft(frames, 512).mT
    torch.testing.assert_close(compute_stft(audio, STFTResolution(410, 205, fft_size=512, center=False)), expected)
