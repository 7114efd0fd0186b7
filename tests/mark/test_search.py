import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.soft_chips import convert_to_soft_bands, detect_soft_chips

from latentmark.evaluation.benchmarks.message_errors import count_message_errors, simulate_soft_chips
from latentmark.mark.code import PAYLOAD_BIT_COUNTS
from latentmark.mark.grid import FRAMES_PER_SLOT, NUM_CHIP_BANDS, NUM_SOFT_BANDS, PERIOD_FRAMES
from latentmark.mark.search import (
    BONFERRONI_WEIGHT_BY_BITS,
    MAIN_WINDOW_BONFERRONI_WEIGHT,
    SHORT_WINDOW_BONFERRONI_WEIGHT,
    SHORT_WINDOW_FRAMES,
    WARPED_WINDOW_BONFERRONI_WEIGHT,
)
from latentmark.mark.significance import bound_suffix_log_p_values
from latentmark.mark.sync import OFFSET_WEIGHT_GROUPS, SpreadingCodeSet


@given(
    st.binary(min_size=1, max_size=40),
    st.sampled_from(PAYLOAD_BIT_COUNTS),
    st.integers(0, 2**64 - 1),
    st.integers(0, 2**32),
)
def test_any_message_is_decoded_at_any_offset(key, bits, message, seed):
    message %= 2**bits
    code_set = SpreadingCodeSet(key)
    soft_chips = simulate_soft_chips(code_set.codes[bits].chips(message), 300, 17, np.random.default_rng(seed))
    detection = detect_soft_chips(soft_chips, code_set=code_set)
    assert detection.message == message
    assert detection.bits == bits
    assert [segment.message for segment in detection.segments] == [message]


@pytest.mark.parametrize(
    "weights",
    [
        [
            MAIN_WINDOW_BONFERRONI_WEIGHT,
            SHORT_WINDOW_BONFERRONI_WEIGHT * len(SHORT_WINDOW_FRAMES),
            WARPED_WINDOW_BONFERRONI_WEIGHT,
        ],
        [weight for weight, _ in OFFSET_WEIGHT_GROUPS],
        BONFERRONI_WEIGHT_BY_BITS.values(),
    ],
    ids=["windows", "offsets", "payload sizes"],
)
def test_bonferroni_weights_sum_to_at_most_one(weights):
    assert sum(weights) <= 1 + 1e-12


def test_offset_weight_groups_cover_one_period():
    assert sum(count for _, count in OFFSET_WEIGHT_GROUPS) == PERIOD_FRAMES


@pytest.mark.parametrize(("delay_frames", "offset_weight"), [(0, 0.35), (9, 0.15 / 14), (100, 0.5 / 165)])
def test_p_value_includes_bonferroni_correction(delay_frames, offset_weight):
    code_set = SpreadingCodeSet(b"k")
    chips = code_set.codes[16].chips(7)
    frames = torch.randn(PERIOD_FRAMES, NUM_CHIP_BANDS, generator=torch.Generator().manual_seed(0))
    slot_centers = frames[::FRAMES_PER_SLOT]
    slot_centers += 0.4 * chips
    products = (slot_centers * chips / slot_centers.norm()).view(1, 1, -1).numpy()
    uncorrected_p_value = np.exp(bound_suffix_log_p_values(products, 1)).item()
    weight = offset_weight * MAIN_WINDOW_BONFERRONI_WEIGHT * BONFERRONI_WEIGHT_BY_BITS[16]

    detection = detect_soft_chips(convert_to_soft_bands(frames.roll(delay_frames, 0)), code_set=code_set)
    assert detection.p_value == pytest.approx(uncorrected_p_value * 2**16 / weight, rel=0.01, abs=0)


@pytest.mark.slow
@pytest.mark.parametrize("loop_frames", [3, 30, PERIOD_FRAMES, 1800])
def test_p_value_is_bound_for_looped_soft_chips(loop_frames):
    rng = np.random.default_rng(loop_frames)
    loop = torch.from_numpy(rng.standard_normal((loop_frames, NUM_SOFT_BANDS), np.float32))
    soft_chips = loop.repeat(1800 // loop_frames, 1)[:720]
    detections = [detect_soft_chips(soft_chips, code_set=SpreadingCodeSet(rng.bytes(16))) for _ in range(60)]
    p_values = np.array([detection.p_value for detection in detections])
    assert (p_values < 0.1).mean() <= 0.1
    assert p_values.min() > 1e-4


@pytest.mark.parametrize("bits", PAYLOAD_BIT_COUNTS)
def test_watermark_without_last_byte_and_checks_is_detected_without_message(bits):
    code_set = SpreadingCodeSet(b"k")
    code = code_set.codes[bits]
    chips = code.chips(2**bits - 3) * torch.from_numpy(code.section_indices < code.num_bytes)
    detection = detect_soft_chips(simulate_soft_chips(chips, 600, 26, np.random.default_rng(bits)), code_set=code_set)
    assert detection.detected
    assert detection.message is None


@pytest.mark.slow
def test_no_wrong_message_near_detection_threshold():
    counts_by_bits = count_message_errors(240, np.random.default_rng(0)).metrics["bits"].values()
    assert all(0 < counts["message right"] < counts["trials"] for counts in counts_by_bits)
    assert sum(counts["message wrong"] for counts in counts_by_bits) == 0
