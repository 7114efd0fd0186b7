"""Every supported array type, dtype and layout goes through `embed` and `detect`, and the rest is rejected."""

import numpy as np
import pytest
import torch
from support.audio import SAMPLE_RATE, load_speech

from latentmark import LatentmarkError

SPEECH = torch.from_numpy(load_speech(SAMPLE_RATE, 3))
PCM_FULL_SCALES = {torch.int16: 2**15, torch.int32: 2**31, torch.int8: 2**7}
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, *PCM_FULL_SCALES]
LAYOUTS = {
    "mono": lambda mono: mono,
    "column": lambda mono: mono[:, None],
    "row": lambda mono: mono[None],
    "time first": lambda mono: torch.stack([mono, mono], 1),
    "channels first": lambda mono: torch.stack([mono, mono, mono]),
    "transposed": lambda mono: torch.stack([mono, mono]).T,
    "strided": lambda mono: mono.repeat_interleave(2)[::2],
    "expanded": lambda mono: mono.expand(2, -1),
    "batch": lambda mono: torch.stack([mono, mono])[None],
}
ARRAY_FORMATS = [
    pytest.param(
        dtype, as_numpy, id=f"{dtype}-numpy={as_numpy}", marks=[] if dtype == torch.int16 else pytest.mark.slow
    )
    for dtype in DTYPES
    for as_numpy in (False, True)
    if not (as_numpy and dtype == torch.bfloat16)
]
INVALID_SAMPLE_RATES = [0, 7999, 192001, 16000.5, "16000", None, float("nan")]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("dtype", "as_numpy"), ARRAY_FORMATS)
def test_embed_preserves_type_shape_and_dtype(watermarker, dtype, as_numpy, layout):
    tensor = LAYOUTS[layout]((SPEECH.double() * PCM_FULL_SCALES.get(dtype, 1)).to(dtype))
    original = tensor.clone()
    audio = tensor.numpy() if as_numpy else tensor
    message = 7001 * list(LAYOUTS).index(layout) + DTYPES.index(dtype)

    watermarked = watermarker.embed(audio, SAMPLE_RATE, message=message)

    assert type(watermarked) is type(audio)
    assert watermarked.shape == audio.shape
    assert watermarked.dtype == audio.dtype
    assert torch.equal(tensor, original)
    assert watermarker.detect(watermarked, SAMPLE_RATE).message == message


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda audio: audio.astype(">f4"), id="big-endian"),
        pytest.param(lambda audio: audio[::-1].copy()[::-1], id="negative stride"),
        pytest.param(lambda audio: np.frombuffer(b"\0" + audio.tobytes(), "f4", offset=1), id="unaligned"),
    ],
)
def test_embed_accepts_memory_that_torch_cannot_share(watermarker, speech, watermarked_speech, convert):
    assert not speech.flags.writeable
    audio = convert(speech)
    watermarked = watermarker.embed(audio, np.int32(SAMPLE_RATE), message=np.uint16(0xBEEF))
    assert watermarked.dtype == audio.dtype
    np.testing.assert_array_equal(watermarked, watermarked_speech)


def test_embed_detaches_tensor_that_requires_grad(watermarker):
    watermarked = watermarker.embed(SPEECH.clone().requires_grad_() * 1, SAMPLE_RATE, message=torch.tensor(3))
    assert not watermarked.requires_grad
    assert not watermarked.is_inference()
    assert watermarker.detect(watermarked.requires_grad_(), SAMPLE_RATE).message == 3


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.uint8])
def test_full_scale_integers_do_not_wrap(watermarker, speech, dtype):
    limits = np.iinfo(dtype)
    audio = np.interp(3 * speech, [-1, 1], [limits.min, limits.max]).round().astype(dtype)
    watermarked = watermarker.embed(audio, SAMPLE_RATE, message=3)
    assert np.abs(watermarked.astype(float) - audio).max() < 0.35 * (limits.max - limits.min)
    assert watermarker.detect(watermarked, SAMPLE_RATE).message == 3


def test_float16_does_not_overflow(watermarker):
    audio = (3 * SPEECH).clamp(-1, 1).mul(torch.finfo(torch.float16).max).half()
    assert watermarker.embed(audio, SAMPLE_RATE, message=3).isfinite().all()


@pytest.mark.parametrize("peak", [300, 30, 8])
def test_watermark_survives_quantization_of_quiet_integers(watermarker, speech, peak):
    audio = (speech * peak / np.abs(speech).max()).round().astype(np.int16)
    assert watermarker.detect(watermarker.embed(audio, SAMPLE_RATE, message=3), SAMPLE_RATE).message == 3


def test_embed_processes_batch_rows_independently(watermarker):
    batch = torch.stack([SPEECH, SPEECH.flip(0)])[:, None]
    expected = torch.stack([watermarker.embed(row, SAMPLE_RATE, message=3) for row in batch])
    torch.testing.assert_close(watermarker.embed(batch, SAMPLE_RATE, message=3), expected, atol=1e-5, rtol=0)


def test_detect_rejects_batch_of_several_rows(watermarker):
    with pytest.raises(LatentmarkError, match="detect_batch"):
        watermarker.detect(SPEECH.expand(2, 1, -1), SAMPLE_RATE)


@pytest.mark.parametrize(
    ("audio", "sample_rate", "expected_error"),
    [
        (np.array([0.1, np.nan]), SAMPLE_RATE, "NaN"),
        (torch.tensor([float("inf")]), SAMPLE_RATE, "infinite"),
        (np.array([0.1, -1e10]), SAMPLE_RATE, "magnitude 1e.10; the limit"),
        (np.zeros(0), SAMPLE_RATE, "empty"),
        (np.zeros((2, 0)), SAMPLE_RATE, "empty"),
        (np.zeros((1, 1, 1, 99)), SAMPLE_RATE, r"\(time,\)"),
        (np.array(0.5), SAMPLE_RATE, r"\(time,\)"),
        (np.zeros((40, 999)), SAMPLE_RATE, "40 channels"),
        (np.zeros(99, np.int64), SAMPLE_RATE, "int64"),
        (np.zeros(99, complex), SAMPLE_RATE, "complex"),
        (np.array(["a"]), SAMPLE_RATE, "float32"),
        ([0.1, 0.2], SAMPLE_RATE, "list"),
        ("a.wav", SAMPLE_RATE, "str"),
        (torch.zeros(1).expand(25 * 3600 * 8000), 8000, "hours"),
        pytest.param(np.broadcast_to(np.float32(0), 25 * 3600 * 8000), 8000, "hours", marks=pytest.mark.slow),
        *((np.zeros(99), sample_rate, "sample rate") for sample_rate in INVALID_SAMPLE_RATES),
    ],
)
def test_invalid_audio_raises(watermarker, audio, sample_rate, expected_error):
    with pytest.raises(LatentmarkError, match=expected_error):
        watermarker.embed(audio, sample_rate, message=1)
    with pytest.raises(LatentmarkError, match=expected_error):
        watermarker.detect(audio, sample_rate)
