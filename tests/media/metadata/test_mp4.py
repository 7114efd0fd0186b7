import pytest
from support.media import create_noise, encode_file, probe_file, read_samples, rewrite_file

SAMPLE_RATE = 48_000
AUDIO = create_noise(9000)
XMP_UUID = bytes.fromhex("be7acfcb97a942e89c71999491e3afac")
C2PA_UUID = bytes.fromhex("d8fec3d61b0e483c92975828877ec481")


def create_box(box_type, *children):
    payload = b"".join(children)
    return (8 + len(payload)).to_bytes(4, "big") + box_type + payload


def create_data_box(value):
    return create_box(b"data", b"\0\0\0\1\0\0\0\0", value)


def create_freeform_item(name, value):
    mean = create_box(b"mean", bytes(4), b"com.apple.iTunes")
    return create_box(b"----", mean, create_box(b"name", bytes(4), name), create_data_box(value))


def create_user_data(*items):
    handler = create_box(b"hdlr", bytes(8), b"mdirappl", bytes(9))
    return create_box(b"udta", create_box(b"meta", bytes(4), handler, create_box(b"ilst", *items)))


def replace_user_data(path, user_data):
    """Edit a file from FFmpeg, whose last box is the movie box, and ends with the user data."""
    content = path.read_bytes()
    movie_offset = content.rindex(b"moov") - 4
    movie = create_box(b"moov", content[movie_offset + 8 : content.rindex(b"udta") - 4], user_data)
    path.write_bytes(content[:movie_offset] + movie)


def test_tags_are_copied_verbatim_except_gapless_information(tmp_path):
    kept_items = [
        create_box(b"\xa9nam", create_data_box(b"A title")),
        create_freeform_item(b"NARRATOR", b"A voice"),
        create_box(b"\xa9ART", create_data_box(b"One"), create_data_box(b"Two")),
    ]
    gapless_item = create_freeform_item(b"iTunSMPB", b" 00000000 00000400 00000000 0000000000002328")
    source = encode_file(tmp_path / "in.m4a", AUDIO, SAMPLE_RATE, "aac")
    replace_user_data(source, create_user_data(kept_items[0], gapless_item, *kept_items[1:]))
    target = rewrite_file(source, tmp_path / "out.m4a")
    assert create_user_data(*kept_items) in target.read_bytes()
    assert target.read_bytes().count(b"udta") == 1
    assert probe_file(target)["title"] == "A title"


def test_xmp_is_kept_and_a_signature_is_removed(tmp_path):
    source = encode_file(tmp_path / "in.mp4", AUDIO, SAMPLE_RATE, "aac")
    xmp = create_box(b"uuid", XMP_UUID, b"<x:xmpmeta/>")
    source.write_bytes(source.read_bytes() + xmp + create_box(b"uuid", C2PA_UUID, b"a manifest"))
    content = rewrite_file(source, tmp_path / "out.mp4").read_bytes()
    assert xmp in content
    assert C2PA_UUID not in content


@pytest.mark.parametrize("extension", [".mp4", ".mov", ".3gp"])
@pytest.mark.parametrize(("movflags", "expects_fast_start"), [("+faststart", True), ("-faststart", False)])
def test_position_of_the_movie_box_is_kept(tmp_path, extension, movflags, expects_fast_start):
    options = {"movflags": movflags, "movie_timescale": str(SAMPLE_RATE)}
    tags = {"title": "A title", "comment": "long " * 15_000}
    source = encode_file(tmp_path / f"in{extension}", AUDIO, SAMPLE_RATE, "aac", muxer_options=options, tags=tags)
    target = rewrite_file(source, source.with_stem("out"))
    content = target.read_bytes()
    assert (content.index(b"moov") < content.index(b"mdat")) == expects_fast_start
    assert len(read_samples(target)) == len(AUDIO)


def test_quicktime_tags_are_converted_for_m4a(tmp_path):
    source = encode_file(tmp_path / "in.mov", AUDIO, SAMPLE_RATE, "pcm_s16le", tags={"title": "A title"})
    target = rewrite_file(source, tmp_path / "out.m4a")
    assert create_box(b"\xa9nam", create_data_box(b"A title")) in target.read_bytes()
    assert probe_file(target)["codec"] == "aac"
