import os
import sys
from typing import NamedTuple

import pytest
import soundfile
from hypothesis import HealthCheck, settings
from support.audio import KEY, SAMPLE_RATE, load_speech
from support.environment import skip_or_fail

from latentmark import Watermarker
from latentmark.cli import main
from latentmark.codecs import Mimi
from latentmark.codecs.loading import DownloadError, resolve_codec_directory

settings.register_profile(
    "seeded", derandomize=True, max_examples=20, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
for variable in [name for name in os.environ if name.startswith("LATENTMARK_") and name != "LATENTMARK_LYRA"]:
    del os.environ[variable]


class CommandResult(NamedTuple):
    status: int
    stdout: str
    stderr: str


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that needs the Mimi download is slow."""
    for item in items:
        if "mimi_directory" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def head_cache_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("heads")
    os.environ["LATENTMARK_CACHE"] = str(directory)
    return directory


@pytest.fixture(scope="session")
def mimi_directory():
    try:
        return resolve_codec_directory(Mimi.repository, None)
    except DownloadError as error:
        skip_or_fail(str(error))


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """A function that runs the command line in this process."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["latentmark", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CommandResult(exit_info.value.code, *capsys.readouterr())

    return run_command


@pytest.fixture(scope="session")
def speech_directory(tmp_path_factory):
    """A directory with five files of 6 s."""
    directory = tmp_path_factory.mktemp("data")
    for index, waveform in enumerate(load_speech(SAMPLE_RATE, 30).reshape(5, -1)):
        soundfile.write(directory / f"{index}.flac", waveform, SAMPLE_RATE)
    return directory


@pytest.fixture(scope="session")
def watermarker():
    return Watermarker(key=KEY, device="cpu")


@pytest.fixture(scope="session")
def speech():
    waveform = load_speech(SAMPLE_RATE)
    waveform.flags.writeable = False
    return waveform


@pytest.fixture
def watermarked_speech(watermarker, speech):
    """`speech` with the message 0xBEEF."""
    return watermarker.embed(speech, SAMPLE_RATE, message=0xBEEF)
