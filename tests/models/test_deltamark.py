import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from latentmark.codecs.config import CodecConfig
from latentmark.models.deltamark import DeltaMark, DeltaMarkConfig

LATENT_DIM = 8
FRAMES_PER_PERIOD = 225  # 3 s at 75 frames per second


@given(num_periods=st.integers(0, 10**9), frame_in_period=st.integers(1, 40))
def test_offset_is_periodic_linear_interpolation_of_knots(num_periods, frame_in_period):
    torch.manual_seed(0)
    model = DeltaMark(
        DeltaMarkConfig(mlp_width=8, stage_widths=[4], stage_strides=[4]), CodecConfig(24_000, 320, LATENT_DIM, 4)
    )
    model.latent_pca.components.copy_(torch.eye(LATENT_DIM))
    bits = torch.ones(1, 16)
    knots = model.mlp(bits).view(1, 64, LATENT_DIM).mT
    period = 0.3 * F.interpolate(knots / knots.square().mean().sqrt(), FRAMES_PER_PERIOD, mode="linear")

    start_frame = num_periods * FRAMES_PER_PERIOD + frame_in_period
    offset = model.compute_offset(bits, start_frame, FRAMES_PER_PERIOD - frame_in_period)

    torch.testing.assert_close(offset, period[..., frame_in_period:], atol=1e-4, rtol=0)
