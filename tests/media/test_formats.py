from pathlib import Path

import pytest

from latentmark import LatentmarkError
from latentmark.media.formats import MEDIA_EXTENSIONS, get_output_format, get_writable_extension


def test_only_codecs_without_an_encoder_change_extension():
    replacements = {extension: get_writable_extension(extension) for extension in MEDIA_EXTENSIONS}
    changed = {extension: writable for extension, writable in replacements.items() if writable != extension}
    assert changed == {".amr": ".flac", ".awb": ".flac", ".spx": ".flac"}


def test_writable_extension_keeps_its_case():
    assert get_writable_extension(".WAV") == ".WAV"


@pytest.mark.parametrize("name", ["a.txt", "a.amr", "wav"])
def test_unknown_extension_raises_with_the_valid_ones(name):
    with pytest.raises(LatentmarkError, match=r"must end in one of \.wav"):
        get_output_format(Path(name))
