"""Runs `python app.py`, and uses it through a real browser and through its API."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import soundfile
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError
from playwright.sync_api import expect, sync_playwright
from support.audio import SAMPLE_RATE, load_speech
from support.environment import REPOSITORY_ROOT, skip_or_fail

from latentmark import PUBLIC_KEY, Watermarker

pytestmark = pytest.mark.slow

KEY_SUBSTRING = "hunter2"  # it is unchanged by HTML, URL and repr escaping
SECRET_KEY = f"a visitor's <b>{KEY_SUBSTRING}</b>"
TIMEOUT_SECONDS = 120
CHROMIUM_ARGUMENTS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--use-fake-device-for-media-stream",
    "--use-fake-ui-for-media-stream",
]
expect.set_options(timeout=1000 * TIMEOUT_SECONDS)


class Server(NamedTuple):
    url: str
    log_path: Path
    temporary_directory: Path


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until_ready(server, process):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        try:
            urllib.request.urlopen(f"{server.url}config").close()
            return
        except OSError:
            time.sleep(0.2)
    pytest.fail(f"the server did not start:\n{server.log_path.read_text()}")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server on which EnCodec cannot be loaded."""
    directory = tmp_path_factory.mktemp("server")
    port = find_free_port()
    server = Server(f"http://127.0.0.1:{port}/", directory / "log", directory / "tmp")
    server.temporary_directory.mkdir()
    environment = os.environ | {
        "GRADIO_SERVER_PORT": str(port),
        "TMPDIR": str(server.temporary_directory),
        "LATENTMARK_ENCODEC": str(directory / "nonexistent"),
        "PYTHONUNBUFFERED": "1",
    }
    command = [sys.executable, REPOSITORY_ROOT / "app.py"]
    with (
        server.log_path.open("w") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log, cwd=directory) as process,
    ):
        try:
            wait_until_ready(server, process)
            yield server
        finally:
            process.kill()


@pytest.fixture
def client(server, tmp_path):
    return Client(server.url, verbose=False, analytics_enabled=False, download_files=tmp_path)


@pytest.fixture
def speech_path(tmp_path, speech):
    soundfile.write(tmp_path / "speech.wav", speech, SAMPLE_RATE)
    return tmp_path / "speech.wav"


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if executable is None:
        skip_or_fail("needs Chromium on the PATH")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium's sandbox does not run as root
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=executable, args=CHROMIUM_ARGUMENTS, chromium_sandbox=not is_root
        )


@pytest.fixture
def open_page(browser, server):
    """A function that opens the demo as a new visitor. A request to any other host is blocked, and fails the test."""
    contexts = []
    external_urls = []

    def block_request(route):
        external_urls.append(route.request.url)
        route.abort()

    def open_new_page(**context_options):
        contexts.append(browser.new_context(**context_options))
        page = contexts[-1].new_page()
        page.route(lambda url: url.startswith("http") and not url.startswith(server.url), block_request)
        page.goto(server.url)
        expect(page.locator("#embed")).to_be_visible()
        return page

    yield open_new_page
    for context in contexts:
        context.close()
    assert external_urls == []


def upload_file(page, element_id, path):
    clear_button = page.locator(f"#{element_id}").get_by_label("Clear", exact=True)
    if element_id == "source":  # it initially holds a sample
        clear_button.click()
    page.locator(f"#{element_id} input[type=file]").set_input_files(path)
    expect(clear_button).to_be_visible()


def select_backend(page, name):
    page.get_by_text("Backend, size and strength").click()
    page.click("#backend input")
    page.get_by_role("option", name=f"{name}:").click()


def click_embed(page, expected_message="0xBEEF"):
    page.click("#embed")
    expect(page.locator("#status")).to_contain_text(f"Watermarked with {expected_message}")
    expect(page.locator("#detect-audio").get_by_label("Clear", exact=True)).to_be_visible()


def click_attack(page):
    with page.expect_response(lambda response: "attacked.wav" in response.url, timeout=1000 * TIMEOUT_SECONDS):
        page.click("#attack")
    page.wait_for_timeout(300)


def click_and_expect_error(page, button_selector, expected_text):
    page.click(button_selector)
    toast = page.locator(".toast-body", has_text=expected_text)
    expect(toast).to_be_visible()
    assert "/gradio/" not in toast.inner_text(), "the error shows a path on the server"


