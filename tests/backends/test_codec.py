"""The keyed codec backends, from loading a codec to a detected message: on miniature codecs and on the real ones."""

import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.audio import KEY, SAMPLE_RATE, load_speech
from support.environment import MINIATURES_DIRECTORY, skip_or_fail

from latentmark import LatentmarkError, Watermarker, WeakMarkWarning
from latentmark.audio.metrics import compute_si_snr
from latentmark.codecs import CODECS
from latentmark.codecs.loading import DownloadError

pytestmark = pytest.mark.slow

MINIATURE_ENCODEC = "encodec miniature"
MINIATURE_SPEECHTOKENIZER = "speechtokenizer miniature"
MINIATURE_BACKENDS = [MINIATURE_ENCODEC, MINIATURE_SPEECHTOKENIZER]
ALL_BACKENDS = [*MINIATURE_BACKENDS, "mimi", "mimi-rvq", "encodec", "speechtokenizer"]
OFFSET_BACKENDS = [MINIATURE_ENCODEC, "mimi", "encodec"]


@cache
def load_watermarker(name):
    backend, _, miniature = name.partition(" ")
    watermarker = Watermarker(
        backend, key=KEY, codec=MINIATURES_DIRECTORY / backend if miniature else None, device="cpu"
    )
    watermarker.load_embedder()
    return watermarker


@pytest.fixture
def codec_watermarker(request):
    try:
        return load_watermarker(request.param)
    except DownloadError as error:
        if "mimi" in request.param:
            skip_or_fail(str(error))
        pytest.skip(str(error))


def parametrize_backends(names):
    return pytest.mark.parametrize("codec_watermarker", names, indirect=True)


def encode_speech(watermarker, seconds=5):
    """Return codes of shape (8, num_frames)."""
    audio = torch.from_numpy(load_speech(watermarker.codec_sample_rate, seconds))[None]
    return watermarker.codec.encode(watermarker.codec.pad_to_frames(audio), 8).codes[0]


@parametrize_backends(ALL_BACKENDS)
def test_waveform_backend_detects_codec_watermark(codec_watermarker, watermarker, speech):
    watermarked = codec_watermarker.embed(speech, SAMPLE_RATE, message=0xBEEF)
    reconstruction = codec_watermarker.reconstruct(speech, SAMPLE_RATE)
    assert watermarked.shape == speech.shape
    assert watermarked.dtype == speech.dtype
    assert watermarker.detect(watermarked, SAMPLE_RATE).message == 0xBEEF
    assert not watermarker.detect(reconstruction, SAMPLE_RATE).detected
    assert compute_si_snr(torch.tensor(reconstruction), torch.tensor(watermarked)) > 12
    assert watermarked.std() == pytest.approx(speech.std(), rel=0.05)


@parametrize_backends(ALL_BACKENDS)
def test_embed_codes_decodes_once(codec_watermarker, watermarker, monkeypatch):
    codec = codec_watermarker.codec
    codes = encode_speech(codec_watermarker)
    decode = codec.decode
    decode_calls = []
    with monkeypatch.context() as patch:
        patch.setattr(type(codec), "decode", lambda _, latents: decode_calls.append(None) or decode(latents))
        audio = codec_watermarker.embed_codes(codes, message=77)
    assert len(decode_calls) == 1
    assert audio.shape == (codes.shape[1] * codec.hop_length,)
    assert audio.dtype == torch.float32
    assert watermarker.detect(audio, codec_watermarker.codec_sample_rate).message == 77
    batch = codec_watermarker.embed_codes(codes[None].numpy().astype(np.int16), message=77)
    np.testing.assert_allclose(batch, audio[None, None], atol=1e-5)


@pytest.mark.parametrize(("num_codebooks", "batch_size"), [(8, 1), (3, 1), (8, 2), (16, 3), (8, 17)])
def test_embed_codes_rejects_speechtokenizer_layout_with_transpose(num_codebooks, batch_size):
    codec_watermarker = load_watermarker(MINIATURE_SPEECHTOKENIZER)
    audio = torch.from_numpy(load_speech(codec_watermarker.codec_sample_rate, 1)).expand(batch_size, 1, -1)
    native_codes = codec_watermarker.codec.model.encode(audio, n_q=num_codebooks)
    with pytest.raises(LatentmarkError, match=r"transpose\(0, 1\)"):
        codec_watermarker.embed_codes(native_codes, message=1)


