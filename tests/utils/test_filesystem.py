import os
import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from latentmark import LatentmarkError
from latentmark.utils import filesystem
from latentmark.utils.filesystem import write_atomically, write_bytes_atomically


def test_failure_keeps_target_and_removes_partial_file(tmp_path):
    target = tmp_path / "out"
    target.write_text("old")
    with pytest.raises(ZeroDivisionError), write_atomically(target, overwrite=True) as partial_path:
        partial_path.write_text("new")
        raise ZeroDivisionError
    assert target.read_text() == "old"
    assert list(tmp_path.iterdir()) == [target]


def test_os_error_from_block_propagates_and_new_directories_are_removed(tmp_path):
    with pytest.raises(BrokenPipeError), write_atomically(tmp_path / "a" / "b" / "out", overwrite=False):
        raise BrokenPipeError
    assert list(tmp_path.iterdir()) == []


def test_target_created_during_write_is_not_replaced(tmp_path):
    target = tmp_path / "out"
    with pytest.raises(LatentmarkError, match="already exists"), write_atomically(target, overwrite=False):
        target.write_text("another writer")
    assert target.read_text() == "another writer"


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_replacement_keeps_mode_and_updates_modification_time(tmp_path, mode):
    target = tmp_path / "out"
    target.write_text("old")
    target.chmod(mode)
    os.utime(target, (0, 0))
    with write_atomically(target, overwrite=True) as partial_path:
        assert stat.S_IMODE(partial_path.stat().st_mode) == 0o600
    assert stat.S_IMODE(target.stat().st_mode) == mode
    assert target.stat().st_mtime > 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change a file's owner")
def test_replacement_keeps_owner_and_group(tmp_path):
    target = tmp_path / "out"
    target.write_text("old")
    os.chown(target, 1234, 5678)
    write_bytes_atomically(target, b"new")
    assert (target.stat().st_uid, target.stat().st_gid) == (1234, 5678)


def test_symbolic_link_is_followed(tmp_path):
    (tmp_path / "file").write_text("old")
    (tmp_path / "link").symlink_to("file")
    write_bytes_atomically(tmp_path / "link", b"new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "file").read_text() == "new"


@pytest.mark.parametrize(
    ("name", "expected_error"),
    [
        ("cycle", "symbolic links"),
        ("n" * 300, "too long"),
        ("file/out", "Not a directory"),
        ("fifo", "not a regular file"),
        ("null\0character", "null character"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_unwritable_target_raises_with_cause(tmp_path, name, expected_error):
    (tmp_path / "cycle").symlink_to("cycle")
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(LatentmarkError, match=expected_error):
        write_bytes_atomically(tmp_path / name, b"")


def test_cleanup_removes_abandoned_partial_file_but_not_live_one(tmp_path, monkeypatch):
    monkeypatch.setattr(filesystem, "MAX_CLEANUP_TIME_FRACTION", 1)
    abandoned_path = tmp_path / ".latentmark-0123456789ab.partial"
    with write_atomically(tmp_path / "first", overwrite=False) as live_path:
        abandoned_path.touch()
        write_bytes_atomically(tmp_path / "second", b"")
        assert live_path.exists()
        assert not abandoned_path.exists()


def test_concurrent_writers_do_not_interfere(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda index: write_bytes_atomically(tmp_path / "new" / str(index), bytes([index])), range(64)))
    assert {int(path.name): path.read_bytes()[0] for path in (tmp_path / "new").iterdir()} == {n: n for n in range(64)}


@pytest.mark.parametrize("handler", [signal.SIG_DFL, signal.SIG_IGN, signal.default_int_handler])
def test_sigterm_handler_of_the_program_is_kept(tmp_path, handler):
    previous_handler = signal.signal(signal.SIGTERM, handler)
    try:
        with write_atomically(tmp_path / "out", overwrite=False):
            assert (signal.getsignal(signal.SIGTERM) == handler) == (handler != signal.SIG_DFL)
        assert signal.getsignal(signal.SIGTERM) == handler
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
