import subprocess
import sys

import pytest

from latentmark import samples


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "arguments", "extra"),
    [
        ("gradio", "demo", "app"),
        ("accelerate", "train --data .", "train"),
        ("pesq", f"bench --data {samples.SPEECH.name} --attack none", "bench"),
        ("transformers", "fit encodec --codec .", "codecs"),
        ("speechtokenizer", "fit speechtokenizer --codec .", "speechtokenizer"),
    ],
)
def test_missing_extra_error_has_install_command(module, arguments, extra):
    program = f"import sys; sys.modules[{module!r}] = None; from latentmark.cli import main; main()"
    command = [sys.executable, "-c", program, *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True, cwd=samples.SPEECH.parent)
    assert result.returncode == 2
    assert f'pip install ".[{extra}]"' in result.stderr
    assert "Traceback" not in result.stderr
