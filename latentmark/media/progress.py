"""Reports the progress of reading a file."""

from collections.abc import Callable, Iterator

from torch import Tensor

from latentmark.media.reader import AudioFileReader

ProgressCallback = Callable[[float], object]


def read_blocks_with_progress(
    reader: AudioFileReader, progress: ProgressCallback | None, pass_index: int, num_passes: int
) -> Iterator[Tensor]:
    """Yield the reader's blocks, and report them as pass `pass_index` of `num_passes` equal passes."""
    for block in reader.read_blocks():
        yield block
        if progress and reader.duration_seconds:
            fraction_read = min(reader.num_samples_read / reader.sample_rate / reader.duration_seconds, 1)
            progress((pass_index + fraction_read) / num_passes)
