import os
import shutil
from pathlib import Path

import pytest

from latentmark import LatentmarkError, samples
from latentmark.media.paths import find_media_files, map_output_paths


@pytest.fixture(autouse=True)
def source_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    Path("in/a.wav").touch()


def map_names(sources, target):
    return {str(source): str(output) for source, output in map_output_paths(list(map(Path, sources)), target)}


def test_linked_directory_is_followed():
    Path("elsewhere").mkdir()
    Path("elsewhere/b.MP3").touch()
    Path("in/link").symlink_to("../elsewhere")
    assert map_names(["in"], "out") == {"in/a.wav": "out/a.wav", "in/link/b.MP3": "out/link/b.MP3"}


def test_every_entry_is_collected_or_reported():
    shutil.copy(samples.SPEECH, "in/no-extension")
    Path("in/broken.wav").symlink_to("missing")
    Path("in/cycle").symlink_to(".")
    Path("in/notes.txt").write_text("a transcript\n" * 100)
    Path("in/._a.wav").touch()
    os.mkfifo("in/fifo.wav")
    skipped = []
    files = find_media_files(Path("in"), lambda path, reason: skipped.append(path.name))
    assert [file.name for file in files] == ["a.wav", "broken.wav", "no-extension"]
    assert skipped == ["._a.wav", "cycle", "fifo.wav", "notes.txt"]


def test_unwritable_format_gets_lossless_extension():
    Path("in/a.amr").touch()
    assert map_names(["in"], "out") == {"in/a.amr": "out/a.amr.flac", "in/a.wav": "out/a.wav"}


def test_nested_output_directory_is_not_searched():
    Path("in/out").mkdir()
    Path("in/out/a.wav").touch()
    assert map_names(["in"], "in/out") == {"in/a.wav": "in/out/a.wav"}


def test_file_reached_twice_is_replaced_once():
    Path("in/b.wav").symlink_to("a.wav")
    assert map_names(["in"], "in") == {"in/a.wav": "in/a.wav"}


@pytest.mark.parametrize(("target", "expected"), [("b.wav", "b.wav"), ("out/", "out/a.wav"), ("in", "in/a.wav")])
def test_single_file_target(target, expected):
    assert map_names(["in/a.wav"], target) == {"in/a.wav": expected}


@pytest.mark.parametrize(
    ("sources", "target", "expected_error"),
    [
        (["in", "a.wav"], "out", "would both be written"),
        (["in"], "out.wav", "must be a directory"),
        (["empty"], "out", "no audio files"),
    ],
)
def test_invalid_mapping_raises(sources, target, expected_error):
    Path("empty").mkdir()
    with pytest.raises(LatentmarkError, match=expected_error):
        map_names(sources, target)
