import struct

import numpy as np
import soundfile
from support.media import create_noise, create_vorbis_comments, rewrite_file

SIGNATURE_AND_STREAM_INFO_SIZE = 42


def create_block(block_type, payload):
    return bytes([block_type]) + len(payload).to_bytes(3, "big") + payload


def test_blocks_are_copied_except_the_seek_table(tmp_path):
    source = tmp_path / "in.flac"
    soundfile.write(source, create_noise(9000), 16_000)
    content = source.read_bytes()
    frames_offset = content.index(b"\xff\xf8", SIGNATURE_AND_STREAM_INFO_SIZE)
    comments = create_block(4, create_vorbis_comments([b"ARTIST=One", b"ARTIST=Two", b"lowercase=kept"]))
    picture = create_block(6, struct.pack(">II3sI4II", 3, 3, b"-->", 0, 0, 0, 0, 0, 5) + b"a.jpg")
    application = create_block(2, b"riffsome data")
    seek_table = create_block(0x80 | 3, struct.pack(">QQH", 0, 0, 4096))
    blocks = comments + picture + application + seek_table
    source.write_bytes(content[:SIGNATURE_AND_STREAM_INFO_SIZE] + blocks + content[frames_offset:])

    target = rewrite_file(source, tmp_path / "out.flac")
    expected_blocks = comments + picture + create_block(0x80 | 2, b"riffsome data")
    assert target.read_bytes().startswith(expected_blocks + b"\xff\xf8", SIGNATURE_AND_STREAM_INFO_SIZE)
    np.testing.assert_array_equal(soundfile.read(target)[0], soundfile.read(source)[0])
