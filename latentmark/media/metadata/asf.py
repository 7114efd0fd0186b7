"""Copies the header objects of WMA and WMV files that hold tags, pictures and script commands."""

from collections.abc import Iterator
from typing import BinaryIO
from uuid import UUID

from latentmark.media.binary import get_file_size, read_at
from latentmark.media.metadata.splice import replace_range

GUID_SIZE = 16
OBJECT_HEADER_SIZE = 24  # a GUID and a 64-bit size
HEADER_OBJECT_PREFIX_SIZE = 30  # then the number of children, and 2 reserved bytes
EXTENSION_PREFIX_SIZE = 46  # then 18 reserved bytes, and the size of the children
FILE_SIZE_OFFSET = 40

FILE_PROPERTIES = UUID("8cabdca1-a947-11cf-8ee4-00c00c205365").bytes_le
HEADER_EXTENSION = UUID("5fbf03b5-a92e-11cf-8ee3-00c00c205365").bytes_le
# This child of the header extension holds the tags that are repeated or larger than 64 KiB, such as covers.
METADATA_LIBRARY = UUID("44231c94-9498-49d1-a141-1d134e457054").bytes_le
TAG_OBJECTS = (
    UUID("75b22633-668e-11cf-a6d9-00aa0062ce6c").bytes_le,  # content description
    UUID("d2d0a440-e307-11d2-97f0-00a0c95ea850").bytes_le,  # extended content description
    UUID("2211b3fa-bd23-11d2-b4b7-00a0c955fc6e").bytes_le,  # content branding
    UUID("1efb1a30-0b62-11d0-a39b-00a0c90348f6").bytes_le,  # script commands
)


def copy_asf_objects(source: BinaryIO, output: BinaryIO) -> None:
    """Replace the tag objects of output by those of source. ASF indexes count packets, so they stay valid."""
    old_header = _read_header(output)
    objects = [child for child in _split_objects(old_header[HEADER_OBJECT_PREFIX_SIZE:]) if not _is_tag_object(child)]
    libraries = b""
    for child in _split_objects(_read_header(source)[HEADER_OBJECT_PREFIX_SIZE:]):
        if _is_tag_object(child):
            objects.append(child)
        elif child.startswith(HEADER_EXTENSION):
            extensions = _split_objects(child[EXTENSION_PREFIX_SIZE:])
            libraries += b"".join(extension for extension in extensions if extension.startswith(METADATA_LIBRARY))
    objects = [_extend(child, libraries) if child.startswith(HEADER_EXTENSION) else child for child in objects]

    file_size = get_file_size(output) - len(old_header) + HEADER_OBJECT_PREFIX_SIZE + sum(map(len, objects))
    objects = [_set_file_size(child, file_size) if child.startswith(FILE_PROPERTIES) else child for child in objects]
    reserved = old_header[OBJECT_HEADER_SIZE + 4 : HEADER_OBJECT_PREFIX_SIZE]
    payload = len(objects).to_bytes(4, "little") + reserved + b"".join(objects)
    replace_range(output, 0, len(old_header), _create_object(old_header[:GUID_SIZE], payload))


def _read_header(file: BinaryIO) -> bytes:
    size = int.from_bytes(read_at(file, GUID_SIZE, 8), "little")
    return read_at(file, 0, min(size, get_file_size(file)))


def _split_objects(data: bytes) -> Iterator[bytes]:
    """Yield the consecutive objects in data, up to any that is malformed."""
    offset = 0
    while True:
        size = int.from_bytes(data[offset + GUID_SIZE : offset + OBJECT_HEADER_SIZE], "little")
        if not OBJECT_HEADER_SIZE <= size <= len(data) - offset:
            return
        yield data[offset : offset + size]
        offset += size


def _is_tag_object(data: bytes) -> bool:
    return data.startswith(TAG_OBJECTS)


def _extend(header_extension: bytes, new_children: bytes) -> bytes:
    children = header_extension[EXTENSION_PREFIX_SIZE:] + new_children
    reserved = header_extension[OBJECT_HEADER_SIZE : EXTENSION_PREFIX_SIZE - 4]
    return _create_object(HEADER_EXTENSION, reserved + len(children).to_bytes(4, "little") + children)


def _set_file_size(file_properties: bytes, file_size: int) -> bytes:
    return (
        file_properties[:FILE_SIZE_OFFSET] + file_size.to_bytes(8, "little") + file_properties[FILE_SIZE_OFFSET + 8 :]
    )


def _create_object(guid: bytes, payload: bytes) -> bytes:
    return guid + (OBJECT_HEADER_SIZE + len(payload)).to_bytes(8, "little") + payload
