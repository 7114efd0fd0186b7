"""A new kind of backend needs its own classes and one registry row, and nothing else."""

import json
import zlib

import pytest
import soundfile
import torch
from support.audio import KEY, SAMPLE_RATE

from latentmark import Detection, Watermarker
from latentmark.backends.base import Backend, BackendSpec
from latentmark.backends.registry import BACKENDS, register_backend
from latentmark.checkpoint import save_checkpoint
from latentmark.detection.base import Detector
from latentmark.embedding.base import BlockEmbedder
from latentmark.keys import encode_key

LSB = 2.0**-15
BITS = 16


class HeaderEmbedder(BlockEmbedder):
    """Overwrites the first two samples with the key's checksum and the message."""

    def __init__(self, headers):
        self._headers = headers

    def push(self, samples):
        samples = samples.clone()
        if self._headers is not None:
            samples[..., :2] = self._headers[:, None]
            self._headers = None
        return samples

    def flush(self, samples):
        return self.push(samples)


class HeaderDetector(Detector):
    def __init__(self, key_checksums):
        self._key_checksums = key_checksums

    def process_track(self, blocks, sample_rate):
        self._checksum, self._message = (torch.cat(list(blocks), dim=1)[0, :2] / LSB).round().long().tolist()

    def get_detection(self, duration_seconds):
        for key_name, checksum in self._key_checksums.items():
            if checksum == self._checksum:
                return Detection(True, LSB, self._message, self._message, BITS, key_name, ())
        return Detection(False, 1.0, None, 0, BITS, None, ())


class ToyBackend(Backend):
    keyed = True
    payload_bit_counts = (BITS,)
    default_false_positive_rate = 0.001
    supports_streaming = True

    @classmethod
    def expand_key(cls, key):
        return zlib.crc32(encode_key(key)) % 2**15

    def encode_messages(self, messages, bits, spreading_codes):
        return LSB * torch.tensor([[spreading_codes, message] for message in messages])

    def create_embedder(self, patterns, options):
        return HeaderEmbedder(patterns)

    def create_detector(self, spreading_codes, false_positive_rate):
        return HeaderDetector(spreading_codes)

    def save(self, output_directory, options):
        save_checkpoint(output_directory, torch.nn.Identity(), {"backend": "toy", "model": {}, "options": options})


@pytest.fixture(autouse=True)
def toy_backend():
    register_backend(BackendSpec("toy", ToyBackend, "a header in the first two samples"))
    yield
    del BACKENDS["toy"]


def test_sdk_embeds_and_detects(speech):
    watermarker = Watermarker("toy", key=KEY, device="cpu")
    watermarked = watermarker.embed(speech, SAMPLE_RATE, message=1234)
    assert watermarker.detect(watermarked, SAMPLE_RATE).message == 1234
    assert not watermarker.with_key("another").detect(watermarked, SAMPLE_RATE).detected
    assert watermarker.detect(watermarked, SAMPLE_RATE, keys={"old": "another", "new": KEY}).key_name == "new"
    batch = watermarker.embed_batch([speech, speech[:9000]], SAMPLE_RATE, messages=[1, 2])
    assert [detection.message for detection in watermarker.detect_batch(batch, SAMPLE_RATE)] == [1, 2]
    assert (watermarker.stream(SAMPLE_RATE, message=1234).push(speech) == watermarked).all()


def test_checkpoint_resolves_to_the_backend(tmp_path):
    Watermarker("toy", key=KEY, strength=2).save_pretrained(tmp_path)
    restored = Watermarker.from_pretrained(tmp_path, key=KEY)
    assert isinstance(restored.implementation, ToyBackend)
    assert restored.strength == 2


def test_cli_embeds_detects_and_lists_it(run_cli, speech, tmp_path):
    source = tmp_path / "in.wav"
    target = tmp_path / "out.flac"
    soundfile.write(source, speech, SAMPLE_RATE)
    options = ["--backend", "toy", "--public-key"]
    assert run_cli("embed", source, target, "--message", 1234, *options).status == 0
    assert json.loads(run_cli("detect", target, "--json", *options).stdout)["message"] == 1234
    assert run_cli("detect", source, *options).status == 1
    assert "a header in the first two samples" in run_cli("embed", "--help").stdout
