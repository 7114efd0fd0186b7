"""EnCodec and SpeechTokenizer, on their miniatures."""

import copy
import pickle
import sys
from types import ModuleType

import pytest
import torch
import transformers
from support.audio import load_speech
from support.environment import MINIATURES_DIRECTORY

from latentmark import samples
from latentmark.audio.metrics import compute_si_snr
from latentmark.audio.resample import resample
from latentmark.codecs import CODECS, Encodec, SpeechTokenizer
from latentmark.codecs._speechtokenizer import SpeechTokenizer as SpeechTokenizerModel
from latentmark.codecs.config import CodecConfig

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
CODEC_NAMES = ["encodec", "speechtokenizer"]


def load_audio(codec):
    return codec.pad_to_frames(torch.from_numpy(load_speech(codec.sample_rate, 1))[None])


def load_library_model(name):
    if name == "encodec":
        return transformers.EncodecModel.from_pretrained(MINIATURES_DIRECTORY / name, dtype=torch.float32)
    directory = MINIATURES_DIRECTORY / name / "speechtokenizer_hubert_avg"
    return SpeechTokenizerModel.load_from_checkpoint(directory / "config.json", directory / "SpeechTokenizer.pt")


def convert_to_transformers_key(key):
    """Translate a state dict key of the `encodec` package."""
    key = key.replace(".model.", ".layers.").replace("conv.conv.", "conv.").replace("convtr.convtr.", "conv.")
    return key.replace(".vq.", ".").replace("._codebook", ".codebook")


@pytest.fixture(scope="module", params=CODEC_NAMES)
def codec(request):
    return pickle.loads(pickle.dumps(CODECS[request.param](MINIATURES_DIRECTORY / request.param, CPU)))


def test_encoding_has_documented_shapes(codec):
    audio = load_audio(codec)
    num_frames = audio.shape[1] // codec.hop_length
    latents, codes = codec.encode(audio, codec.num_codebooks)
    assert latents.shape == (1, codec.latent_dim, num_frames)
    assert codes.shape == (1, codec.num_codebooks, num_frames)
    assert codec.get_rvq_embeddings(codes).shape == (1, codec.num_codebooks, codec.latent_dim, num_frames)


def test_more_codebooks_improve_round_trip(codec):
    audio = resample(*samples.speech(samples.CHECKING), codec.sample_rate)[:, : 6 * codec.sample_rate]
    si_snr_with_one = compute_si_snr(audio, codec.round_trip(audio, 1))
    si_snr_with_all = compute_si_snr(audio, codec.round_trip(audio, codec.num_codebooks))
    assert si_snr_with_all > si_snr_with_one
    assert si_snr_with_all > 5


def test_decode_is_differentiable(codec):
    latents = codec.encode(load_audio(codec)).latents.requires_grad_()
    codec.decode(latents).square().sum().backward()
    assert latents.grad.any()


@pytest.mark.parametrize("name", CODEC_NAMES)
def test_callers_model_is_not_modified(name):
    model = load_library_model(name).train()
    original_state = copy.deepcopy(model.state_dict())

    codec = CODECS[name](model, CPU)
    codec.round_trip(load_audio(codec), codec.num_codebooks)

    assert all(module.training for module in model.modules())
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), original_state, rtol=0, atol=0)


@pytest.mark.parametrize("name", CODEC_NAMES)
def test_loaded_model_and_directory_have_same_fingerprint(name):
    from_model = CODECS[name](load_library_model(name), CPU)
    from_directory = CODECS[name](str(MINIATURES_DIRECTORY / name), CPU)
    assert from_model.fingerprint == from_directory.fingerprint


@torch.no_grad()
def test_encodec_matches_library():
    model = load_library_model("encodec").eval()
    codec = Encodec(model, CPU)
    audio = load_audio(codec)
    expected = model(audio[:, None], bandwidth=model.config.target_bandwidths[-1]).audio_values[:, 0]
    assert compute_si_snr(expected, codec.round_trip(audio, codec.num_codebooks)) > 40


@torch.no_grad()
def test_speechtokenizer_matches_library():
    model = load_library_model("speechtokenizer").eval()
    codec = SpeechTokenizer(model, CPU)
    audio = load_audio(codec)
    library_codes = model.encode(audio[:, None])
    assert (codec.encode(audio, codec.num_codebooks).codes == library_codes.transpose(0, 1)).float().mean() > 0.99
    assert compute_si_snr(model.decode(library_codes)[:, 0], codec.round_trip(audio, codec.num_codebooks)) > 40


def test_encodec_package_model_is_equivalent_to_transformers_model(monkeypatch):
    with monkeypatch.context() as patch:
        # The package imports torchaudio only for file I/O, and torchaudio loads only beside its own version of torch.
        patch.setitem(sys.modules, "torchaudio", ModuleType("torchaudio"))
        from encodec import EncodecModel

    package_model = EncodecModel.encodec_model_24khz(pretrained=False)
    for layer in package_model.quantizer.vq.layers:
        layer._codebook.embed.normal_(0, 0.05)
        layer._codebook.inited.fill_(1)
    transformers_model = transformers.EncodecModel(transformers.EncodecConfig())
    transformers_model.load_state_dict(
        {convert_to_transformers_key(key): value for key, value in package_model.state_dict().items()}
    )

    package_codec = Encodec(package_model, CPU)
    transformers_codec = Encodec(transformers_model, CPU)

    assert package_codec.fingerprint == transformers_codec.fingerprint
    assert package_codec.config == transformers_codec.config == CodecConfig(24_000, 320, 128, 32)
    audio = load_audio(package_codec)
    torch.testing.assert_close(
        package_codec.round_trip(audio, 8), transformers_codec.round_trip(audio, 8), atol=1e-4, rtol=0
    )
    assert hasattr(package_model.encoder.model[0].conv.conv, "weight_g"), "the caller's weight norm was removed"
