"""The bundled DeltaMark and NeuMark checkpoints, through the same interface as the keyed backends."""

import json
import pickle

import numpy as np
import pytest
import soundfile
import torch
from support.audio import KEY, SAMPLE_RATE, apply_attack, load_speech

from latentmark import LatentmarkError, Watermarker
from latentmark.checkpoint import BUNDLED_CHECKPOINTS_DIRECTORY

CHECKPOINT_NAMES = ["deltamark-mimi", "neumark-mimi"]
SECRET = "hunter2"


@pytest.fixture(scope="module", params=CHECKPOINT_NAMES)
def keyless_watermarker(request, mimi_directory):
    return Watermarker.from_pretrained(request.param, device="cpu")


@pytest.fixture(scope="module")
def clip():
    return load_speech(SAMPLE_RATE, 4)


@pytest.fixture(scope="module")
def watermarked_clip(keyless_watermarker, clip):
    return keyless_watermarker.embed(clip, SAMPLE_RATE, message=0xBEEF)


@pytest.mark.parametrize("name", CHECKPOINT_NAMES)
def test_checkpoint_is_at_most_12_mb(name):
    assert sum(file.stat().st_size for file in (BUNDLED_CHECKPOINTS_DIRECTORY / name).iterdir()) <= 12e6


@pytest.mark.parametrize("attack", ["none", "mp3:64", "gain:-30", "crop:0.437", "mimi:32"])
def test_message_is_detected_after_attack(keyless_watermarker, watermarked_clip, attack):
    detection = keyless_watermarker.detect(apply_attack(watermarked_clip, attack), SAMPLE_RATE)
    assert detection.detected
    assert detection.best_guess == 0xBEEF
    assert detection.bits == 16
    assert detection.key_name is None
    assert [segment.message for segment in detection.segments] == [detection.message]
    # On this voice at 16 kHz, DeltaMark has too little confidence in one bit of 0xBEEF to return the message.
    if keyless_watermarker.backend != "deltamark" or attack not in ("crop:0.437", "mimi:32"):
        assert detection.message == 0xBEEF


def test_deltamark_reads_random_messages_after_crop(clip, mimi_directory):
    watermarker = Watermarker.from_pretrained("deltamark-mimi")
    messages = np.random.default_rng(0).integers(2**16, size=4).tolist()
    cropped = [audio[7000:] for audio in watermarker.embed_batch([clip] * 4, SAMPLE_RATE, messages=messages)]
    assert [detection.message for detection in watermarker.detect_batch(cropped, SAMPLE_RATE)] == messages


@pytest.mark.parametrize("kind", ["speech", "reconstruction", "silence", "tone", "noise", "50 samples"])
def test_unwatermarked_audio_is_not_detected(keyless_watermarker, clip, kind):
    create_audio = {
        "speech": lambda: clip,
        "reconstruction": lambda: keyless_watermarker.reconstruct(clip, SAMPLE_RATE),
        "silence": lambda: np.zeros(3 * SAMPLE_RATE),
        "tone": lambda: np.sin(np.arange(2 * SAMPLE_RATE) / 5),
        "noise": lambda: np.random.default_rng(0).normal(0, 0.05, 3 * SAMPLE_RATE),
        "50 samples": lambda: clip[:50],
    }[kind]
    detection = keyless_watermarker.detect(create_audio(), SAMPLE_RATE)
    assert not detection.detected
    assert detection.message is None
    assert detection.segments == ()
    assert 0.01 < detection.p_value <= 1


def test_stereo_int16_at_44100_hz(keyless_watermarker):
    audio = (load_speech(44_100, 3.3)[:, None] * [12_000, -9000]).astype(np.int16)
    watermarked = keyless_watermarker.embed(audio, 44_100, message=7)
    assert watermarked.shape == audio.shape
    assert watermarked.dtype == audio.dtype
    assert keyless_watermarker.detect(watermarked, 44_100).message == 7


