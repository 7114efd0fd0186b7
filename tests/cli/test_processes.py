"""The command line as a real process: standard input and signals."""

import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import soundfile
from support.audio import SAMPLE_RATE

from latentmark import PUBLIC_KEY, Watermarker, samples

pytestmark = pytest.mark.slow

EMBED_COMMAND = [sys.executable, "-m", "latentmark", "embed", "--message", "5", "--public-key"]


def test_dash_reads_standard_input(tmp_path):
    subprocess.run(
        [*EMBED_COMMAND, "-", tmp_path / "out.flac"], input=samples.SPEECH.read_bytes(), check=True, timeout=120
    )
    assert Watermarker(key=PUBLIC_KEY).detect_file(tmp_path / "out.flac").message == 5


@pytest.mark.parametrize(("signal_number", "num_partial_files"), [(signal.SIGTERM, 0), (signal.SIGKILL, 1)])
def test_no_partial_file_remains_after_signal_and_next_run(
    tmp_path, speech, watermarker, signal_number, num_partial_files
):
    soundfile.write(tmp_path / "long.wav", np.tile(speech, 200), SAMPLE_RATE)
    output_directory = tmp_path / "out"
    output_directory.mkdir()
    with subprocess.Popen([*EMBED_COMMAND, tmp_path / "long.wav", output_directory / "long.wav"]) as process:
        while process.poll() is None and not any(file.stat().st_size for file in output_directory.iterdir()):
            time.sleep(0.01)
        process.send_signal(signal_number)
    assert process.returncode == -signal_number
    assert [file.suffix for file in output_directory.iterdir()] == [".partial"] * num_partial_files
    watermarker.embed_file(samples.SPEECH, output_directory / "next.wav", message=1)
    assert [file.name for file in output_directory.iterdir()] == ["next.wav"]
