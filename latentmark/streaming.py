"""Embeds a watermark in audio that arrives in chunks."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentmark.audio.buffer import Audio, AudioBuffer
from latentmark.embedding.base import BlockEmbedder, warn_unreadable
from latentmark.embedding.readback import StreamReadback
from latentmark.errors import LatentmarkError
from latentmark.utils.torch_context import inference_context


class Stream:
    """Watermarks audio chunk by chunk. Its outputs, concatenated, equal `embed` of its concatenated inputs.

    `Watermarker.stream` creates one. It is for one thread at a time.

    Examples:
        >>> stream = watermarker.stream(16_000, message=7)
        >>> outputs = [stream.push(chunk) for chunk in chunks]
        >>> outputs.append(stream.flush())
    """

    def __init__(
        self,
        create_embedder: Callable[[float], BlockEmbedder],
        readback: StreamReadback,
        sample_rate: int,
        device: torch.device,
    ) -> None:
        self._create_embedder = create_embedder
        self._readback = readback
        self._sample_rate = sample_rate
        self._device = device
        self._embedder: BlockEmbedder | None = None  # created for the first chunk with samples, which fixes the format
        self._last_chunk: AudioBuffer[Any] | None = None
        self._is_flushed = False
        self._is_readable: bool | None = False  # None: not evaluated since the last output

    def push(self, chunk: Audio) -> Audio:
        """Consume a chunk, and return the watermarked samples that are ready.

        Args:
            chunk: Shape `(time,)` or `(time, channels)`, of any length. All chunks that are not empty must have the
                same dtype and channel count.

        Returns:
            Samples with the type, dtype, device and axes of `chunk`. They lag the input by at most 120 ms, so there
                may be none.

        Raises:
            LatentmarkError: `chunk` is invalid or differs in format from earlier chunks, or the stream was flushed.

        Examples:
            >>> output = stream.push(np.zeros(320, np.int16))
        """
        if self._is_flushed:
            raise LatentmarkError("this stream was flushed; create another with stream()")
        with inference_context(self._device):
            buffer = AudioBuffer(chunk, self._sample_rate, is_stream_chunk=True)
            if buffer.num_samples == 0:  # such as np.array([]), whose dtype need not be the stream's
                if self._embedder is None:
                    self._last_chunk = buffer
                return buffer.to_input_layout(buffer.data.clone())
            if self._embedder is None:
                self._embedder = self._create_embedder(buffer.quantization_step)
            else:
                self._validate_format(buffer)
            self._last_chunk = buffer
            outputs = [buffer.to_input_dtype(self._embedder.push(block)) for block in buffer.iter_blocks()]
            output = torch.cat(outputs, 2)
            self._record_output(output, self._embedder)
            return buffer.to_input_layout(output)

    def flush(self) -> Any:
        """End the stream, and return its remaining samples.

        Returns:
            Samples with the type, dtype, device and axes of the chunks. If `push` was never called, an empty float32
                NumPy array.

        Raises:
            LatentmarkError: The stream was already flushed.

        Warns:
            WeakMarkWarning: The stream had samples, and `is_readable` is False.

        Examples:
            >>> last_output = stream.flush()
        """
        if self._is_flushed:
            raise LatentmarkError("this stream was already flushed")
        self._is_flushed = True
        buffer = self._last_chunk
        if buffer is None:
            return np.zeros(0, np.float32)
        if self._embedder is None:
            return buffer.to_input_layout(buffer.data.clone())
        with inference_context(self._device):
            output = buffer.to_input_dtype(self._embedder.flush(buffer.read_samples(0, 0)))
            self._record_output(output, self._embedder)
            self._is_readable = self._readback.is_readable(self._embedder)
        self._embedder = None
        self._readback.release_output()
        if not self._is_readable:
            warn_unreadable("the stream")
        return buffer.to_input_layout(output)

    @property
    def is_readable(self) -> bool:
        """Whether `detect` is expected to return the message from all the output so far, before or after `flush`.

        It is the test behind `WeakMarkWarning`. While the watermark is weak, reading it after each `push` costs one
        detection of up to a minute of audio.

        Examples:
            >>> if not stream.is_readable:
            ...     logger.warning("the reply is too short to trace")
        """
        if self._is_readable is None and self._embedder is not None:
            with inference_context(self._device):
                self._is_readable = self._readback.is_readable(self._embedder)
        return bool(self._is_readable)

    def _validate_format(self, chunk: AudioBuffer[Any]) -> None:
        previous = self._last_chunk
        if previous and (chunk.num_channels, chunk.data.dtype) != (previous.num_channels, previous.data.dtype):
            raise LatentmarkError(
                f"this stream has {previous.num_channels} channel(s) of {previous.data.dtype}, "
                f"but the chunk has {chunk.num_channels} of {chunk.data.dtype}"
            )

    def _record_output(self, output: Tensor, embedder: BlockEmbedder) -> None:
        if output.numel():
            self._readback.add_output(output.to(self._device), embedder)
            self._is_readable = None
