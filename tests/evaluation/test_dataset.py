import numpy as np
import pytest
import torch

from latentmark import LatentmarkError
from latentmark.evaluation.dataset import sample_clips


def test_smaller_sample_is_prefix_of_larger_sample(speech_directory):
    """Runs with different values of --clips are compared on this basis."""
    smaller = sample_clips(speech_directory, 1.0, 2, np.random.default_rng(0))
    larger = sample_clips(speech_directory, 1.0, None, np.random.default_rng(0))
    assert len(larger) == 5
    torch.testing.assert_close([clip.waveform for clip in smaller], [clip.waveform for clip in larger[:2]])


def test_sample_clips_raises_if_every_file_is_too_short(speech_directory):
    with pytest.raises(LatentmarkError, match="at least 7 s"):
        sample_clips(speech_directory, 7.0, None, np.random.default_rng(0))
