"""The errors and warnings that latentmark raises."""

from collections.abc import Iterator
from contextlib import contextmanager


class LatentmarkError(Exception):
    """The base class of every error that latentmark raises."""


class WeakMarkWarning(UserWarning):
    """`detect` is not expected to return the message from the watermarked audio, even with no attack."""


def get_first_line(error: Exception) -> str:
    """Return the first line of the error's message, or the name of its type if it has no message."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Re-raise a failed import in the block as a LatentmarkError with the command that installs `extra`."""
    try:
        yield
    except (ImportError, OSError) as error:  # OSError: a wheel built for another version of torch
        raise LatentmarkError(
            f"this needs latentmark's '{extra}' extra, which failed to import ({error}). "
            f'In the source directory, run: pip install ".[{extra}]"'
        ) from error