def test_embed_codes_accepts_transposed_speechtokenizer_codes(watermarker):
    codec_watermarker = load_watermarker(MINIATURE_SPEECHTOKENIZER)
    sample_rate = codec_watermarker.codec_sample_rate
    native_codes = codec_watermarker.codec.model.encode(torch.from_numpy(load_speech(sample_rate, 5))[None, None])
    audio = codec_watermarker.embed_codes(native_codes.transpose(0, 1), message=77)
    assert watermarker.detect(audio, sample_rate).message == 77


@parametrize_backends(OFFSET_BACKENDS)
def test_mark_latents_frame_by_frame_equals_one_call(codec_watermarker, watermarker):
    codec = codec_watermarker.codec
    latents = codec.dequantize(encode_speech(codec_watermarker)[None])
    expected = codec_watermarker.mark_latents(latents, message=5)
    assert watermarker.detect(codec.decode(expected), codec.sample_rate).message == 5
    frames = [
        codec_watermarker.mark_latents(latents[..., index : index + 1], message=5, start_frame=index)
        for index in range(60)
    ]
    torch.testing.assert_close(torch.cat(frames, 2), expected[..., :60])
    assert codec_watermarker.mark_latents(latents.bfloat16(), message=5).dtype == torch.bfloat16
    np.testing.assert_allclose(codec_watermarker.mark_latents(latents.numpy(), message=5), expected, atol=1e-5)


@given(st.integers(0, 10**12), st.integers(1, 700))
def test_offset_is_periodic_at_any_start_frame(start_frame, num_frames):
    codec_watermarker = load_watermarker(MINIATURE_ENCODEC)
    period_frames = 450  # 1.8 s at 250 frames a second
    latents = torch.zeros(1, codec_watermarker.codec.latent_dim, num_frames)
    torch.testing.assert_close(
        codec_watermarker.mark_latents(latents, message=1, start_frame=start_frame),
        codec_watermarker.mark_latents(latents, message=1, start_frame=start_frame % period_frames),
    )


@parametrize_backends([*MINIATURE_BACKENDS, "mimi"])
def test_embed_preserves_level_offset_silence_and_high_band(codec_watermarker, watermarker):
    sample_rate = 48_000
    voice = load_speech(sample_rate, 4)
    high_tone = (0.01 * np.sin(2 * np.pi * 17_000 * np.arange(len(voice)) / sample_rate)).astype(np.float32)
    silence = np.zeros(sample_rate)
    audio = np.stack([np.r_[voice + high_tone + 0.05, silence], np.r_[silence, voice / 30]], axis=1)
    pcm = (audio * 32767).astype(np.int16)
    watermarked = codec_watermarker.embed(pcm, sample_rate, message=3)
    assert watermarked.shape == pcm.shape
    assert watermarked.dtype == pcm.dtype
    np.testing.assert_allclose(watermarked.std(0), pcm.std(0), rtol=0.1)
    assert watermarked[:, 0].mean() == pytest.approx(pcm[:, 0].mean(), rel=0.05)
    assert not watermarked[-sample_rate:, 0].any()
    assert not watermarked[:sample_rate, 1].any()

    def measure_norm_above_13_khz(waveform):
        first_bin = 13_000 * len(waveform) // sample_rate
        return np.linalg.norm(np.fft.rfft(waveform * np.hanning(len(waveform)))[first_bin:])

    perturbation = watermarked.astype(float) - pcm
    assert measure_norm_above_13_khz(perturbation[:, 0]) < 0.02 * measure_norm_above_13_khz(pcm[:, 0])
    assert watermarker.detect(watermarked, sample_rate).message == 3


