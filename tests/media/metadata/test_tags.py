import struct

import numpy as np
import pytest
from support.media import create_noise, encode_file, read_samples, rewrite_file

from latentmark.media.metadata.tags import remove_stale_frames

SAMPLE_RATE = 48_000
ID3V1_TAG = b"TAG" + b"An old title".ljust(125, b"\0")
KEPT_FRAMES = [
    (b"COMM", b"\0eng\0a synthetic voice"),
    (b"USLT", b"\0eng\0the transcript"),
    (b"SYLT", b"\0eng\2\1\0word\0\0\0\0\1"),
    (b"WOAR", b"https://example.com"),
    (b"PRIV", b"owner\0" + bytes(range(256))),
]


def encode_synchsafe(value):
    return bytes(value >> shift & 0x7F for shift in (21, 14, 7, 0))


def create_id3v2_body(frames, version):
    if version == 2:
        return b"".join(name[:3] + len(payload).to_bytes(3, "big") + payload for name, payload in frames)
    encode_size = encode_synchsafe if version == 4 else struct.Struct(">I").pack
    return b"".join(name + encode_size(len(payload)) + bytes(2) + payload for name, payload in frames)


def wrap_id3v2_body(body, version, flags=0):
    return b"ID3" + bytes([version, 0, flags]) + encode_synchsafe(len(body)) + body


def create_id3v2_tag(frames, version=3):
    return wrap_id3v2_body(create_id3v2_body(frames, version) + bytes(16), version)


def create_ape_tag():
    item = struct.pack("<II", 3, 0) + b"Artist\0A\0B"
    return item + b"APETAGEX" + struct.pack("<IIII8x", 2000, len(item) + 32, 1, 0)


@pytest.mark.parametrize(
    ("name", "codec"),
    [("in.mp3", "libmp3lame"), ("in.mp2", "mp2"), ("in.aac", "aac"), ("in.ac3", "ac3"), ("in.flac", "flac")],
)
def test_tags_at_both_ends_are_copied_verbatim(tmp_path, name, codec):
    source = encode_file(tmp_path / name, create_noise(9000), SAMPLE_RATE, codec, muxer_options={"id3v2_version": "0"})
    leading_tags = create_id3v2_tag(KEPT_FRAMES)
    trailing_tags = create_ape_tag() + ID3V1_TAG
    source.write_bytes(leading_tags + source.read_bytes() + trailing_tags)
    target = rewrite_file(source, source.with_stem("out"))
    assert target.read_bytes().startswith(leading_tags)
    assert target.read_bytes().endswith(trailing_tags)
    assert target.read_bytes().count(b"ID3") == 1
    assert len(read_samples(target)) == len(read_samples(source))


def test_wavpack_keeps_its_ape_tag(tmp_path):
    options = {"fflags": "+bitexact"}  # no tag of FFmpeg's own
    source = encode_file(tmp_path / "in.wv", create_noise(9000), SAMPLE_RATE, "wavpack", muxer_options=options)
    source.write_bytes(source.read_bytes() + create_ape_tag())
    target = rewrite_file(source, tmp_path / "out.wv")
    assert target.read_bytes().endswith(create_ape_tag())
    assert target.read_bytes().count(b"APETAGEX") == 1
    np.testing.assert_array_equal(read_samples(target), read_samples(source))


@pytest.mark.parametrize("version", [2, 3, 4])
@pytest.mark.parametrize(
    "stale_frame",
    [
        (b"MLLT", bytes(200)),
        (b"COMM", b"\0engiTunSMPB\0 00000000 00000210"),
        (b"COMM", b"\1eng" + "iTunSMPB\0 00000000".encode("utf-16")),
    ],
    ids=["seek table", "gapless", "gapless in UTF-16"],
)
def test_stale_frame_is_removed(version, stale_frame):
    tag = create_id3v2_tag([*KEPT_FRAMES[:2], stale_frame, *KEPT_FRAMES[2:]], version)
    assert remove_stale_frames(tag) == create_id3v2_tag(KEPT_FRAMES, version)


def test_signature_is_removed_from_an_unsynchronized_tag_with_a_checksum():
    frames = [*KEPT_FRAMES, (b"GEOB", b"\0application/c2pa\0\0\0\xff\xff")]
    extended_header = struct.pack(">IHII", 10, 0x8000, 0, 0x12345678)
    body = (extended_header + create_id3v2_body(frames, 3) + bytes(16)).replace(b"\xff", b"\xff\0")
    assert remove_stale_frames(wrap_id3v2_body(body, 3, flags=0xC0)) == create_id3v2_tag(KEPT_FRAMES)


def test_chapter_keeps_its_times_and_loses_its_byte_offsets():
    def create_chapter_tag(start_offset, end_offset):
        return create_id3v2_tag([(b"CHAP", b"one\0" + struct.pack(">IIii", 0, 1000, start_offset, end_offset))])

    assert remove_stale_frames(create_chapter_tag(417, 16_000)) == create_chapter_tag(-1, -1)


def test_malformed_tag_is_kept():
    tag = wrap_id3v2_body(b"TIT2\x7f\x7f\x7f\x7f\0\0a size beyond the tag", 3)
    assert remove_stale_frames(tag) == tag
