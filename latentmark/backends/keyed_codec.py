"""The keyed codec backends: a head embeds the waveform backend's chips in a codec's latents."""

import os
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from latentmark.backends.base import BackendSpec, LoadOptions
from latentmark.backends.codec import CodecBackend
from latentmark.backends.keyed import KeyedBackend
from latentmark.codecs import CODECS, Codec
from latentmark.embedding.latent import LatentEmbedder
from latentmark.fitting.cache import HeadStore
from latentmark.models.waveform import WaveformModel
from latentmark.utils.filesystem import is_directory
from latentmark.utils.torch_context import inference_context, isolate_model_construction


class KeyedCodecBackend(KeyedBackend, CodecBackend):
    """Detection needs neither the codec nor the head, so both are loaded on the first embedding."""

    def __init__(self, spec: BackendSpec, options: LoadOptions) -> None:
        super().__init__(spec, options)
        self.model = WaveformModel.load().to(self.device)
        self._options = options
        self._lock = threading.RLock()
        self._codec: Codec | None = None
        self._embedder: LatentEmbedder | None = None
        # What the source refers to is fixed now, as the caller may later change its model or its working directory.
        source = options.codec_source
        if isinstance(source, str | os.PathLike):
            if is_directory(source):
                self._options = replace(options, codec_source=Path(source).absolute())
        elif source is not None:
            self._codec = self.codec
            self._options = replace(options, codec_source=None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    @property
    def codec(self) -> Codec:
        with self._lock, inference_context(self.device):
            if self._codec is None:
                codec_class = CODECS[str(self.spec.codec_name)]
                self._codec = codec_class(self._options.codec_source, self.device, self._options.hub_options)
            return self._codec

    def get_head_store(self) -> HeadStore:
        return HeadStore(self.spec.name, self.spec.network_class, self.codec, self.model)

    def load_embedder(self) -> LatentEmbedder:
        with self._lock:
            if self._embedder is None:
                directory = self._options.checkpoint_directory
                with isolate_model_construction(), inference_context(self.device):
                    store = self.get_head_store()
                    self._embedder = store.load(directory) if directory else store.load_or_fit()[0]
            return self._embedder