@parametrize_backends(MINIATURE_BACKENDS)
def test_long_audio_gives_one_segment_and_file_equals_array(codec_watermarker, watermarker, tmp_path):
    audio = load_speech(SAMPLE_RATE, 59)
    watermarked = codec_watermarker.embed(audio, SAMPLE_RATE, message=9)
    [segment] = watermarker.detect(watermarked, SAMPLE_RATE).segments
    assert segment.message == 9
    assert segment.start < 1
    assert segment.end > 58
    soundfile.write(tmp_path / "in.wav", audio, SAMPLE_RATE, "FLOAT")
    codec_watermarker.embed_file(tmp_path / "in.wav", tmp_path / "out.wav", message=9)
    np.testing.assert_allclose(soundfile.read(tmp_path / "out.wav")[0], watermarked, atol=1e-5)


def test_chunks_of_opposite_polarity_are_crossfaded(monkeypatch):
    """A codec may render a chunk in another phase. Here every other chunk is inverted."""
    codec_watermarker = load_watermarker(MINIATURE_ENCODEC)
    polarities = iter([1, -1, 1])

    def decode_tone(codec, latents):
        phases = torch.arange(latents.shape[2] * codec.hop_length) * (torch.pi / 120)
        return next(polarities) * 0.1 * torch.cos(phases)[None]

    monkeypatch.setattr(type(codec_watermarker.codec), "decode", decode_tone)
    tone = (0.1 * np.cos(np.arange(50 * 24_000) * np.pi / 120)).astype(np.float32)
    reconstruction = codec_watermarker.reconstruct(tone, 24_000)
    assert np.abs(np.diff(reconstruction)).max() < 1.2 * np.abs(np.diff(tone)).max()


@parametrize_backends(MINIATURE_BACKENDS)
def test_clipped_input_stays_within_full_scale(codec_watermarker, speech):
    assert np.abs(codec_watermarker.embed(np.clip(8 * speech, -1, 1), SAMPLE_RATE, message=1)).max() <= 1


@parametrize_backends(MINIATURE_BACKENDS)
@pytest.mark.parametrize(("num_samples", "gain"), [(3 * SAMPLE_RATE, 0), (1, 1), (50, 1)])
def test_silent_or_short_input_warns(codec_watermarker, speech, num_samples, gain):
    audio = gain * speech[9000 : 9000 + num_samples]
    with pytest.warns(WeakMarkWarning):
        watermarked = codec_watermarker.embed(audio, SAMPLE_RATE, message=1)
    assert watermarked.shape == audio.shape
    assert watermarked.any() == audio.any()


@parametrize_backends(MINIATURE_BACKENDS)
def test_embed_batch_equals_embed(codec_watermarker, speech):
    clips = [speech[: 2 * SAMPLE_RATE], speech[SAMPLE_RATE:]]
    for clip, watermarked in zip(
        clips, codec_watermarker.embed_batch(clips, SAMPLE_RATE, messages=[1, 1]), strict=True
    ):
        np.testing.assert_array_equal(watermarked, codec_watermarker.embed(clip, SAMPLE_RATE, message=1))


@parametrize_backends(MINIATURE_BACKENDS)
@pytest.mark.parametrize("method", ["checkpoint", "pickle", "pickle before loading"])
def test_copy_embeds_the_same_samples(codec_watermarker, speech, tmp_path, method):
    codec_directory = MINIATURES_DIRECTORY / codec_watermarker.backend
    if method == "checkpoint":
        codec_watermarker.save_pretrained(tmp_path)
        restored = Watermarker.from_pretrained(tmp_path, key=KEY, codec=codec_directory, device="cpu")
    elif method == "pickle":
        restored = pickle.loads(pickle.dumps(codec_watermarker))
    else:
        unloaded = Watermarker(codec_watermarker.backend, key=KEY, codec=codec_directory, device="cpu")
        restored = pickle.loads(pickle.dumps(unloaded))
    expected = codec_watermarker.embed(speech, SAMPLE_RATE, message=1)
    np.testing.assert_array_equal(restored.embed(speech, SAMPLE_RATE, message=1), expected)


def test_concurrent_first_embeddings_load_the_codec_once(speech, monkeypatch):
    expected = load_watermarker(MINIATURE_ENCODEC).embed(speech, SAMPLE_RATE, message=1)
    codec_class = CODECS["encodec"]
    loads = []
    monkeypatch.setitem(CODECS, "encodec", lambda *arguments: loads.append(None) or codec_class(*arguments))
    unloaded = Watermarker("encodec", key=KEY, codec=MINIATURES_DIRECTORY / "encodec", device="cpu")
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(lambda _: unloaded.embed(speech, SAMPLE_RATE, message=1), range(3)))
    assert len(loads) == 1
    for output in outputs:
        np.testing.assert_allclose(output, expected, atol=1e-5)


