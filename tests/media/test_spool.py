"""Pipes, standard input and devices as sources."""

import contextlib
import itertools
import os
import socket
import stat
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
from support.media_files import build_file, build_wav, generate_noise, read_content, read_samples, to_floats

from latentmark import LatentmarkError
from latentmark.media import spool
from latentmark.media.reader import open_audio_file

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs named pipes and /dev")


@pytest.fixture(autouse=True)
def spool_directory(tmp_path, monkeypatch):
    directory = tmp_path / "spool"
    directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory


def write_in_thread(open_output, chunks):
    def write_chunks():
        with contextlib.suppress(BrokenPipeError), open_output() as output:
            output.writelines(chunks)

    threading.Thread(target=write_chunks, daemon=True).start()


def create_fifo(directory, chunks):
    path = directory / "fifo"
    os.mkfifo(path)
    write_in_thread(lambda: path.open("wb"), chunks)
    return path


@contextlib.contextmanager
def replace_standard_input(descriptor):
    saved_descriptor = os.dup(0)
    os.dup2(descriptor, 0)
    os.close(descriptor)
    try:
        yield
    finally:
        os.dup2(saved_descriptor, 0)
        os.close(saved_descriptor)


def create_socket_pair():
    return [end.detach() for end in socket.socketpair()]


@pytest.mark.parametrize("format_name", ["streamed_wav", "flac", "mp3", "opus", "m4a", "live_webm"])
def test_fifo_gives_the_same_samples_as_a_file(tmp_path, format_name):
    content = build_file(format_name)
    np.testing.assert_array_equal(read_samples(create_fifo(tmp_path, [content])), read_content(tmp_path, content))


@pytest.mark.parametrize("create_descriptors", [os.pipe, create_socket_pair])
def test_standard_input_is_read(create_descriptors):
    read_descriptor, write_descriptor = create_descriptors()
    write_in_thread(lambda: os.fdopen(write_descriptor, "wb"), [build_file("wav")])
    with replace_standard_input(read_descriptor):
        samples = read_samples(Path("/dev/stdin"))
    np.testing.assert_array_equal(samples, to_floats(generate_noise()))


@pytest.mark.parametrize("format_name", ["wav", "mp3"])
def test_pipe_longer_than_the_probe_is_copied_to_a_private_file(tmp_path, spool_directory, monkeypatch, format_name):
    monkeypatch.setattr(spool, "READ_SIZE", 1000)
    monkeypatch.setattr(spool, "PROBE_SIZE", 5000)
    with open_audio_file(create_fifo(tmp_path, [build_file(format_name)])) as reader:
        assert reader.path.read_bytes() == build_file(format_name)
        assert stat.S_IMODE(reader.path.stat().st_mode) == 0o600
    assert list(spool_directory.iterdir()) == []


def test_error_names_the_pipe_and_leaves_no_copy(tmp_path, spool_directory):
    path = create_fifo(tmp_path, [build_file("wav")[:5000]])
    with pytest.raises(LatentmarkError) as error_info:
        read_samples(path)
    assert str(error_info.value).startswith(f"{path}: the file is truncated")
    assert list(spool_directory.iterdir()) == []


@pytest.mark.parametrize("chunk", [bytes(4096), b"y\n" * 2048], ids=["zeros", "text"])
def test_endless_pipe_of_other_data_raises(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(spool, "MAX_SPOOL_SIZE", 2 * spool.PROBE_SIZE)
    with pytest.raises(LatentmarkError, match="not audio"):
        read_samples(create_fifo(tmp_path, itertools.repeat(chunk)))


def test_endless_pipe_of_audio_raises_at_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "MAX_SPOOL_SIZE", 2 * spool.PROBE_SIZE)
    chunks = itertools.chain([build_wav(generate_noise(), data_size=0xFFFFFFFF)], itertools.repeat(bytes(4096)))
    with pytest.raises(LatentmarkError, match="exceeds the limit"):
        read_samples(create_fifo(tmp_path, chunks))


def test_missing_temporary_directory_is_named_as_the_cause(tmp_path, spool_directory):
    spool_directory.rmdir()
    with pytest.raises(LatentmarkError, match="cannot be copied to a temporary file: No such file"):
        read_samples(create_fifo(tmp_path, [build_file("wav")]))


@pytest.mark.parametrize("device", ["/dev/zero", "/dev/urandom", "/dev/null"])
def test_device_raises(device):
    with pytest.raises(LatentmarkError, match="another device"):
        read_samples(Path(device))
