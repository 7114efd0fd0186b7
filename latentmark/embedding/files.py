"""Embeds a watermark in a file: decodes, embeds, encodes and verifies, block by block."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from torch import Tensor

from latentmark.embedding.base import BlockEmbedder, embed_blocks
from latentmark.errors import LatentmarkError
from latentmark.media.level import ClippingError, check_level, compute_normalization_gain
from latentmark.media.progress import ProgressCallback, read_blocks_with_progress
from latentmark.media.reader import AudioFileReader, open_audio_file
from latentmark.media.writer import AudioFileWriter
from latentmark.results import Detection
from latentmark.utils.filesystem import write_atomically

# In kbps. Below it, the embedder's own output does not predict what the detector reads from the encoded file.
MIN_PREDICTABLE_BITRATE_PER_CHANNEL = 24


def write_watermarked_file(
    create_embedder: Callable[[int, float], BlockEmbedder],
    source: Path,
    target: Path,
    *,
    message: int,
    bits: int,
    overwrite: bool,
    verify: bool,
    bitrate: float | None,
    detect_file: Callable[..., Detection],
    progress: ProgressCallback | None,
) -> bool:
    """Write the watermarked source to target atomically, and return whether the message is readable in it.

    Args:
        create_embedder: Takes the sample rate and the quantization step.
        message: What the embedder embeds.
        bits: The payload size of message.
        verify: Always run detect_file on the output, and write nothing unless it reports message and bits.
            Otherwise it runs only if the embedder's cheap test does not pass.
        bitrate: In kbps, or None to follow the source's.
        detect_file: Takes a path and `progress=`.
        progress: Called with the fraction of the work that is done, which never decreases.

    Raises:
        LatentmarkError: source cannot be read, target cannot be written, or verification fails.
    """
    num_passes = 2 if verify else 1
    progress = _make_monotonic(progress) if progress else None
    with write_atomically(target, overwrite=overwrite) as partial_path, open_audio_file(source) as reader:
        writer = AudioFileWriter(reader, target, bitrate=bitrate)

        def embed_and_write(blocks: Iterable[Tensor]) -> BlockEmbedder:
            embedder = create_embedder(reader.sample_rate, writer.quantization_step)
            watermarked_batches = embed_blocks(embedder, (block[None] for block in blocks))
            writer.write(partial_path, (batch[0] for batch in watermarked_batches))
            return embedder

        # Few files need scaling, so the peak is checked on the way and not in a pass of its own.
        try:
            blocks = read_blocks_with_progress(reader, progress, 0, num_passes)
            embedder = embed_and_write(check_level(blocks, writer.needs_scaling))
        except ClippingError as error:
            gain = compute_normalization_gain(error.peak)
            embedder = embed_and_write(_read_scaled_blocks(reader, gain, progress, num_passes))

        min_bitrate = MIN_PREDICTABLE_BITRATE_PER_CHANNEL * reader.num_channels
        has_low_bitrate = writer.bitrate is not None and writer.bitrate < min_bitrate
        if not verify and not has_low_bitrate and embedder.is_clearly_readable(0):
            return True
        second_pass_progress = (lambda fraction: progress((1 + fraction) / 2)) if verify and progress else None
        try:
            detection = detect_file(partial_path, progress=second_pass_progress)
        except LatentmarkError as error:  # FFmpeg does not recognize an MP2 stream of one frame, for example
            raise LatentmarkError(
                f"{target} was not written: its {reader.num_samples_read} samples cannot be decoded from that format"
            ) from error
        is_readable = (detection.message, detection.bits) == (message, bits)
        if verify and not is_readable:
            cause = _explain_failure(detect_file(reader.path), writer.bitrate, message, bits)
            raise LatentmarkError(f"the message could not be read back, so nothing was written: {cause}")
        return is_readable


def _read_scaled_blocks(
    reader: AudioFileReader, gain: float, progress: ProgressCallback | None, num_passes: int
) -> Iterator[Tensor]:
    """Read the source of reader again from its start."""
    with reader.open_track(0) as second_reader:
        for block in read_blocks_with_progress(second_reader, progress, 0, num_passes):
            yield block * gain


def _make_monotonic(progress: ProgressCallback) -> ProgressCallback:
    """Wrap progress so that its argument does not decrease when a pass restarts."""
    max_fraction = 0.0

    def report_progress(fraction: float) -> None:
        nonlocal max_fraction
        max_fraction = max(max_fraction, fraction)
        progress(max_fraction)

    return report_progress


def _explain_failure(source_detection: Detection, bitrate: int | None, message: int, bits: int) -> str:
    """Return the likely reason why the detector does not report message in the output."""
    for segment in source_detection.segments:
        if (segment.message, segment.bits) != (message, bits):
            old_message = "an unreadable message" if segment.message is None else f"the message {segment.message}"
            return (
                f"the source already carries {old_message} ({segment.bits} bits) under this key; "
                "embed in the original audio, or use another key"
            )
    cause = f"the audio is too short, silent or tonal for {bits} bits at this strength"
    return cause if bitrate is None else f"{cause}, or the bitrate of {bitrate} kbps is too low"
