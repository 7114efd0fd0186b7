"""Converts a caller's array to (batch_size, num_channels, num_samples) floats, and back to its own type and layout."""

import math
from collections.abc import Iterator
from numbers import Real
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from latentmark.errors import LatentmarkError

MIN_SAMPLE_RATE = 8000
MAX_SAMPLE_RATE = 192_000
MAX_CHANNELS = 32
MAX_HOURS = 24
MAX_MAGNITUDE = 2.0**32

BLOCK_SAMPLES = 2**19  # long audio is processed in blocks of this many samples, over all channels
GPU_BLOCK_FACTOR = 32  # blocks are this many times as large on a GPU, which small ones would leave idle
MIN_BLOCK_SECONDS = 2  # a shorter block would cost less than its context

Audio = TypeVar("Audio", np.ndarray, Tensor)


class _PcmFormat(NamedTuple):
    full_scale: int
    zero_point: int = 0


_PCM_FORMATS = {
    torch.uint8: _PcmFormat(2**7, zero_point=2**7),
    torch.int8: _PcmFormat(2**7),
    torch.int16: _PcmFormat(2**15),
    torch.int32: _PcmFormat(2**31),
}
_FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SUPPORTED_DTYPES_TEXT = "float16, bfloat16, float32, float64, or PCM in uint8, int8, int16 or int32"


