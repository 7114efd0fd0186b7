"""The commands other than `bench`, `fit` and `train`."""

import json
import stat
from pathlib import Path

import numpy as np
import pytest
import soundfile
from support.audio import KEY, SAMPLE_RATE

from latentmark import PUBLIC_KEY, Watermarker


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, speech):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LATENTMARK_KEY", KEY)
    soundfile.write("in.wav", speech, SAMPLE_RATE)


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_quickstart_detects_attacked_samples_only(run_cli):
    result = run_cli("quickstart")
    assert result.status == 0
    lines = result.stdout.splitlines()[1:]
    assert ["0xBEEF" in line for line in lines] == [True] * 8 + [False] * 2
    assert ["no mark" in line for line in lines] == [False] * 8 + [True] * 2


def test_embed_attack_detect(run_cli, watermarker):
    assert run_cli("embed", "in.wav", "out.flac", "--message", "0xBEEF").status == 0
    assert watermarker.detect_file("out.flac").message == 0xBEEF
    assert run_cli("attack", "out.flac", "attacked.wav", "noise:25+mp3:32,times=2").status == 0
    result = run_cli("detect", "attacked.wav")
    assert result.status == 0
    assert "message 0xBEEF" in result.stdout
    assert run_cli("detect", "in.wav").status == 1
    assert run_cli("detect", "attacked.wav", "--public-key").status == 1


def test_directory_continues_past_failed_file(run_cli, speech):
    Path("in/nested").mkdir(parents=True)
    soundfile.write("in/nested/one.wav", speech, SAMPLE_RATE)
    soundfile.write("in/two.flac", speech, SAMPLE_RATE)
    Path("in/bad.wav").write_text("not audio")
    result = run_cli("embed", "in", "out", "--message", "4000000000", "--bits", "32", "--json")
    assert result.status == 2
    assert ["error" in row for row in parse_json_lines(result.stdout)] == [True, False, False]
    assert "bad.wav" in result.stderr
    assert "1 of 3 files failed" in result.stderr
    result = run_cli("detect", "out", "--json")
    assert result.status == 0
    rows = parse_json_lines(result.stdout)
    assert [(row["message"], row["bits"], len(row["segments"])) for row in rows] == [(4_000_000_000, 32, 1)] * 2


def test_directory_reports_skipped_files_and_writes_other_extensions(run_cli, watermarker):
    Path("in").mkdir()
    Path("in.wav").rename("in/take.001")
    Path("in/notes.txt").write_text("a transcript")
    result = run_cli("embed", "in", "out", "--message", "5")
    assert result.status == 0
    assert "skipped in/notes.txt" in result.stderr
    assert watermarker.detect_file("out/take.001.flac").message == 5


def test_bitrate_option_sets_file_size(run_cli, speech):
    assert run_cli("embed", "in.wav", "out.mp3", "--message", "5", "--bitrate", "48").status == 0
    kbps = Path("out.mp3").stat().st_size * 8 / 1000 / (len(speech) / SAMPLE_RATE)
    assert kbps == pytest.approx(48, rel=0.1)


def test_embed_writes_nothing_if_verification_fails(run_cli):
    soundfile.write("silent.wav", np.zeros(3 * SAMPLE_RATE), SAMPLE_RATE)
    result = run_cli("embed", "silent.wav", "out.wav", "--message", "1")
    assert result.status == 2
    assert "read back" in result.stderr
    assert not Path("out.wav").exists()


def test_detect_names_the_matching_key_file(run_cli, watermarked_speech):
    soundfile.write("watermarked.wav", watermarked_speech, SAMPLE_RATE)
    Path("current").write_text(f"{KEY} \r\n")
    Path("old").write_text("another")
    result = run_cli("detect", "watermarked.wav", "--key-file", "old", "--key-file", "current", "--json")
    assert result.status == 0
    assert json.loads(result.stdout)["key_name"] == "current"


def test_key_variable_is_stripped(run_cli, watermarker, monkeypatch):
    monkeypatch.setenv("LATENTMARK_KEY", f"{KEY}\r")
    assert run_cli("embed", "in.wav", "out.wav", "--message", "5").status == 0
    assert watermarker.detect_file("out.wav").message == 5


def test_keygen_prints_a_new_key_each_time(run_cli):
    assert run_cli("keygen").stdout != run_cli("keygen").stdout


def test_keygen_writes_private_file_and_never_replaces_it(run_cli):
    assert run_cli("keygen", "--out", "key").status == 0
    key = Path("key").read_text()
    assert stat.S_IMODE(Path("key").stat().st_mode) == 0o600
    assert run_cli("keygen", "--out", "key").status == 2
    assert Path("key").read_text() == key
    run_cli("embed", "in.wav", "out.wav", "--message", "7", "--key-file", "key")
    assert Watermarker(key=key).detect_file("out.wav").message == 7


def test_public_key_option(run_cli):
    run_cli("embed", "in.wav", "out.wav", "--message", "7", "--public-key")
    assert Watermarker(key=PUBLIC_KEY).detect_file("out.wav").message == 7


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ("embed in.wav out.wav --message 65536", "0 to 65535"),
        ("embed in.wav out.wav --message beef", "must be a number"),
        ("embed in.wav in.wav --message 1", "already exists"),
        ("embed in.wav out.xyz --message 1", ".flac"),
        ("embed in.wav out.wav --message 1 --backend nope", "nope"),
        (f"embed in.wav {'n' * 300}.wav --message 1", "too long"),
        (f"detect {'n' * 300}.wav", "too long"),
        ("detect missing.wav", "cannot be read"),
        ("detect in.wav --key-file missing", "key file"),
        ("attack in.wav out.wav nope", "unknown attack"),
        ("attack in.wav out.wav fast:0.5,times=50", "longer than"),
        ("fit waveform", "no head"),
        ("bench", "--data"),
        ("space", "--out"),
    ],
    ids=lambda value: value[:50],
)
def test_error_names_its_cause(run_cli, arguments, expected_error):
    result = run_cli(*arguments.split())
    assert result.status == 2
    assert expected_error in result.stderr
    assert "Traceback" not in result.stderr
    assert KEY not in result.stderr


def test_missing_key_is_an_error(run_cli, monkeypatch):
    monkeypatch.delenv("LATENTMARK_KEY")
    result = run_cli("detect", "in.wav")
    assert result.status == 2
    assert "keygen" in result.stderr


def test_control_characters_in_file_name_are_escaped(run_cli):
    name = "a\nb.wav: marked\x1b[2K.wav"
    Path("in.wav").rename(name)
    stdout = run_cli("detect", name).stdout
    assert stdout.count("\n") == 1
    assert "\x1b" not in stdout
