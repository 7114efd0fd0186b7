import struct
from uuid import UUID

from support.media import create_image, create_noise, encode_file, probe_file, rewrite_file

HEADER_EXTENSION = UUID("5fbf03b5-a92e-11cf-8ee3-00c00c205365").bytes_le
METADATA_LIBRARY = UUID("44231c94-9498-49d1-a141-1d134e457054").bytes_le
FILE_PROPERTIES = UUID("8cabdca1-a947-11cf-8ee4-00c00c205365").bytes_le


def increase_field(content, offset, size, amount):
    value = int.from_bytes(content[offset : offset + size], "little") + amount
    content[offset : offset + size] = value.to_bytes(size, "little")


def add_cover(path, image):
    """Add a metadata library with a WM/Picture record, which FFmpeg reads and does not write."""
    name = "WM/Picture\0".encode("utf-16le")
    picture = struct.pack("<BI", 3, len(image)) + "image/jpeg\0\0".encode("utf-16le") + image
    payload = struct.pack("<HHHHHI", 1, 0, 0, len(name), 1, len(picture)) + name + picture
    library = METADATA_LIBRARY + struct.pack("<Q", 24 + len(payload)) + payload
    content = bytearray(path.read_bytes())
    extension_offset = content.index(HEADER_EXTENSION)
    content[extension_offset + 46 : extension_offset + 46] = library
    increase_field(content, 16, 8, len(library))
    increase_field(content, content.index(FILE_PROPERTIES) + 40, 8, len(library))
    increase_field(content, extension_offset + 16, 8, len(library))
    increase_field(content, extension_offset + 42, 4, len(library))
    path.write_bytes(content)


def test_wma_keeps_its_cover_and_tags(tmp_path):
    source = encode_file(tmp_path / "in.wma", create_noise(20_000), 44_100, "wmav2", tags={"title": "A title"})
    add_cover(source, create_image())
    target = rewrite_file(source, tmp_path / "out.wma")
    assert probe_file(target)["covers"] == [create_image()]
    assert probe_file(target) == probe_file(source)
    content = target.read_bytes()
    assert struct.unpack_from("<Q", content, content.index(FILE_PROPERTIES) + 40) == (len(content),)
