"""Generates, encodes, reads and writes keys. No error message may quote a key."""

import codecs
import os
import secrets
from pathlib import Path

from latentmark.errors import LatentmarkError
from latentmark.utils.filesystem import translate_write_errors

MAX_KEY_FILE_BYTES = 4096
# Unicode whitespace, and the invisible characters that editors and web pages add: zero-width space and byte order mark.
KEY_PADDING = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\u200b\ufeff"

PUBLIC_KEY = "latentmark-public-key"
"""The published key. Anyone can detect a watermark made with it, and therefore anyone can also embed one."""


def generate_key() -> str:
    """Return a new secret key of 256 random bits, in hexadecimal."""
    return secrets.token_hex(32)


def encode_key(key: object) -> bytes:
    """Return `bytes` unchanged, or the UTF-8 encoding of a `str` without its surrounding whitespace."""
    if isinstance(key, str):
        key = key.strip(KEY_PADDING).encode("utf-8", "surrogatepass")
    if key is not None and not isinstance(key, bytes):
        raise LatentmarkError(f"a key must be str or bytes, not {type(key).__name__}")
    if not key:
        raise LatentmarkError(
            "the key is missing or empty: generate a secret one with latentmark.generate_key(), "
            "or pass latentmark.PUBLIC_KEY for a watermark that anyone can detect and embed"
        )
    return key


def read_key_file(path: Path) -> bytes:
    """Return the key in a UTF-8, UTF-16 or binary file.

    Text loses its surrounding whitespace. Any byte of a binary key may be part of it, so only a line ending is removed.
    """
    try:
        with path.open("rb") as file:
            content = file.read(MAX_KEY_FILE_BYTES + 1)
    except OSError as error:  # the path is omitted, since it may be the key itself, passed by mistake
        raise LatentmarkError(f"the key file cannot be read: {error.strerror}") from None
    if len(content) > MAX_KEY_FILE_BYTES:
        raise LatentmarkError(f"the key file is longer than {MAX_KEY_FILE_BYTES} bytes")

    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        key = content.decode("utf-16" if is_utf16 else "utf-8").strip(KEY_PADDING).encode()
    except UnicodeError:
        if is_utf16:
            raise LatentmarkError("the key file has a UTF-16 byte order mark, but is not valid UTF-16") from None
        key = content.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n")
    if not key:
        raise LatentmarkError("the key file is empty")
    return key


def write_key_file(path: Path, key: str) -> None:
    """Write `key` to a new file that only its owner can read. An existing file is never replaced."""
    with translate_write_errors(path):
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(key + "\n")
