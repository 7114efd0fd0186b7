import base64
import struct

import pytest
import soundfile
from support.media import create_image, create_noise, encode_file, probe_file, rewrite_file

from latentmark.media.framing.ogg import compute_page_checksum, iterate_pages

SAMPLE_RATE = 16_000
AUDIO = create_noise(SAMPLE_RATE // 2)


def read_pages(path):
    with path.open("rb") as file:
        return list(iterate_pages(file))


def read_packet_data(path):
    return b"".join(page.data[page.body_offset :] for page in read_pages(path))


def create_picture_field(image):
    picture = struct.pack(">II10sI4II", 3, 10, b"image/jpeg", 0, 16, 16, 24, 0, len(image)) + image
    return base64.b64encode(picture).decode()


def create_source(path, codec, tags):
    """Write tags with FFmpeg, which cannot repeat a key: ARTIS2 is then renamed, and the checksums are updated."""
    options = {"strict": "experimental"}
    encode_file(path, AUDIO.repeat(2, axis=1), 48_000, codec, codec_options=options, tags=tags)
    pages = [bytearray(page.data.replace(b"ARTIS2", b"ARTIST")) for page in read_pages(path)]
    for page in pages:
        page[22:26] = compute_page_checksum(bytes(page)).to_bytes(4, "little")
    path.write_bytes(b"".join(pages))
    return path


@pytest.mark.parametrize(
    ("codec", "target_name"),
    [("vorbis", "out.ogg"), ("libopus", "out.opus"), ("flac", "out.oga"), ("vorbis", "out.opus"), ("flac", "out.opus")],
)
@pytest.mark.parametrize("cover_padding_size", [0, 150_000], ids=["one page", "several pages"])
def test_comments_are_copied_verbatim(tmp_path, codec, target_name, cover_padding_size):
    cover = create_image() + bytes(cover_padding_size)
    tags = {"ARTIST": "One", "ARTIS2": "Two", "METADATA_BLOCK_PICTURE": create_picture_field(cover)}
    tags |= {"CHAPTER001": "00:00:00.000", "CHAPTER001NAME": "Last tag"}
    source = create_source(tmp_path / "in.ogg", codec, tags)
    target = rewrite_file(source, tmp_path / target_name)

    source_data = read_packet_data(source)
    comments = source_data[source_data.index(b"Lavf") : source_data.index(b"Last tag")]
    assert comments.count(b"ARTIST=") == 2
    assert comments in read_packet_data(target)
    assert probe_file(target)["covers"] == [cover]
    assert probe_file(target)["chapter_titles"] == ["Last tag"]
    pages = read_pages(target)
    assert [page.sequence_number for page in pages] == list(range(len(pages)))


def test_comment_packet_may_end_on_a_segment_boundary(tmp_path):
    source = encode_file(tmp_path / "in.opus", AUDIO, SAMPLE_RATE, "libopus", tags={"title": "x"})
    comment_page = read_pages(source)[1]
    title = "x" * (256 - len(comment_page.data[comment_page.body_offset :]))
    encode_file(source, AUDIO, SAMPLE_RATE, "libopus", tags={"title": title})
    target = rewrite_file(source, tmp_path / "out.opus")
    assert read_pages(target)[1].data[26:29] == bytes([2, 255, 0])  # the segment count and sizes
    assert probe_file(target)["title"] == title


def test_opus_keeps_its_input_sample_rate(tmp_path):
    soundfile.write(tmp_path / "in.ogg", AUDIO, SAMPLE_RATE, "OPUS")
    info = soundfile.info(rewrite_file(tmp_path / "in.ogg", tmp_path / "out.ogg"))
    assert (info.samplerate, info.frames) == (SAMPLE_RATE, len(AUDIO))


def test_video_beside_the_audio_is_kept(tmp_path):
    source = encode_file(tmp_path / "in.ogg", AUDIO, 48_000, "libopus", video_codec="libvpx", tags={"title": "A title"})
    assert probe_file(rewrite_file(source, tmp_path / "out.ogg")) == probe_file(source)
