"""Gives a seekable regular file for any source, by copying a pipe to a temporary file."""

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from latentmark.errors import LatentmarkError
from latentmark.media import id3
from latentmark.media.binary import READ_SIZE, get_file_size
from latentmark.media.containers import open_part, translate_read_errors
from latentmark.media.framing.dispatch import find_splitter
from latentmark.media.framing.parts import Part
from latentmark.utils.filesystem import remove_on_exit

MAX_SPOOL_SIZE = 2**34
PROBE_SIZE = 2**22  # the format of a pipe must be recognizable from this many bytes after its tags
STANDARD_INPUT_DESCRIPTOR = 0


@contextmanager
def ensure_regular_file(path: Path) -> Iterator[Path]:
    """Yield path if it is a regular file, and otherwise a temporary copy that is deleted on exit."""
    if "\0" in str(path):
        raise LatentmarkError("the file cannot be read: its path contains a null character")
    with ExitStack() as stack:
        with translate_read_errors():
            status = path.stat()
            if stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode):
                raise LatentmarkError("the path is a terminal or another device; give a file or a pipe")
            if not stat.S_ISREG(status.st_mode):
                with open_pipe(path, status) as pipe:
                    path = stack.enter_context(spool_pipe(pipe, path.suffix))
        yield path


def open_pipe(path: Path, status: os.stat_result) -> BinaryIO:
    # Node.js and sshd give a child process a socket as its standard input, which Linux cannot open by name.
    if stat.S_ISSOCK(status.st_mode) and os.path.samestat(status, os.fstat(STANDARD_INPUT_DESCRIPTOR)):
        return open(STANDARD_INPUT_DESCRIPTOR, "rb", closefd=False)
    return path.open("rb")


@contextmanager
def spool_pipe(pipe: BinaryIO, extension: str) -> Iterator[Path]:
    """Copy pipe to a temporary file that only its owner can read, and yield its path."""
    with ExitStack() as stack:
        try:
            with tempfile.NamedTemporaryFile(prefix="latentmark-", suffix=extension, delete=False) as spool:
                spool_path = Path(spool.name)
                stack.enter_context(remove_on_exit(spool_path))
                copy_pipe(pipe, cast(BinaryIO, spool))
        except OSError as error:
            raise LatentmarkError(f"the pipe cannot be copied to a temporary file: {error.strerror}") from error
        yield spool_path


def copy_pipe(pipe: BinaryIO, spool: BinaryIO) -> None:
    """Copy pipe to spool. An endless pipe of something other than media fails after PROBE_SIZE bytes."""
    is_recognized = False
    while data := pipe.read(READ_SIZE):
        spool.seek(0, os.SEEK_END)
        spool.write(data)
        if spool.tell() > MAX_SPOOL_SIZE:
            raise LatentmarkError(f"the pipe exceeds the limit of {MAX_SPOOL_SIZE} bytes; save it to a file")
        is_recognized = is_recognized or probe_format(spool)


def probe_format(spool: BinaryIO) -> bool:
    """Return whether the format is recognized yet, or raise if PROBE_SIZE bytes did not suffice."""
    size = get_file_size(spool)
    if size < id3.skip_tags(spool, 0) + PROBE_SIZE:
        return False
    if find_splitter(spool) is None:
        open_part(spool, Part([range(size)])).close()
    return True
