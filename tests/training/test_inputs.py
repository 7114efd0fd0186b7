import os
import shutil

import pytest

from latentmark import LatentmarkError
from latentmark.training.inputs import compute_data_fingerprint


@pytest.fixture
def corpus_copy(speech_directory, tmp_path):
    return shutil.copytree(speech_directory, tmp_path / "copy", copy_function=shutil.copyfile)


def flip_one_bit(directory):
    content = bytearray((directory / "4.flac").read_bytes())
    content[len(content) // 2] ^= 1
    (directory / "4.flac").write_bytes(content)


CORPUS_CHANGES = {
    "modified": flip_one_bit,
    "added": lambda directory: shutil.copy(directory / "0.flac", directory / "5.flac"),
    "removed": lambda directory: (directory / "2.flac").unlink(),
    "reordered": lambda directory: (directory / "0.flac").rename(directory / "9.flac"),
}


def test_fingerprint_ignores_paths_and_other_files(speech_directory, corpus_copy):
    (corpus_copy / "0.flac").rename(corpus_copy / "0-renamed.flac")
    (corpus_copy / "transcript.txt").write_text("not audio")
    assert compute_data_fingerprint([corpus_copy]) == compute_data_fingerprint([speech_directory])


@pytest.mark.parametrize("apply_change", CORPUS_CHANGES.values(), ids=CORPUS_CHANGES)
def test_fingerprint_depends_on_media_files(speech_directory, corpus_copy, apply_change):
    apply_change(corpus_copy)
    assert compute_data_fingerprint([corpus_copy]) != compute_data_fingerprint([speech_directory])


def test_fingerprint_depends_on_sampling_weights(speech_directory):
    first_file = speech_directory / "0.flac"
    assert compute_data_fingerprint([speech_directory, first_file]) != compute_data_fingerprint([speech_directory])


def test_fingerprint_rejects_pipe(tmp_path):
    os.mkfifo(tmp_path / "speech.wav")
    with pytest.raises(LatentmarkError, match="not a regular file"):
        compute_data_fingerprint([tmp_path / "speech.wav"])


def test_fingerprint_names_missing_path(tmp_path):
    with pytest.raises(LatentmarkError, match="missing-corpus"):
        compute_data_fingerprint([tmp_path / "missing-corpus"])