@pytest.mark.usefixtures("mimi_directory")
def test_embed_attack_and_detect(open_page, tmp_path, run_cli, monkeypatch):
    page = open_page()
    stereo = np.outer(load_speech(44100, 5), [0.2, 0.1])
    soundfile.write(tmp_path / "my <i>voice.flac", stereo, 44100)
    upload_file(page, "source", tmp_path / "my <i>voice.flac")
    page.fill("#message input", "4660")
    page.fill("#key input", SECRET_KEY)
    click_embed(page, "0x1234")
    expect(page.locator("#spectrograms img")).to_have_count(3)
    expect(page.locator("#quality")).to_contain_text("PESQ")

    with page.expect_download() as download:
        page.click("#download")
    watermarked, sample_rate = soundfile.read(download.value.path())
    assert watermarked.shape == stereo.shape
    assert sample_rate == 44100
    np.testing.assert_allclose(watermarked.std(0), stereo.std(0), rtol=0.03)
    monkeypatch.setenv("LATENTMARK_KEY", SECRET_KEY)
    assert "0x1234" in run_cli("detect", download.value.path()).stdout

    expect(page.locator("#chain input")).to_have_value("mimi:32")
    click_attack(page)
    page.click("#detect")
    expect(page.locator("#detection")).to_contain_text("Watermarked with 0x1234")
    expect(page.locator("#detection")).to_contain_text("16 of 16 bits match")
    expect(page.locator("#detection .lm-lane i")).to_have_count(1)

    page.fill("#detect-key input", "another")
    page.click("#detect")
    expect(page.locator("#detection")).to_contain_text("No watermark found")

    second_page = open_page()
    expect(second_page.locator("#key input")).to_have_value(PUBLIC_KEY)
    click_and_expect_error(second_page, "#attack", "embed a watermark in step 1 first")
    assert KEY_SUBSTRING not in second_page.content()
    assert KEY_SUBSTRING not in page.evaluate("JSON.stringify(localStorage)")


@pytest.mark.usefixtures("mimi_directory")
def test_keyless_backend_rejects_key_and_selects_its_detector(open_page):
    page = open_page()
    select_backend(page, "deltamark-mimi")
    page.fill("#key input", SECRET_KEY)
    click_and_expect_error(page, "#embed", "has no key")
    page.fill("#key input", "")
    click_embed(page)

    expect(page.locator("#detect-backend").get_by_label("deltamark-mimi")).to_be_checked()
    page.click("#detect")
    expect(page.locator("#detection")).to_contain_text("16 of 16 bits match")
    expect(page.locator("#detection")).to_contain_text("calibration clips")

    page.locator("#detect-backend").get_by_label("neumark-mimi").check()
    page.click("#detect")
    expect(page.locator("#detection")).to_contain_text("No watermark of this backend found")


def test_detection_uses_output_of_built_chain(open_page):
    page = open_page()
    click_embed(page)
    page.get_by_text("attacks to the chain").click()
    page.get_by_role("button", name="Clear the chain").click()
    expect(page.locator("#chain input")).to_have_value("")
    page.get_by_label("snr").fill("-30")
    page.get_by_role("button", name="Add to the chain").click()
    expect(page.locator("#chain input")).to_have_value("noise:snr=-30")
    click_attack(page)
    page.click("#detect")
    expect(page.locator("#detection")).to_contain_text("No watermark found")


@pytest.mark.usefixtures("mimi_directory")
def test_attack_suite_shows_table_and_plot(open_page, tmp_path):
    page = open_page()
    soundfile.write(tmp_path / "short.wav", load_speech(SAMPLE_RATE, 3), SAMPLE_RATE)
    upload_file(page, "source", tmp_path / "short.wav")
    click_embed(page)
    page.click("#suite")

    def locate_outcome(chain_text):
        return page.locator("#table tr", has_text=chain_text).locator(".lm-pill")

    expect(locate_outcome("mp3:32")).to_have_text("decoded")
    expect(locate_outcome("mimi:32")).to_have_text("decoded")
    expect(locate_outcome("encodec:6")).to_have_text("not run")
    expect(page.locator("#plot").locator("canvas, svg.marks")).to_be_visible()


