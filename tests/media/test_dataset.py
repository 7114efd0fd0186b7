import numpy as np
import pytest
import soundfile

from latentmark import LatentmarkError
from latentmark.media.dataset import RandomCropDataset

SAMPLE_RATE = 16_000


def write_constant_files(directory, durations_seconds):
    """Every sample of file i is (i + 1) / 8, so a crop shows where it came from."""
    for index, duration_seconds in enumerate(durations_seconds):
        samples = np.full(round(duration_seconds * SAMPLE_RATE), (index + 1) / 8)
        soundfile.write(directory / f"{index}.wav", samples, SAMPLE_RATE)


def sample_file_indices(dataset, num_crops):
    rng = np.random.default_rng(0)
    return [round(8 * dataset.sample_crop(rng, 100).mean().item()) - 1 for _ in range(num_crops)]


def test_files_are_sampled_in_proportion_to_their_duration(tmp_path):
    write_constant_files(tmp_path, [0.1, 0.3])
    assert np.mean(sample_file_indices(RandomCropDataset([tmp_path], SAMPLE_RATE), 400)) == pytest.approx(
        0.75, abs=0.06
    )


def test_short_file_is_zero_padded(tmp_path):
    write_constant_files(tmp_path, [0.01])
    crop = RandomCropDataset([tmp_path], SAMPLE_RATE).sample_crop(np.random.default_rng(0), 200)
    assert crop.tolist() == [0.125] * 160 + [0] * 40


def test_split_shares_no_file_when_a_directory_is_listed_twice(tmp_path):
    write_constant_files(tmp_path, [0.1] * 5)
    training, validation = RandomCropDataset([tmp_path, tmp_path], SAMPLE_RATE).split(0.1)
    training_indices = set(sample_file_indices(training, 40))
    validation_indices = set(sample_file_indices(validation, 40))
    assert len(validation_indices) == 1
    assert training_indices == set(range(5)) - validation_indices


def test_split_of_one_file_raises(tmp_path):
    write_constant_files(tmp_path, [0.1])
    with pytest.raises(LatentmarkError, match="two files"):
        RandomCropDataset([tmp_path], SAMPLE_RATE).split(0.1)
