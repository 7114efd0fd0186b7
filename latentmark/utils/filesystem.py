"""Atomic file output: a target is either replaced completely or left as it was."""

import os
import secrets
import shutil
import signal
import stat
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from itertools import takewhile
from pathlib import Path

from latentmark.errors import LatentmarkError

if sys.platform != "win32":
    import fcntl

PARTIAL_PREFIX = ".latentmark-"
PARTIAL_SUFFIX = ".partial"
# Listing a directory costs time in proportion to its size. Spacing the listings by their own duration keeps a
# batch of many files linear.
MAX_CLEANUP_TIME_FRACTION = 0.05

# The process id is part of each entry, because a forked child inherits this set and must not remove its parent's files.
_temporary_files: set[tuple[int, Path]] = set()


@contextmanager
def write_atomically(target: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary path beside `target`, and rename it to `target` if the block succeeds.

    A replaced file keeps its owner, mode and extended attributes, and a symbolic link is followed. On failure, the
    temporary file and any directories created for it are removed. Exceptions from the block propagate unchanged: wrap
    the block's own file operations in `translate_write_errors`.

    Raises:
        LatentmarkError: `target` exists and `overwrite` is false, or it cannot be written.
    """
    with ExitStack() as stack:
        with translate_write_errors(target):
            resolved_target = Path(os.path.realpath(target))
            is_replacement = _check_target(target, overwrite) is not None
            stack.enter_context(_create_directories(resolved_target.parent))
            _remove_abandoned_files(resolved_target.parent)
            # The file being replaced may be private, so its replacement is private until it is complete.
            mode = 0o600 if is_replacement else 0o666
            partial_path = stack.enter_context(_create_partial_file(resolved_target.parent, mode))
        yield partial_path
        with translate_write_errors(target):
            with partial_path.open("rb+") as file:
                os.fsync(file.fileno())
            if (target_status := _check_target(target, overwrite)) is not None:
                _copy_permissions(resolved_target, target_status, partial_path)
            partial_path.replace(resolved_target)


def write_bytes_atomically(target: Path, content: bytes) -> None:
    """Create or replace `target` with `content`."""
    with write_atomically(target, overwrite=True) as partial_path, translate_write_errors(target):
        partial_path.write_bytes(content)


@contextmanager
def translate_write_errors(target: Path) -> Iterator[None]:
    """Re-raise an OSError from the block as a LatentmarkError that names `target`."""
    try:
        if "\0" in str(target):
            raise OSError("the path contains a null character")
        yield
    except OSError as error:
        raise LatentmarkError(f"{target} cannot be written: {error.strerror or error}") from error


@contextmanager
def remove_on_exit(path: Path) -> Iterator[None]:
    """Remove the file `path` when the block ends, or when SIGTERM ends the process during the block.

    A signal handler is installed only for the duration of the block, and only if the program has none of its own.
    Python allows that in the main thread alone.
    """
    entry = (os.getpid(), path)
    is_main_thread = threading.current_thread() is threading.main_thread()
    installs_handler = is_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    _temporary_files.add(entry)
    if installs_handler:
        signal.signal(signal.SIGTERM, _handle_termination)
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        _temporary_files.discard(entry)
        if installs_handler and signal.getsignal(signal.SIGTERM) is _handle_termination:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def is_directory(path: str | os.PathLike[str]) -> bool:
    """Unlike `Path.is_dir`, return False for a name that is too long, instead of raising an error that quotes it."""
    return os.path.isdir(path)  # noqa: PTH112


def _handle_termination(signal_number: int, _frame: object) -> None:
    for process_id, path in list(_temporary_files):
        if process_id == os.getpid():
            with suppress(OSError):
                path.unlink()
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)
    sys.exit(128 + signal_number)  # the default action does not apply to process 1 of a container


def _check_target(target: Path, overwrite: bool) -> os.stat_result | None:
    """Return the status of `target` if it exists and may be replaced, or None if it does not exist."""
    try:
        status = target.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        raise LatentmarkError(f"{target} cannot be written: it is not a regular file")
    if not overwrite:
        raise LatentmarkError(f"{target} already exists; pass overwrite=True or --overwrite")
    return status


@contextmanager
def _create_directories(directory: Path) -> Iterator[None]:
    """Create `directory` and its parents. Afterwards, remove those that were created and are still empty."""
    missing_directories = list(takewhile(lambda path: not path.exists(), (directory, *directory.parents)))
    try:
        directory.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for path in missing_directories:
            with suppress(OSError):
                path.rmdir()


@contextmanager
def _create_partial_file(directory: Path, mode: int) -> Iterator[Path]:
    """Create an empty file, locked so that `_remove_abandoned_files` can tell that its writer is alive."""
    while True:
        path = directory / f"{PARTIAL_PREFIX}{secrets.token_hex(6)}{PARTIAL_SUFFIX}"
        with remove_on_exit(path), ExitStack() as stack:
            path.touch(mode, exist_ok=False)
            if sys.platform != "win32":
                with suppress(OSError):  # some network file systems have no locks
                    fcntl.flock(stack.enter_context(path.open("rb+")), fcntl.LOCK_EX)
            if path.exists():  # another process's cleanup can remove it before the lock is taken
                yield path
                return


def _remove_abandoned_files(directory: Path) -> None:
    """Remove the partial files of killed processes. The kernel has released their locks."""
    schedule = _get_cleanup_schedule(directory)
    start_time = time.monotonic()
    if sys.platform == "win32" or start_time < schedule["next_time"]:
        return
    for path in directory.glob(f"{PARTIAL_PREFIX}*{PARTIAL_SUFFIX}"):
        with suppress(OSError), path.open("rb+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
    schedule["next_time"] = start_time + (time.monotonic() - start_time) / MAX_CLEANUP_TIME_FRACTION


@lru_cache(maxsize=1024)
def _get_cleanup_schedule(directory: Path) -> dict[str, float]:
    return {"next_time": 0.0}


def _copy_permissions(source: Path, source_status: os.stat_result, destination: Path) -> None:
    if sys.platform != "win32":
        # Only root can change the owner, but any user can keep a group that they belong to.
        for user_id, group_id in (-1, source_status.st_gid), (source_status.st_uid, -1):
            with suppress(OSError):
                os.chown(destination, user_id, group_id)
    shutil.copystat(source, destination)
    os.utime(destination)  # copystat also copied the modification time
