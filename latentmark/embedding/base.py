"""The interface of every backend's embedder, and embedding in clips and batches, in blocks of bounded size."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latentmark.audio.batching import group_clips, iter_padded_blocks
from latentmark.audio.buffer import AudioBuffer
from latentmark.errors import WeakMarkWarning


@dataclass(frozen=True)
class EmbeddingOptions:
    """The settings of one embedding.

    Attributes:
        sample_rate: Of the input and the output.
        strength: Scales the watermark.
        quantization_step: 1 LSB of the output, with full scale at 1, or 0 for floats.
        bits: The payload size.
        spreading_codes: The result of the backend's `expand_key`.
    """

    sample_rate: int
    strength: float
    quantization_step: float
    bits: int
    spreading_codes: Any = field(repr=False)


class BlockEmbedder(ABC):
    """Watermarks one batch of audio, as consecutive blocks of shape (batch_size, num_channels, num_samples)."""

    @abstractmethod
    def push(self, samples: Tensor) -> Tensor:
        """Consume a block, and return the watermarked samples that later input can no longer change."""

    @abstractmethod
    def flush(self, samples: Tensor) -> Tensor:
        """Consume the last block, which may be empty, and return all remaining samples."""

    def is_clearly_readable(self, row_index: int) -> bool:
        """Return whether a cheap test shows that the detector reads the message in one row of the output so far.

        False means unknown: the caller then runs the detector.
        """
        return False


# Takes the message of each row, and the quantization step of the output.
EmbedderFactory = Callable[[list[int], float], BlockEmbedder]


class EmbeddedClip(NamedTuple):
    """The result for one clip.

    Attributes:
        data: Shape (batch_size, num_channels, num_samples), with the dtype and device of the input.
        embedder: Has processed the clip.
        rows: The rows of the embedder's batch that belong to the clip.
    """

    data: Tensor
    embedder: BlockEmbedder
    rows: range

    def get_unverified_rows(self) -> list[Tensor]:
        """Return the rows of `data` that the cheap test did not pass, each with a batch axis of size 1."""
        rows = zip(self.rows, self.data.split(1), strict=True)
        return [row for row_index, row in rows if not self.embedder.is_clearly_readable(row_index)]


def embed_blocks(embedder: BlockEmbedder, blocks: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield the output for each block. The last block goes to `flush`, so a single block needs a single pass."""
    previous_block = None
    for block in blocks:
        if previous_block is not None:
            yield embedder.push(previous_block)
        previous_block = block
    if previous_block is not None:
        yield embedder.flush(previous_block)


def embed_clips(
    create_embedder: EmbedderFactory,
    clips: Sequence[AudioBuffer[Any]],
    messages: Sequence[int],
    device: torch.device,
    *,
    share_batches: bool = False,
) -> Iterator[tuple[int, EmbeddedClip]]:
    """Embed each message in its clip, and yield (index into `clips`, result) in any order.

    `share_batches` is valid only for embedders whose output does not depend on padding at the end of a clip.
    """
    groups = group_clips(clips, device) if share_batches else ([index] for index in range(len(clips)))
    for indices in groups:
        group = [clips[index] for index in indices]
        row_messages = [messages[index] for index in indices for _ in range(clips[index].batch_size)]
        embedder = create_embedder(row_messages, group[0].quantization_step)
        start_row = 0
        for index, output in zip(indices, _embed_group(embedder, group, device), strict=True):
            yield index, EmbeddedClip(output, embedder, range(start_row, start_row + len(output)))
            start_row += len(output)


def warn_unreadable(subject: str) -> None:
    """Issue `WeakMarkWarning`. A public method must call this directly, so that the warning points at its caller."""
    warnings.warn(
        f"detection does not return the message from {subject}. The audio is too short, silent or tonal for this "
        "payload size and strength, or it already carries another message",
        WeakMarkWarning,
        stacklevel=3,
    )


def _embed_group(embedder: BlockEmbedder, clips: Sequence[AudioBuffer[Any]], device: torch.device) -> list[Tensor]:
    """Run `clips` through `embedder` as one padded batch, and return an output like each clip's `data`."""
    outputs = [torch.empty_like(clip.data) for clip in clips]
    batch_sizes = [clip.batch_size for clip in clips]
    start_sample = 0
    for block in embed_blocks(embedder, iter_padded_blocks(clips, device)):
        end_sample = start_sample + block.shape[2]
        for clip, output, clip_block in zip(clips, outputs, block.split(batch_sizes), strict=True):
            destination = output[..., start_sample:end_sample]
            destination.copy_(clip.to_input_dtype(clip_block[..., : destination.shape[2]]))
        start_sample = end_sample
    return outputs
