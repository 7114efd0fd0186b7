import time

import pytest

from latentmark.app import service
from latentmark.backends.base import BackendSpec
from latentmark.backends.registry import BACKENDS
from latentmark.backends.waveform import WaveformBackend


@pytest.fixture
def custom_backend(monkeypatch):
    """Register the keyed backend "custom", and return its class. It counts its instances, and is slow to construct."""

    class CustomBackend(WaveformBackend):
        payload_bit_counts = (32,)
        instance_count = 0

        def __init__(self, spec, options):
            CustomBackend.instance_count += 1
            time.sleep(0.05)
            super().__init__(spec, options)

    monkeypatch.setitem(BACKENDS, "custom", BackendSpec("custom", CustomBackend, "a backend for tests"))
    yield CustomBackend
    service._load_shared_watermarker.cache_clear()