def test_uploaded_file_is_detected_on_narrow_screen(open_page, tmp_path, speech):
    watermarker = Watermarker(key=PUBLIC_KEY)
    first, second = watermarker.embed_batch([speech, speech], SAMPLE_RATE, messages=[1, 2])
    soundfile.write(tmp_path / "spliced.mp3", np.concatenate([first, speech, second]), SAMPLE_RATE)
    page = open_page(viewport={"width": 375, "height": 700})
    upload_file(page, "detect-audio", tmp_path / "spliced.mp3")
    page.click("#detect")
    expect(page.locator("#detection .lm-lane i")).to_have_text(["0x0001", "0x0002"])
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_page_shows_errors_and_keeps_working(open_page, tmp_path):
    page = open_page()
    page.fill("#message input", "70000")
    click_and_expect_error(page, "#embed", "0 to 65535")
    page.fill("#message input", "0xBEEF")
    click_embed(page)

    page.fill("#chain input", "<img src=x id=injected>")
    click_and_expect_error(page, "#attack", "unknown attack '<img src=x id=injected>'")
    expect(page.locator("#injected")).to_have_count(0)
    page.fill("#chain input", "mp3:times=99")
    click_and_expect_error(page, "#attack", "at most 12 passes")

    select_backend(page, "encodec")
    click_and_expect_error(page, "#embed", "neither a directory nor a Hub id")
    page.click("#detect")
    expect(page.locator("#detection")).to_contain_text("Watermarked with 0xBEEF")

    (tmp_path / "bad.wav").write_text("not audio")
    upload_file(page, "source", tmp_path / "bad.wav")
    click_and_expect_error(page, "#embed", "bad.wav: the file is not audio")
    soundfile.write(tmp_path / "long.flac", np.zeros(61 * 8000), 8000)
    upload_file(page, "source", tmp_path / "long.flac")
    click_and_expect_error(page, "#embed", "limit of 60 seconds")


def test_api_has_documented_endpoints(client):
    endpoints = client.view_api(return_format="dict")["named_endpoints"]
    parameter_names = {
        name: [parameter["parameter_name"] for parameter in endpoint["parameters"]]
        for name, endpoint in endpoints.items()
    }
    assert parameter_names == {
        "/embed": ["audio", "message", "key", "backend", "bits", "strength"],
        "/detect": ["audio", "key", "backend"],
    }
    assert client.config["analytics_enabled"] is False


def test_api_embeds_and_detects(client, server, speech_path):
    watermarked = client.predict(handle_file(speech_path), message="0xCAFE", key=SECRET_KEY, api_name="/embed")
    assert client.predict(handle_file(watermarked), key=SECRET_KEY, api_name="/detect")["message"] == 0xCAFE
    assert not client.predict(handle_file(watermarked), api_name="/detect")["detected"]
    remaining_paths = server.temporary_directory.rglob("*.wav")
    # Only Gradio's own copies remain, and those expire.
    assert {path.relative_to(server.temporary_directory).parts[0] for path in remaining_paths} == {"gradio"}


def test_documented_example_runs(server, speech_path):
    page_text = (REPOSITORY_ROOT / "docs" / "demo.md").read_text(encoding="utf-8")
    [program] = re.findall(r"^```py\n(.*?)^```", page_text, re.MULTILINE | re.DOTALL)
    program, num_replacements = re.subn(r"http://127\.0\.0\.1:7860", server.url, program)
    assert num_replacements == 1
    environment = os.environ | {"GRADIO_TEMP_DIR": str(speech_path.parent)}
    output = subprocess.check_output(
        [sys.executable, "-c", program], cwd=speech_path.parent, env=environment, text=True
    )
    assert output == "48879\n"


# The last two tests also see the log output of all tests before them.
def test_log_contains_no_key(client, server, speech_path):
    audio = handle_file(speech_path)
    client.predict(audio, key=SECRET_KEY, api_name="/embed")
    client.predict(audio, key=SECRET_KEY, api_name="/detect")
    with pytest.raises(AppError, match="0 to 65535"):
        client.predict(audio, message="70000", key=SECRET_KEY, api_name="/embed")
    with pytest.raises(AppError, match="neither a directory nor a Hub id"):
        client.predict(audio, key=SECRET_KEY, backend="encodec", api_name="/embed")

    log = server.log_path.read_text()
    assert server.url.rstrip("/") in log, "the server's output was not captured"
    assert KEY_SUBSTRING not in log


def test_log_contains_no_traceback(server):
    assert "Traceback" not in server.log_path.read_text()
