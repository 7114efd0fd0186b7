"""Groups and pads clips, so that the networks can process several in one batch."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from latentmark.audio.buffer import AudioBuffer, get_block_length
from latentmark.audio.stft import pad_replicate


def group_clips(clips: Sequence[AudioBuffer[Any]], device: torch.device) -> Iterator[list[int]]:
    """Yield groups of indices into `clips`, each with its longest clip first.

    The clips of a group have the same channel count, dtype and device, and similar lengths. A group of several fits in
    one block after padding.
    """

    def get_format(index: int) -> tuple[int, str, str]:
        clip = clips[index]
        return clip.num_channels, str(clip.data.dtype), str(clip.data.device)

    sorted_indices = sorted(range(len(clips)), key=lambda index: (get_format(index), -clips[index].num_samples))
    for _, indices in groupby(sorted_indices, get_format):
        group: list[int] = []
        num_rows = 0
        for index in indices:
            clip = clips[index]
            clip_rows = clip.batch_size * clip.num_channels
            max_samples = get_block_length(1, clip.sample_rate, device)
            if group and clips[group[0]].num_samples * (num_rows + clip_rows) > max_samples:
                yield group
                group = []
                num_rows = 0
            group.append(index)
            num_rows += clip_rows
        yield group


def iter_padded_blocks(clips: Sequence[AudioBuffer[Any]], device: torch.device) -> Iterator[Tensor]:
    """Yield the blocks of a group on `device`, with shape (total_batch_size, num_channels, block_length).

    `clips[0]` must be the longest. The others are padded with their last sample.
    """
    longest_clip, *shorter_clips = clips
    num_rows = sum(clip.batch_size * clip.num_channels for clip in clips)
    block_length = get_block_length(num_rows, longest_clip.sample_rate, device)
    for start_sample in range(0, longest_clip.num_samples, block_length):
        end_sample = min(start_sample + block_length, longest_clip.num_samples)
        blocks = [longest_clip.read_samples(start_sample, end_sample)]
        for clip in shorter_clips:
            block = clip.read_samples(min(start_sample, clip.num_samples - 1), end_sample)
            blocks.append(pad_replicate(block, 0, end_sample - start_sample - block.shape[2]))
        yield (torch.cat(blocks) if shorter_clips else blocks[0]).to(device)
