"""The public class. It validates its arguments, and delegates to a `Backend`."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from latentmark.audio.buffer import Audio, AudioBuffer, validate_sample_rate
from latentmark.backends.base import BackendSpec, LoadOptions
from latentmark.backends.registry import DEFAULT_BACKEND, get_backend_spec, reject_possible_key, resolve_model
from latentmark.checkpoint import read_config
from latentmark.codecs import Codec
from latentmark.detection.base import DetectorFactory, detect_clips
from latentmark.detection.files import detect_in_file
from latentmark.embedding.base import BlockEmbedder, EmbeddingOptions, embed_clips, warn_unreadable
from latentmark.embedding.files import write_watermarked_file
from latentmark.embedding.readback import StreamReadback
from latentmark.errors import LatentmarkError
from latentmark.media.progress import ProgressCallback
from latentmark.results import Detection
from latentmark.streaming import Stream
from latentmark.utils.hub import HubOptions
from latentmark.utils.torch_context import inference_context, isolate_model_construction, resolve_device
from latentmark.validation import (
    validate_bits,
    validate_clips,
    validate_false_positive_rate,
    validate_iterable,
    validate_message,
    validate_strength,
)

DEFAULT_BITS = 16
DEFAULT_STRENGTH = 1.0


class Watermarker:
    """Embeds and detects the watermarks of one key. It is safe to share between threads, and to pickle.

    Audio is a NumPy array or a tensor, of floats or integer PCM, at 8 to 192 kHz. Its shape is `(time,)`;
    `(time, channels)` or `(channels, time)`, the longer axis being time; or `(batch, channels, time)`.
    The caller's audio is never modified.

    Args:
        backend: How the watermark is embedded. `"waveform"` modifies the audio directly. `"encodec"`,
            `"speechtokenizer"`, `"mimi"` and `"mimi-rvq"` embed it in that codec's latents. They load the codec on
            the first embedding, and fit a head for it if none is bundled or cached.
        key: The secret: see `generate_key` and `PUBLIC_KEY`. A `str` is stripped of surrounding whitespace and
            encoded as UTF-8. `bytes` are used as they are.
        bits: The size of the messages to embed: 16, 32 or 64. Detection finds the size itself.
        strength: Scales the watermark, up to 4. A higher value is more robust and more audible.
        codec: The weights of a codec backend's codec: a Hub id, a directory, or a loaded model, which is copied.
            The default is the publisher's.
        device: Runs the networks. The default is a CUDA GPU where there is one.

    Raises:
        LatentmarkError: An argument is invalid.

    Examples:
        >>> from latentmark import Watermarker, generate_key, samples
        >>> key = generate_key()
        >>> watermarker = Watermarker(key=key)
        >>> audio, sample_rate = samples.speech()
    """

    def __init__(
        self,
        backend: str = DEFAULT_BACKEND,
        *,
        key: str | bytes | None = None,
        bits: int = DEFAULT_BITS,
        strength: float = DEFAULT_STRENGTH,
        codec: object = None,
        device: str | torch.device | None = None,
    ) -> None:
        if key is None:
            reject_possible_key(backend)
        spec = get_backend_spec(backend)
        self._configure(spec, key, bits, strength)
        self._load_backend(spec, LoadOptions(resolve_device(device), codec_source=codec))

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        key: str | bytes | None = None,
        bits: int | None = None,
        strength: float | None = None,
        codec: object = None,
        device: str | torch.device | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Load a checkpoint.

        Args:
            name: A backend's name, a checkpoint directory or a Hugging Face Hub id. A backend's name always means
                the backend: for a directory of the same name, pass `"./waveform"` or a `Path`.
            key: As in the constructor. DeltaMark and NeuMark checkpoints take none.
            bits: The default is the saved value.
            strength: The default is the saved value.
            codec: As in the constructor.
            device: As in the constructor.
            revision: The branch, tag or commit of a Hub id.
            token: The Hub access token, for the checkpoint and the codec.
            cache_dir: The Hub cache directory, for the checkpoint and the codec.

        Raises:
            LatentmarkError: The checkpoint is missing, damaged or from a later release, or an argument is invalid.

        Examples:
            >>> watermarker = Watermarker.from_pretrained("my-checkpoint", key=key)
        """
        if key is None:
            reject_possible_key(name)
        hub_options = HubOptions(token, cache_dir)
        spec, directory = resolve_model(name, revision, hub_options)
        saved_options = read_config(directory)["options"] if directory else {}
        if bits is None:
            bits = saved_options.get("bits", DEFAULT_BITS)
        if strength is None:
            strength = saved_options.get("strength", DEFAULT_STRENGTH)
        watermarker = cls.__new__(cls)
        watermarker._configure(spec, key, bits, strength)
        watermarker._load_backend(spec, LoadOptions(resolve_device(device), directory, codec, hub_options))
        return watermarker

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write the weights, `bits`, `strength` and a model card, but not the key or the codec.

        Args:
            folder: The checkpoint directory. It is created if necessary.

        Raises:
            LatentmarkError: The directory cannot be written, or a codec backend's codec cannot be loaded.

        Examples:
            >>> watermarker.save_pretrained("my-checkpoint")
        """
        self.implementation.save(Path(folder), {"bits": self.bits, "strength": self.strength})

    def with_key(self, key: str | bytes | None, *, bits: int | None = None, strength: float | None = None) -> Self:
        """Return a `Watermarker` for another key, which shares this one's networks.

        Args:
            key: As in the constructor.
            bits: The default is this object's.
            strength: The default is this object's.

        Raises:
            LatentmarkError: An argument is invalid.

        Examples:
            >>> tenant_watermarker = watermarker.with_key(generate_key(), bits=32)
        """
        watermarker = copy.copy(self)
        bits = self.bits if bits is None else bits
        strength = self.strength if strength is None else strength
        watermarker._configure(self.implementation.spec, key, bits, strength)
        return watermarker

    def load_embedder(self) -> None:
        """Load a codec backend's codec and head now, and fit the head if necessary, instead of on the first embedding.

        Raises:
            LatentmarkError: The codec cannot be loaded, or no head passes the acceptance test.

        Examples:
            >>> Watermarker("mimi", key=key).load_embedder()
        """
        self.implementation.load_embedder()

    @property
    def keyed(self) -> bool:
        """False for DeltaMark and NeuMark, whose false-positive rate is calibrated and not bounded."""
        return self.implementation.keyed

    def __repr__(self) -> str:
        constructor = f"Watermarker({self.implementation.spec.name!r}"
        if self._checkpoint_directory:
            constructor = f"Watermarker.from_pretrained({str(self._checkpoint_directory)!r}"
        return f"{constructor}, bits={self.bits}, strength={self.strength}, device='{self.device}')"

    def embed(self, audio: Audio, sample_rate: int, *, message: int) -> Audio:
        """Embed a message in audio.

        Args:
            audio: One clip, or with three axes a batch whose rows all get `message`.
            sample_rate: In Hz.
            message: An integer from 0 to `2**bits - 1`.

        Returns:
            The watermarked audio, with the type, shape, dtype, device and level of `audio`.

        Raises:
            LatentmarkError: An argument is invalid, or the audio is empty, not finite or beyond the limits.

        Warns:
            WeakMarkWarning: `detect` does not return `message` from the result, or from one of its rows.

        Examples:
            >>> watermarked = watermarker.embed(audio, sample_rate, message=0xBEEF)
        """
        sample_rate = validate_sample_rate(sample_rate)
        message = validate_message(message, self.bits)
        with inference_context(self.device):
            clip = AudioBuffer(audio, sample_rate)
            [watermarked], unreadable_indices = self._embed_clips([clip], sample_rate, [message])
        if unreadable_indices:
            warn_unreadable("the watermarked audio")
        return watermarked

    def embed_batch(self, clips: Iterable[Audio], sample_rate: int, *, messages: Iterable[int]) -> list[Audio]:
        """Embed a separate message in each of several clips.

        Args:
            clips: Each as in `embed`. Their lengths, layouts and dtypes may differ.
            sample_rate: In Hz, for all clips.
            messages: One for each clip.

        Returns:
            What `embed` returns for each clip, in order.

        Raises:
            LatentmarkError: As in `embed`, or the numbers of clips and messages differ.

        Warns:
            WeakMarkWarning: As in `embed`, once for each such clip, with its index.

        Examples:
            >>> first, second = watermarker.embed_batch([audio, audio], sample_rate, messages=[1, 2])
        """
        sample_rate = validate_sample_rate(sample_rate)
        messages = [validate_message(message, self.bits) for message in validate_iterable(messages, "messages")]
        with inference_context(self.device):
            buffers = [AudioBuffer(clip, sample_rate) for clip in validate_clips(clips)]
            if len(buffers) != len(messages):
                raise LatentmarkError(f"there are {len(buffers)} clips and {len(messages)} messages")
            outputs, unreadable_indices = self._embed_clips(buffers, sample_rate, messages)
        for index in unreadable_indices:
            warn_unreadable(f"clip {index}")
        return outputs

    def embed_file(
        self,
        source: str | os.PathLike[str],
        target: str | os.PathLike[str],
        *,
        message: int,
        overwrite: bool = False,
        verify: bool = False,
        bitrate: float | None = None,
        progress: ProgressCallback | None = None,
    ) -> None:
        """Watermark a file of any length in constant memory. `target` is written completely or not at all.

        Args:
            source: An audio or video file.
            target: Its extension selects the format.
            message: An integer below `2**bits`.
            overwrite: Replace `target` if it exists. It may then be `source` itself.
            verify: Run `detect_file` on the output, and fail without writing `target` unless it gives `message`.
            bitrate: The bitrate of a lossy format, in kbps. The default follows the source.
            progress: Called periodically with the fraction of the work that is done.

        Raises:
            LatentmarkError: An argument is invalid, `source` cannot be read completely, `target` exists or cannot be
                written, or verification fails.

        Warns:
            WeakMarkWarning: `verify` is False, and `detect_file` does not return `message` from `target`.

        Examples:
            >>> watermarker.embed_file("reply.wav", "watermarked.flac", message=7, verify=True)
        """
        message = validate_message(message, self.bits)
        false_positive_rate = self.implementation.readback_false_positive_rate
        self.load_embedder()
        with inference_context(self.device):
            is_readable = write_watermarked_file(
                lambda sample_rate, quantization_step: self._create_embedder(sample_rate, [message], quantization_step),
                Path(source),
                Path(target),
                message=message,
                bits=self.bits,
                overwrite=overwrite,
                verify=verify,
                bitrate=bitrate,
                detect_file=partial(self.detect_file, false_positive_rate=false_positive_rate),
                progress=progress,
            )
        if not is_readable:
            warn_unreadable(str(target))

    def stream(self, sample_rate: int, *, message: int) -> Stream:
        """Start to watermark audio that arrives in chunks, with at most 120 ms of delay.

        Args:
            sample_rate: In Hz.
            message: An integer from 0 to `2**bits - 1`.

        Raises:
            LatentmarkError: An argument is invalid, or the backend does not support streaming.

        Examples:
            >>> stream = watermarker.stream(16_000, message=7)
            >>> outputs = [*map(stream.push, chunks), stream.flush()]
        """
        if not self.implementation.supports_streaming:
            raise LatentmarkError("only the waveform backend streams audio; mark_latents serves a streaming decoder")
        sample_rate = validate_sample_rate(sample_rate)
        message = validate_message(message, self.bits)
        false_positive_rate = self.implementation.readback_false_positive_rate
        detect = partial(self.detect, sample_rate=sample_rate, false_positive_rate=false_positive_rate)
        readback = StreamReadback(detect, sample_rate, message, self.bits, false_positive_rate)
        return Stream(partial(self._create_embedder, sample_rate, [message]), readback, sample_rate, self.device)

    @property
    def codec(self) -> Codec:
        """A codec backend's own frozen copy of its codec.

        Raises:
            LatentmarkError: The backend uses no codec, or the codec cannot be loaded.
        """
        return self.implementation.require_codec("codec").codec

    @property
    def codec_sample_rate(self) -> int:
        """The sample rate of the audio that `embed_codes` returns.

        Raises:
            LatentmarkError: The backend uses no codec, or the codec cannot be loaded.
        """
        return self.implementation.require_codec("codec_sample_rate").codec.sample_rate

    def embed_codes(self, codes: Audio, *, message: int) -> Audio:
        """Decode a TTS model's tokens to watermarked audio, in one pass of the codec's decoder.

        Args:
            codes: Integers of shape `(codebooks, frames)` or `(batch, codebooks, frames)`, for at most 10 minutes.
                `SpeechTokenizer.encode` returns `(codebooks, batch, frames)`, so apply `transpose(0, 1)` to that.
            message: An integer from 0 to `2**bits - 1`.

        Returns:
            float32 audio at `codec_sample_rate`, of shape `(time,)` or `(batch, 1, time)`, with the type and device
                of `codes`.

        Raises:
            LatentmarkError: An argument is invalid, the backend uses no codec, or the codec cannot be loaded.

        Warns:
            WeakMarkWarning: `detect` does not return `message` from the result, or from one of its rows.

        Examples:
            >>> watermarked = Watermarker("mimi", key=key).embed_codes(codes, message=0xBEEF)
        """
        backend = self.implementation.require_codec("embed_codes")
        message = validate_message(message, self.bits)
        with inference_context(self.device):
            sample_rate = backend.codec.sample_rate
            patterns = self._encode_messages([message])
            audio = backend.embed_codes(codes, patterns, self.strength)
            unverified_rows = [
                row[None] for row in audio.split(1) if not backend.is_clearly_readable(row, patterns[0], sample_rate)
            ]
            are_readable = self._read_back(unverified_rows, sample_rate, [message] * len(unverified_rows))
        if not all(are_readable):
            warn_unreadable("the decoded audio")
        audio = audio[0] if codes.ndim == 2 else audio[:, None]
        return audio.numpy(force=True) if isinstance(codes, np.ndarray) else audio.to(codes.device)

    def mark_latents(self, latents: Audio, *, message: int, start_frame: int = 0) -> Audio:
        """Embed a message in the input of a codec's decoder, with `encodec`, `mimi` or DeltaMark.

        The offset does not depend on the latents, so frame by frame gives the same result as all at once. No audio
        is decoded, so there is no `WeakMarkWarning`.

        Args:
            latents: Floats of shape `(batch, channels, frames)`.
            message: An integer from 0 to `2**bits - 1`.
            start_frame: The number of frames of the utterance that came before these.

        Returns:
            The watermarked latents, with the type, shape, dtype and device of `latents`.

        Raises:
            LatentmarkError: An argument is invalid, or the backend uses no codec or needs the codes.

        Examples:
            >>> frame = Watermarker("mimi", key=key).mark_latents(frame, message=5, start_frame=12)
        """
        backend = self.implementation.require_codec("mark_latents")
        message = validate_message(message, self.bits)
        with inference_context(self.device):
            offset = backend.compute_offset(latents, self._encode_messages([message]), start_frame)
        offset = self.strength * offset
        if isinstance(latents, np.ndarray):
            return (latents + offset.numpy(force=True)).astype(latents.dtype, copy=False)
        return latents + offset.to(latents)

    def reconstruct(self, audio: Audio, sample_rate: int) -> Audio:
        """Return what `embed` would without a watermark: a codec backend's resynthesis, or else a copy.

        Args:
            audio: As in `embed`.
            sample_rate: In Hz.

        Raises:
            LatentmarkError: As in `embed`.

        Examples:
            >>> perturbation = watermarked - watermarker.reconstruct(audio, sample_rate)
        """
        sample_rate = validate_sample_rate(sample_rate)
        create_embedder = partial(self._create_embedder, sample_rate, strength=0.0)
        with inference_context(self.device):
            clip = AudioBuffer(audio, sample_rate)
            [(_, reconstruction)] = embed_clips(create_embedder, [clip], [0], self.device)
        return clip.to_input_layout(reconstruction.data)

    def detect(
        self,
        audio: Audio,
        sample_rate: int,
        *,
        false_positive_rate: float | None = None,
        keys: Mapping[str, str | bytes] | None = None,
    ) -> Detection:
        """Search for watermarks at every offset, speed, pitch and payload size.

        Args:
            audio: One clip of any length; with three axes, a batch of one.
            sample_rate: In Hz.
            false_positive_rate: A bound on the probability of detection in audio made without the key, for the
                whole call: all of its length, channels and keys together. The default is 1e-6.
                For DeltaMark and NeuMark it is 0.01, and holds for audio like that of their calibration.
            keys: Keys by name, to try instead of this object's own.

        Raises:
            LatentmarkError: An argument is invalid, or the audio is empty, not finite or beyond the limits.

        Examples:
            >>> hex(watermarker.detect(watermarked, sample_rate).message)
            '0xbeef'
        """
        return self.detect_batch([audio], sample_rate, false_positive_rate=false_positive_rate, keys=keys)[0]

    def detect_batch(
        self,
        clips: Iterable[Audio],
        sample_rate: int,
        *,
        false_positive_rate: float | None = None,
        keys: Mapping[str, str | bytes] | None = None,
    ) -> list[Detection]:
        """Run `detect` on each of several clips. The false-positive rate holds for each clip separately.

        Args:
            clips: Each as in `detect`. Their lengths, layouts and dtypes may differ.
            sample_rate: In Hz, for all clips.
            false_positive_rate: As in `detect`.
            keys: As in `detect`.

        Raises:
            LatentmarkError: As in `detect`.

        Examples:
            >>> [detection.message for detection in watermarker.detect_batch([first, second], sample_rate)]
            [1, 2]
        """
        sample_rate = validate_sample_rate(sample_rate)
        create_detector = self.get_detector_factory(false_positive_rate, keys)
        with inference_context(self.device):
            buffers = [AudioBuffer(clip, sample_rate) for clip in validate_clips(clips)]
            return detect_clips(create_detector, buffers, self.device)

    def detect_file(
        self,
        path: str | os.PathLike[str],
        *,
        false_positive_rate: float | None = None,
        keys: Mapping[str, str | bytes] | None = None,
        progress: ProgressCallback | None = None,
    ) -> Detection:
        """Run `detect` on all audio tracks of a file together, in constant memory.

        Args:
            path: An audio or video file.
            false_positive_rate: As in `detect`.
            keys: As in `detect`.
            progress: Called periodically with the fraction of the work that is done.

        Raises:
            LatentmarkError: An argument is invalid, or the file is missing, damaged, beyond the limits or not audio.

        Examples:
            >>> watermarker.detect_file("watermarked.flac").message
            7
        """
        create_detector = self.get_detector_factory(false_positive_rate, keys)
        with inference_context(self.device):
            return detect_in_file(create_detector(), Path(path), progress)

    def get_detector_factory(
        self, false_positive_rate: float | None = None, keys: Mapping[str, str | bytes] | None = None
    ) -> DetectorFactory:
        """Validate the options of `detect`, and return a function that creates a `Detector` for one recording."""
        backend = self.implementation
        spreading_codes: dict[str | None, object] = {None: self._spreading_codes}
        if keys is not None:
            if not isinstance(keys, Mapping) or not keys:
                raise LatentmarkError("keys must map at least one name to a key, as in {'2027': key}")
            spreading_codes = {name: backend.expand_key(key) for name, key in keys.items()}
        false_positive_rate = validate_false_positive_rate(false_positive_rate, backend.default_false_positive_rate)
        return partial(backend.create_detector, spreading_codes, false_positive_rate)

    def _load_backend(self, spec: BackendSpec, options: LoadOptions) -> None:
        self.backend = spec.checkpoint_type
        self.device = options.device
        self._checkpoint_directory = options.checkpoint_directory
        with isolate_model_construction(), inference_context(self.device):
            self.implementation = spec.backend_class(spec, options)

    def _configure(self, spec: BackendSpec, key: object, bits: object, strength: object) -> None:
        self._spreading_codes = spec.backend_class.expand_key(key)
        self.bits = validate_bits(bits)
        self.strength = validate_strength(strength)
        if self.bits not in spec.backend_class.payload_bit_counts:
            supported = " or ".join(map(str, spec.backend_class.payload_bit_counts))
            raise LatentmarkError(f"{spec.name} carries {supported} bits, not {self.bits}")

    def _encode_messages(self, messages: list[int]) -> torch.Tensor:
        return self.implementation.encode_messages(messages, self.bits, self._spreading_codes)

    def _create_embedder(
        self, sample_rate: int, messages: list[int], quantization_step: float, strength: float | None = None
    ) -> BlockEmbedder:
        strength = self.strength if strength is None else strength
        options = EmbeddingOptions(sample_rate, strength, quantization_step, self.bits, self._spreading_codes)
        return self.implementation.create_embedder(self._encode_messages(messages), options)

    def _embed_clips(
        self, clips: Sequence[AudioBuffer[Any]], sample_rate: int, messages: Sequence[int]
    ) -> tuple[list[Any], list[int]]:
        """Return the watermarked clips in their callers' layouts, and the indices of those with an unreadable row."""
        create_embedder = partial(self._create_embedder, sample_rate)
        share_batches = self.implementation.supports_batching
        outputs: list[Any] = [None] * len(clips)
        unverified_rows = []
        unverified_indices = []  # into `clips`, for each of `unverified_rows`
        for index, result in embed_clips(create_embedder, clips, messages, self.device, share_batches=share_batches):
            outputs[index] = clips[index].to_input_layout(result.data)
            for row in result.get_unverified_rows():
                unverified_rows.append(row)
                unverified_indices.append(index)
        are_readable = self._read_back(unverified_rows, sample_rate, [messages[index] for index in unverified_indices])
        results = zip(unverified_indices, are_readable, strict=True)
        return outputs, sorted({index for index, is_readable in results if not is_readable})

    def _read_back(self, clips: Sequence[torch.Tensor], sample_rate: int, messages: Sequence[int]) -> list[bool]:
        """Return whether the detector reads each message from its clip, of shape (1, num_channels, num_samples)."""
        if not clips:
            return []
        false_positive_rate = self.implementation.readback_false_positive_rate
        detections = self.detect_batch(clips, sample_rate, false_positive_rate=false_positive_rate)
        return [
            (detection.message, detection.bits) == (message, self.bits)
            for detection, message in zip(detections, messages, strict=True)
        ]
