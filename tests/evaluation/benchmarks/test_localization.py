import pytest

from latentmark import Segment
from latentmark.evaluation.benchmarks.localization import compute_iou


@pytest.mark.slow
def test_segments_overlap_chunks_for_random_and_sequential_messages(run_bench, speech_directory):
    report = run_bench("splices", "--data", speech_directory, "--edits", 3, "--attack", "none").report
    assert report["attacks"]["none"]["overlap"]["value"] > 0.85
    assert report["sequential_messages"]["none"]["overlap"]["value"] > 0.85


def test_iou_counts_only_segments_with_given_message():
    segments = [Segment(1, 3, 7, 16, None, 0), Segment(0, 2, 8, 16, None, 0)]
    assert compute_iou(0, 2, 7, segments) == pytest.approx(1 / 3)
