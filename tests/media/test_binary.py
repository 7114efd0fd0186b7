import os
import re

import pytest

from latentmark.media.binary import READ_SIZE, SplicedFile, iterate_matches


@pytest.mark.parametrize("offset", [0, READ_SIZE - 4, READ_SIZE - 2, READ_SIZE, READ_SIZE + 1])
def test_match_is_found_once_at_any_alignment(tmp_path, offset):
    path = tmp_path / "input"
    path.write_bytes(bytes(offset) + b"RIFF" + bytes(10))
    with path.open("rb") as file:
        assert list(iterate_matches(file, re.compile(b"RIFF"), 0, offset + 14)) == [offset]


@pytest.mark.parametrize(
    ("offset", "whence", "expected"), [(0, os.SEEK_SET, b"78ab012"), (-4, os.SEEK_END, b"b012"), (9, os.SEEK_SET, b"")]
)
def test_spliced_file_concatenates_ranges_and_bytes(tmp_path, offset, whence, expected):
    path = tmp_path / "input"
    path.write_bytes(b"0123456789")
    with path.open("rb") as file:
        view = SplicedFile(file, [range(7, 9), b"", b"ab", range(3)])
        view.seek(offset, whence)
        assert view.readall() == expected