def test_segments_locate_concatenated_watermarks(keyless_watermarker, watermarked_clip, clip):
    second_clip = keyless_watermarker.embed(clip, SAMPLE_RATE, message=0x1234)
    detection = keyless_watermarker.detect(
        np.r_[watermarked_clip, clip, clip[: SAMPLE_RATE // 3], second_clip], SAMPLE_RATE
    )
    segments = [segment for segment in detection.segments if segment.message is not None]
    assert [segment.message for segment in segments] == [0xBEEF, 0x1234]
    tolerance = 0.6 if keyless_watermarker.backend == "neumark" else 2.2  # DeltaMark has one score for a whole window
    boundaries = [seconds for segment in segments for seconds in (segment.start, segment.end)]
    assert boundaries == pytest.approx([0, 4, 8.33, 12.33], abs=tolerance)


@pytest.mark.parametrize("name", CHECKPOINT_NAMES)
@pytest.mark.parametrize("constructor", [Watermarker, Watermarker.from_pretrained])
@pytest.mark.parametrize(
    ("options", "expected_error"), [({"key": SECRET}, "has no key"), ({"bits": 32}, "carries 16 bits")]
)
def test_constructor_rejects_key_and_other_payload_size(name, constructor, options, expected_error):
    with pytest.raises(LatentmarkError, match=expected_error) as error:
        constructor(name, **options)
    assert SECRET not in str(error.value)


@pytest.mark.parametrize(
    ("call", "expected_error"),
    [
        (lambda target, _: target.with_key(SECRET), "has no key"),
        (lambda target, audio: target.detect(audio, SAMPLE_RATE, keys={"a": SECRET}), "has no key"),
        (lambda target, audio: target.detect(audio, SAMPLE_RATE, false_positive_rate=1e-6), "calibrated on"),
        (lambda target, _: target.stream(SAMPLE_RATE, message=1), "only the waveform backend"),
    ],
)
def test_unsupported_call_raises(keyless_watermarker, clip, call, expected_error):
    with pytest.raises(LatentmarkError, match=expected_error) as error:
        call(keyless_watermarker, clip)
    assert SECRET not in str(error.value)


def test_repr_names_the_registered_backend(keyless_watermarker):
    name = f"{keyless_watermarker.backend}-mimi"
    assert repr(keyless_watermarker) == f"Watermarker({name!r}, bits=16, strength=1.0, device='cpu')"


def test_embed_codes_and_mark_latents(keyless_watermarker):
    codec = keyless_watermarker.codec
    codes = codec.encode(codec.pad_to_frames(torch.from_numpy(load_speech(24_000, 4))[None]), 32).codes
    audio = keyless_watermarker.embed_codes(codes[0], message=99)
    assert keyless_watermarker.detect(audio, keyless_watermarker.codec_sample_rate).message == 99
    latents = codec.dequantize(codes)
    if keyless_watermarker.backend == "neumark":
        with pytest.raises(LatentmarkError, match="use embed_codes"):
            keyless_watermarker.mark_latents(latents, message=99)
    else:
        frames = [
            keyless_watermarker.mark_latents(frame, message=99, start_frame=index)
            for index, frame in enumerate(latents.split(1, dim=2))
        ]
        torch.testing.assert_close(codec.decode(torch.cat(frames, 2))[0].clamp(-1, 1), audio, atol=1e-3, rtol=0)


def test_checkpoint_and_pickle_give_the_same_detection(keyless_watermarker, watermarked_clip, tmp_path):
    keyless_watermarker.save_pretrained(tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == {"README.md", "config.json", "model.safetensors"}
    assert (tmp_path / "README.md").read_text().startswith("---\nlibrary_name: latentmark")
    expected = keyless_watermarker.detect(watermarked_clip, SAMPLE_RATE)
    assert Watermarker.from_pretrained(tmp_path, device="cpu").detect(watermarked_clip, SAMPLE_RATE) == expected
    assert pickle.loads(pickle.dumps(keyless_watermarker)).detect(watermarked_clip, SAMPLE_RATE) == expected


def test_cli_ignores_key_variable_and_rejects_key_option(run_cli, clip, tmp_path, monkeypatch, mimi_directory):
    monkeypatch.setenv("LATENTMARK_KEY", KEY)
    source = tmp_path / "in.wav"
    target = tmp_path / "out.flac"
    model_option = ("--model", "deltamark-mimi")
    soundfile.write(source, clip, SAMPLE_RATE)
    assert run_cli("embed", source, target, "--message", "0xBEEF", *model_option).status == 0
    result = run_cli("detect", target, source, "--json", *model_option)
    assert result.status == 1
    assert [json.loads(line)["message"] for line in result.stdout.splitlines()] == [0xBEEF, None]
    result = run_cli("detect", target, "--public-key", *model_option)
    assert result.status == 2
    assert "has no key" in result.stderr


def test_benchmarks_accept_keyless_model(run_cli, speech_directory, tmp_path, mimi_directory):
    def run_benchmark(*arguments):
        report_path = tmp_path / "out.json"
        options = ["--data", speech_directory, "--clips", 1, "--model", "deltamark-mimi", "--json", report_path]
        assert run_cli("bench", *arguments, *options).status == 0
        return json.loads(report_path.read_text())

    assert run_benchmark("--attack", "none")["attacks"]["none"]["message_accuracy"]["value"] == 1
    assert 0.8 < run_benchmark("neumark", "--attack", "none")["attacks"]["none"]["deltamark-mimi"]["det"] < 1
    ratios = [ratio["value"] for ratio in run_benchmark("offsets")["projection_ratios"].values()]
    assert len(ratios) == 4
    assert all(0 < ratio < 1 for ratio in ratios)
