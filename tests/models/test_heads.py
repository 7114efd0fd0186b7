import pytest
import torch

from latentmark.checkpoint import BUNDLED_CHECKPOINTS_DIRECTORY, compute_fingerprint, read_config
from latentmark.codecs.config import CodecConfig
from latentmark.mark.grid import NUM_CHIP_BANDS, PERIOD_SLOTS
from latentmark.models.heads import OffsetHead, RVQAttentionHead
from latentmark.models.waveform import WaveformModel

CODEC_CONFIG = CodecConfig(sample_rate=24_000, hop_length=320, latent_dim=12, num_codebooks=4)
FRAMES_PER_PERIOD = 135  # 1.8 s at 75 frames per second


@pytest.fixture
def chips():
    torch.manual_seed(0)
    return torch.randn(1, PERIOD_SLOTS, NUM_CHIP_BANDS).sign()


def test_taps_are_periodic_at_large_frame_indices(chips):
    head = OffsetHead(CODEC_CONFIG)
    late_taps = head.sample_taps(chips, 10**12 * FRAMES_PER_PERIOD + 7, 50)
    torch.testing.assert_close(late_taps, head.sample_taps(chips, 7, 50))


def test_attention_head_starts_as_offset_head(chips):
    offset_head = OffsetHead(CODEC_CONFIG)
    attention_head = RVQAttentionHead(CODEC_CONFIG)
    latents, target_offsets = torch.randn(2, 200, CODEC_CONFIG.latent_dim)
    [taps] = offset_head.sample_taps(chips, 0, 200)
    offset_head.fit_linear_filter(latents, target_offsets, taps)
    attention_head.fit_linear_filter(latents, target_offsets, taps)

    rvq_embeddings = torch.randn(1, 3, CODEC_CONFIG.latent_dim, 20)
    expected = offset_head.compute_offset(chips, 5, 20)
    assert expected.any()
    torch.testing.assert_close(attention_head.compute_offset(chips, 5, 20, rvq_embeddings), expected)


@pytest.mark.parametrize("backend", ["mimi", "mimi-rvq"])
def test_bundled_head_was_fitted_against_bundled_chip_estimator(backend):
    config = read_config(BUNDLED_CHECKPOINTS_DIRECTORY / backend)
    assert config["chip_estimator_fingerprint"] == compute_fingerprint(WaveformModel.load().chip_estimator)