def test_relative_codec_directory_survives_chdir(tmp_path, monkeypatch):
    shutil.copytree(MINIATURES_DIRECTORY / "encodec", tmp_path / "weights")
    monkeypatch.chdir(tmp_path)
    unloaded = Watermarker("encodec", key=KEY, codec="weights", device="cpu")
    monkeypatch.chdir(tmp_path / "weights")
    assert unloaded.codec.fingerprint == load_watermarker(MINIATURE_ENCODEC).codec.fingerprint


def test_bfloat16_mimi_uses_the_bundled_head(mimi_directory, watermarker, speech, monkeypatch):
    from transformers import MimiModel

    monkeypatch.setattr("latentmark.fitting.cache.fit_head", None)
    model = MimiModel.from_pretrained(mimi_directory, dtype=torch.bfloat16)
    watermarked = Watermarker("mimi", key=KEY, codec=model).embed(speech, SAMPLE_RATE, message=2)
    assert watermarker.detect(watermarked, SAMPLE_RATE).message == 2
    assert model.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("transform", "expected_error"),
    [
        (lambda codes: codes.float(), "integers"),
        (lambda codes: codes.T, r"\(codebooks, frames\)"),
        (lambda codes: codes[:, None], r"transpose\(0, 1\)"),
        (lambda codes: codes[:, :0], "at least one frame"),
        (lambda codes: codes + 100, "special tokens"),
        (lambda codes: codes - 100, "special tokens"),
        (lambda codes: codes[:, :1].expand(-1, 10**7), "limit"),
    ],
)
def test_invalid_codes_raise(transform, expected_error):
    codec_watermarker = load_watermarker(MINIATURE_ENCODEC)
    with pytest.raises(LatentmarkError, match=expected_error):
        codec_watermarker.embed_codes(transform(encode_speech(codec_watermarker, 1)), message=1)


@pytest.mark.parametrize(
    ("name", "call", "expected_error"),
    [
        (MINIATURE_ENCODEC, lambda target, _: target.stream(SAMPLE_RATE, message=1), "only the waveform"),
        (MINIATURE_ENCODEC, lambda target, _: target.embed_codes(encode_speech(target, 1), message=-1), "message"),
        (MINIATURE_ENCODEC, lambda target, latents: target.mark_latents(latents.mT, message=1), "latents must be"),
        (MINIATURE_ENCODEC, lambda target, latents: target.mark_latents(latents.long(), message=1), "floats"),
        (
            MINIATURE_ENCODEC,
            lambda target, latents: target.mark_latents(latents, message=1, start_frame=-1),
            "start_frame",
        ),
        (MINIATURE_SPEECHTOKENIZER, lambda target, latents: target.mark_latents(latents, message=1), "embed_codes"),
    ],
)
def test_invalid_call_raises(name, call, expected_error):
    codec_watermarker = load_watermarker(name)
    with pytest.raises(LatentmarkError, match=expected_error):
        call(codec_watermarker, torch.zeros(1, codec_watermarker.codec.latent_dim, 4))


@parametrize_backends(MINIATURE_BACKENDS)
def test_commands_accept_codec_option(codec_watermarker, run_cli, tmp_path, speech):
    source = tmp_path / "in.wav"
    target = tmp_path / "out.wav"
    soundfile.write(source, speech, SAMPLE_RATE)
    options = ["--backend", codec_watermarker.backend, "--codec", MINIATURES_DIRECTORY / codec_watermarker.backend]
    assert run_cli("embed", source, target, "--message", 6, "--public-key", *options).status == 0
    assert "0x0006" in run_cli("detect", target, "--public-key").stdout
    assert "against the reconstruction" in run_cli("bench", "--data", tmp_path, "--attack", "none", *options).stdout
    assert "time, in plain decodes" in run_cli("bench", "tokens", "--data", tmp_path, *options).stdout
