"""Detection in every audio track of a file."""

from contextlib import nullcontext
from pathlib import Path

from latentmark.detection.base import Detector
from latentmark.media.progress import ProgressCallback, read_blocks_with_progress
from latentmark.media.reader import open_audio_file
from latentmark.results import Detection


def detect_in_file(detector: Detector, path: Path, progress: ProgressCallback | None = None) -> Detection:
    """Run detector over all audio tracks, for one result. path is opened only once, because it may be a pipe."""
    duration_seconds = 0.0
    with open_audio_file(path) as first_reader:
        for track_index in range(first_reader.num_tracks):
            with first_reader.open_track(track_index) if track_index > 0 else nullcontext(first_reader) as reader:
                blocks = read_blocks_with_progress(reader, progress, track_index, reader.num_tracks)
                detector.process_track(blocks, reader.sample_rate)
                duration_seconds = max(duration_seconds, reader.num_samples_read / reader.sample_rate)
    return detector.get_detection(duration_seconds)
