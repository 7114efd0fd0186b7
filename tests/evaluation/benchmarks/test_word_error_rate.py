import json

import pytest
import soundfile
from support.environment import skip_or_fail

from latentmark import samples

TRANSCRIPT = (
    "THIS VOICE WAS MADE BY A COMPUTER IT CARRIES A HIDDEN NUMBER WHICH YOU CAN READ BACK "
    "EVEN AFTER A NEURAL CODEC HAS REBUILT THE SOUND"
)


@pytest.fixture
def data_directory(tmp_path):
    directory = tmp_path / "speech"
    directory.mkdir()
    soundfile.write(directory / "a.flac", *soundfile.read(samples.LOW_SPEECH))
    return directory


def test_missing_transcripts_raise(run_cli, data_directory):
    assert "*.trans.txt" in run_cli("bench", "words", "--data", data_directory).stderr


def test_transcript_with_invalid_utf8_raises(run_cli, data_directory):
    (data_directory / "a.trans.txt").write_text("a WORDS", encoding="utf-16")
    assert "a.trans.txt cannot be read as UTF-8" in run_cli("bench", "words", "--data", data_directory).stderr


@pytest.mark.slow
def test_unspoken_words_count_as_errors(run_cli, data_directory, tmp_path):
    (data_directory / "a.trans.txt").write_text(f"a {TRANSCRIPT} AND FIVE WORDS NEVER SAID\n", encoding="utf-8-sig")
    json_path = tmp_path / "report.json"
    options = ["--data", data_directory, "--recogniser", "openai/whisper-tiny", "--json", json_path]
    result = run_cli("bench", "words", *options)
    if "could not be loaded" in result.stderr:
        skip_or_fail(result.stderr)
    report = json.loads(json_path.read_text())
    assert 5 <= round(report["error_rates"]["marked"] * report["words"]) <= 8