def get_block_length(num_rows: int, sample_rate: int, device: torch.device | None = None) -> int:
    """Return the number of samples in each row of a block, where a row is one channel of one clip."""
    is_gpu = device is not None and device.type == "cuda"
    block_samples = BLOCK_SAMPLES * GPU_BLOCK_FACTOR if is_gpu else BLOCK_SAMPLES
    return max(block_samples // num_rows, MIN_BLOCK_SECONDS * sample_rate)


def validate_sample_rate(sample_rate: object) -> int:
    """Return `sample_rate` as an int. The error does not quote text, which could be a misplaced key."""
    requirement = f"the sample rate must be an integer from {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE} Hz"
    if not isinstance(sample_rate, Real):
        raise LatentmarkError(f"{requirement}, not a {type(sample_rate).__name__}")
    hertz = float(sample_rate)
    if not (MIN_SAMPLE_RATE <= hertz <= MAX_SAMPLE_RATE and hertz.is_integer()):
        raise LatentmarkError(f"{requirement}, not {sample_rate}")
    return int(hertz)


def validate_size(num_channels: int, duration_seconds: float) -> None:
    if not 1 <= num_channels <= MAX_CHANNELS:
        raise LatentmarkError(f"the audio has {num_channels} channels; the limit is 1 to {MAX_CHANNELS}")
    hours = duration_seconds / 3600
    if hours > MAX_HOURS:
        raise LatentmarkError(f"the audio is {hours:.1f} hours long; the limit is {MAX_HOURS}")


def validate_samples(samples: Tensor) -> None:
    """Raise unless all `samples` are finite, with a magnitude of at most MAX_MAGNITUDE."""
    if not samples.numel():
        return
    peak = torch.stack(torch.aminmax(samples)).abs().max().item()
    if not math.isfinite(peak):
        raise LatentmarkError("the audio contains NaN or infinite samples")
    if peak > MAX_MAGNITUDE:
        raise LatentmarkError(f"the audio contains a sample of magnitude {peak:.3g}; the limit is {MAX_MAGNITUDE:.3g}")


class AudioBuffer(Generic[Audio]):
    """A validated view of a caller's audio, which is never modified.

    Attributes:
        data: Shape (batch_size, num_channels, num_samples), with the caller's dtype and device.
        quantization_step: 1 LSB of an integer dtype, with full scale at 1. It is 0 for floats.
    """

    def __init__(self, audio: Audio, sample_rate: int, *, is_stream_chunk: bool = False) -> None:
        """A stream's chunk may be empty, has no batch axis, and has time first however short it is."""
        data = _to_tensor(audio)
        _validate_shape(data.shape, is_stream_chunk)
        self._input_ndim = data.ndim
        self._is_time_first = data.ndim == 2 and (is_stream_chunk or data.shape[0] >= data.shape[1])
        self._numpy_dtype = audio.dtype if isinstance(audio, np.ndarray) else None
        if self._is_time_first:
            data = data.T
        while data.ndim < 3:
            data = data[None]
        self.data = data
        self.sample_rate = sample_rate
        self.batch_size, self.num_channels, self.num_samples = data.shape
        validate_size(self.num_channels, self.num_samples / sample_rate)

        self._pcm_format = _PCM_FORMATS.get(data.dtype)
        self.quantization_step = 1 / self._pcm_format.full_scale if self._pcm_format else 0.0
        if self._pcm_format is None:
            validate_samples(data)

    def read_samples(self, start_sample: int, end_sample: int) -> Tensor:
        """Return a range of `data` as floats, without loss of precision. Integer PCM is scaled to [-1, 1)."""
        needs_float64 = self.data.dtype in (torch.float64, torch.int32)
        samples = self.data[..., start_sample:end_sample].to(torch.float64 if needs_float64 else torch.float32)
        if self._pcm_format is None:
            return samples
        return (samples - self._pcm_format.zero_point) * self.quantization_step

    def iter_blocks(self) -> Iterator[Tensor]:
        """Yield `read_samples` of consecutive blocks."""
        block_length = get_block_length(self.batch_size * self.num_channels, self.sample_rate)
        for start_sample in range(0, self.num_samples, block_length):
            yield self.read_samples(start_sample, start_sample + block_length)

    def to_input_dtype(self, samples: Tensor) -> Tensor:
        """Invert the conversion of `read_samples`, on the caller's device. Values out of range saturate."""
        if self._pcm_format is not None:
            full_scale, zero_point = self._pcm_format
            samples = (samples * full_scale).round().clamp(-full_scale, full_scale - 1) + zero_point
        elif self.data.dtype == torch.float16:  # the only float dtype whose range is below MAX_MAGNITUDE
            max_value = torch.finfo(torch.float16).max
            samples = samples.clamp(-max_value, max_value)
        return samples.to(self.data.device, self.data.dtype)

    def to_input_layout(self, data: Tensor) -> Audio:
        """Convert a result of `to_input_dtype` to the caller's array type and axes."""
        while data.ndim > self._input_ndim:
            data = data[0]
        if self._is_time_first:
            data = data.T
        output: Any = data.contiguous()
        if self._numpy_dtype is not None:
            output = output.numpy().astype(self._numpy_dtype, copy=False)
        return output


def _validate_shape(shape: torch.Size, is_stream_chunk: bool) -> None:
    if is_stream_chunk:
        if len(shape) not in (1, 2):
            raise LatentmarkError(f"a chunk must be (time,) or (time, channels), not {tuple(shape)}")
    elif len(shape) not in (1, 2, 3):
        raise LatentmarkError(
            f"audio must be (time,), (time, channels), (channels, time) or (batch, channels, time), not {tuple(shape)}"
        )
    elif 0 in shape:
        raise LatentmarkError(f"the audio is empty: its shape is {tuple(shape)}")


def _to_tensor(audio: object) -> Tensor:
    if isinstance(audio, np.ndarray):
        # torch shares only memory that is writable and aligned, with native byte order and positive strides.
        requirements: Any = ["F" if audio.flags.f_contiguous else "C", "WRITEABLE", "ALIGNED", "ENSUREARRAY"]
        try:
            audio = torch.from_numpy(np.require(audio, audio.dtype.newbyteorder("="), requirements))
        except (TypeError, ValueError):
            raise LatentmarkError(f"audio must be {_SUPPORTED_DTYPES_TEXT}, not {audio.dtype}") from None
    if not isinstance(audio, Tensor):
        raise LatentmarkError(f"audio must be a NumPy array or a torch tensor, not a {type(audio).__name__}")
    if audio.dtype not in _PCM_FORMATS and audio.dtype not in _FLOAT_DTYPES:
        dtype_name = str(audio.dtype).removeprefix("torch.")
        raise LatentmarkError(f"audio must be {_SUPPORTED_DTYPES_TEXT}, not {dtype_name}")
    return audio.detach()
