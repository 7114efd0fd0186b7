"""Detection for every keyed backend: audio to mel power, to overlapping chunks, to soft chips, to the search."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from latentmark.audio.batching import iter_padded_blocks
from latentmark.audio.buffer import AudioBuffer
from latentmark.audio.overlap import OverlapBuffer
from latentmark.audio.stft import (
    POWER_FLOOR,
    STFT,
    compute_bin_power,
    compute_mel_power,
    count_complete_frames,
    count_frames,
)
from latentmark.detection.base import Detector
from latentmark.mark.accumulator import CHUNK_FRAMES, CHUNK_OVERLAP_FRAMES, EvidenceAccumulator
from latentmark.mark.sync import SpreadingCodeSet
from latentmark.models.waveform import ChipEstimator
from latentmark.results import Detection

# A channel is searched by itself if the log of its power over the downmix's has at least this standard deviation in
# time, on average over the bands. Below that, it is the downmix with a fixed equalizer.
MIN_CHANNEL_LOG_RATIO_STD = 0.2
SILENCE_POWER = 10 * POWER_FLOOR  # the soft chips of a frame with no band above this are set to zero
STFT_HISTORY_SECONDS = 0.1  # the audio kept between blocks; it exceeds the STFT's window

# A chunk's start frame, and the mel power or the soft chips of one of its views.
ChunkView = tuple[int, Tensor]


class KeyedDetector(Detector):
    """Estimates soft chips from audio, and searches them for the watermarks of one or more keys.

    Args:
        chip_estimator: The network that maps mel power to soft chips.
        spreading_codes: The codes of each key, by the key's name.
        false_positive_rate: Applies to all tracks, channels and keys together.
    """

    def __init__(
        self,
        chip_estimator: ChipEstimator,
        spreading_codes: Mapping[str | None, SpreadingCodeSet],
        false_positive_rate: float,
    ) -> None:
        self._chip_estimator = chip_estimator
        self._accumulator = EvidenceAccumulator(spreading_codes, false_positive_rate)

    def process_track(self, blocks: Iterable[Tensor], sample_rate: int) -> None:
        self._accumulator.add_chunks(iter_soft_chips(self._chip_estimator, blocks, sample_rate))

    def get_detection(self, duration_seconds: float) -> Detection:
        return self._accumulator.get_detection(duration_seconds)

    @classmethod
    def process_clips(cls, detectors: Sequence[Self], clips: Sequence[AudioBuffer[Any]], device: torch.device) -> None:
        """Run the chip estimator once for all clips."""
        if len(clips) == 1:
            super().process_clips(detectors, clips, device)
            return
        views_by_clip = estimate_soft_chips_batch(detectors[0]._chip_estimator, clips)
        for detector, views in zip(detectors, views_by_clip, strict=True):
            detector._accumulator.add_chunks(views)


def iter_soft_chips(chip_estimator: ChipEstimator, blocks: Iterable[Tensor], sample_rate: int) -> Iterator[ChunkView]:
    """Estimate the soft chips of a track of any length, in bounded memory.

    Args:
        chip_estimator: Its device is used for the whole computation.
        blocks: Consecutive blocks of shape (num_channels, num_samples).
        sample_rate: In Hz.

    Yields:
        For each view of each chunk, its start frame and soft chips of shape (num_frames, NUM_SOFT_BANDS) on the CPU.
    """
    mel_blocks = _iter_mel_blocks(blocks, sample_rate, _get_device(chip_estimator))
    for start_frame, mel_power in _iter_views(mel_blocks):
        [soft_chips] = _run_chip_estimator(chip_estimator, [mel_power])
        yield start_frame, soft_chips


def estimate_soft_chips_batch(
    chip_estimator: ChipEstimator, clips: Sequence[AudioBuffer[Any]]
) -> list[list[ChunkView]]:
    """Return what `iter_soft_chips` yields for each clip, from one forward pass. The clips are one batching group."""
    device = _get_device(chip_estimator)
    sample_rate = clips[0].sample_rate
    blocks = (block.flatten(0, 1) for block in iter_padded_blocks(clips, device))
    padded_mel_power = torch.cat(list(_iter_mel_blocks(blocks, sample_rate, device)), dim=1)

    views_by_clip = []
    for clip, mel_power in zip(clips, padded_mel_power.split(clips[0].num_channels), strict=True):
        num_frames = count_frames(clip.num_samples, sample_rate)
        views_by_clip.append(list(_iter_views([mel_power[:, :num_frames]])))
    mel_powers = [mel_power for views in views_by_clip for _, mel_power in views]
    soft_chips = iter(_run_chip_estimator(chip_estimator, mel_powers))
    return [[(start_frame, next(soft_chips)) for start_frame, _ in views] for views in views_by_clip]


def _get_device(chip_estimator: ChipEstimator) -> torch.device:
    return chip_estimator.backbone.band_embedding.device


def _run_chip_estimator(chip_estimator: ChipEstimator, mel_powers: list[Tensor]) -> list[Tensor]:
    """Map each (num_frames, NUM_MEL_BANDS) to (num_frames, NUM_SOFT_BANDS) on the CPU, as one padded batch."""
    lengths = [len(mel_power) for mel_power in mel_powers]
    batch = pad_sequence(mel_powers, batch_first=True, padding_value=POWER_FLOOR)
    frame_counts = torch.tensor(lengths, device=batch.device) if min(lengths) < max(lengths) else None
    has_sound = batch.amax(dim=2, keepdim=True) > SILENCE_POWER
    soft_chips = (chip_estimator(batch, frame_counts) * has_sound).cpu()
    return [padded[:length] for padded, length in zip(soft_chips, lengths, strict=True)]


def _iter_mel_blocks(blocks: Iterable[Tensor], sample_rate: int, device: torch.device) -> Iterator[Tensor]:
    """Map blocks of shape (num_channels, num_samples) to mel power of shape (num_channels, num_frames, NUM_MEL_BANDS).

    A block is analyzed only when the next one arrives, so that the last block and the final frames take one STFT.
    """
    samples = OverlapBuffer()

    def analyze_frames(start_frame: int, end_frame: int) -> Tensor:
        stft = STFT(sample_rate, start_frame, end_frame, device)
        spectrum = stft.forward(stft.select_samples(samples.read(), samples.start))
        return compute_mel_power(compute_bin_power(spectrum))

    num_analyzed_frames = 0
    for block in blocks:
        num_complete_frames = count_complete_frames(samples.end, sample_rate)
        if num_complete_frames > num_analyzed_frames:
            yield analyze_frames(num_analyzed_frames, num_complete_frames)
            num_analyzed_frames = num_complete_frames
            samples.discard_before(samples.end - int(STFT_HISTORY_SECONDS * sample_rate))
        samples.append(block.to(device, torch.float32))
    if samples.end > 0:
        yield analyze_frames(num_analyzed_frames, count_frames(samples.end, sample_rate))


def _iter_chunks(mel_blocks: Iterable[Tensor]) -> Iterator[tuple[int, Tensor]]:
    """Yield the start frame and the mel power of each overlapping chunk. The last one may be shorter."""
    frames = OverlapBuffer(dim=1)
    for mel_block in mel_blocks:
        frames.append(mel_block)
        yield from frames.pop_windows(CHUNK_FRAMES, stride=CHUNK_FRAMES - CHUNK_OVERLAP_FRAMES)
    if frames.end > 0:
        yield frames.start, frames.read()


def _iter_views(mel_blocks: Iterable[Tensor]) -> Iterator[ChunkView]:
    """Yield each chunk's downmix, and then each channel that differs from it, with shape (num_frames, NUM_MEL_BANDS).

    The downmix is the mean of the channels' powers, so channels of opposite polarity do not cancel.
    """
    for start_frame, channel_powers in _iter_chunks(mel_blocks):
        downmix_power = channel_powers.mean(dim=0)
        yield start_frame, downmix_power
        if len(channel_powers) > 1:
            log_ratio_stds = (channel_powers / downmix_power).log().std(dim=1, correction=0).mean(dim=1)
            for channel_power in channel_powers[log_ratio_stds > MIN_CHANNEL_LOG_RATIO_STD]:
                yield start_frame, channel_power
