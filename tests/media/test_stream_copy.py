import av
import pytest
from support.media import (
    CHAPTER_TITLES,
    create_image,
    create_noise,
    encode_file,
    measure_lag,
    probe_file,
    read_samples,
    rewrite_file,
)

from latentmark import LatentmarkError

SAMPLE_RATE = 48_000
AUDIO = create_noise(SAMPLE_RATE // 2)


def measure_audio_offset(path):
    """Return the time in seconds from the first video frame to the start of AUDIO."""
    with av.open(str(path)) as container:
        video_time = next(container.decode(video=0)).time
    with av.open(str(path)) as container:
        audio_time = next(container.decode(audio=0)).time
    return audio_time + measure_lag(AUDIO[:, 0], read_samples(path)[:, 0]) / SAMPLE_RATE - video_time


@pytest.mark.parametrize(
    ("source_name", "codec", "video_codec", "target_extension", "audio_start_seconds"),
    [
        ("in.mp4", "aac", "mpeg4", ".mp4", 0),
        ("in.mp4", "aac", "mpeg4", ".mp4", 0.2),
        ("in.mp4", "aac", "mpeg4", ".mkv", 0.2),
        ("in.mov", "pcm_s24le", "mpeg4", ".mov", 0.2),
        ("in.mkv", "libopus", "mpeg4", ".mkv", 0),
        ("in.mkv", "ac3", "mpeg4", ".mkv", 0.2),
        ("in.ts", "aac", "mpeg2video", ".ts", 0.2),
        ("in.ts", "mp2", "mpeg2video", ".mp4", 0),
        ("in.mpg", "mp2", "mpeg1video", ".mpg", 0),
        ("in.avi", "libmp3lame", "mpeg4", ".avi", 0),
        ("in.flv", "aac", "flv", ".flv", 0.2),
        ("in.wmv", "wmav2", "wmv2", ".wmv", 0),
    ],
)
def test_video_is_copied_in_sync(tmp_path, source_name, codec, video_codec, target_extension, audio_start_seconds):
    source = encode_file(
        tmp_path / source_name,
        AUDIO,
        SAMPLE_RATE,
        codec,
        video_codec=video_codec,
        audio_start_seconds=audio_start_seconds,
    )
    target = rewrite_file(source, tmp_path / f"out{target_extension}")
    assert probe_file(target)["video_packets"] == probe_file(source)["video_packets"]
    assert measure_audio_offset(target) == pytest.approx(measure_audio_offset(source), abs=0.002)


@pytest.mark.parametrize("source_name", ["in.mp4", "in.mov"])
def test_codec_tag_rotation_and_stream_order_are_kept(tmp_path, source_name):
    def configure(output):
        output.streams.video[0].codec_tag = "hvc1"
        output.streams.video[0].set_display_rotation(90)

    source = encode_file(tmp_path / source_name, AUDIO, SAMPLE_RATE, "aac", video_codec="libx265", configure=configure)
    with av.open(str(rewrite_file(source, tmp_path / "out.mp4"))) as container:
        assert [stream.codec_tag for stream in container.streams] == ["hvc1", "mp4a"]
        assert next(container.decode(video=0)).rotation == 90


def test_matroska_keeps_attachments_cover_and_track_tags(tmp_path):
    cover = create_image()

    def configure(output):
        output.add_attachment("font.ttf", "font/ttf", b"a font")
        output.add_attachment("small_cover.jpg", "image/jpeg", cover)
        output.streams.audio[0].metadata.update({"language": "deu", "NARRATOR": "A voice", "BPS-eng": "96000"})

    source = encode_file(tmp_path / "in.mka", AUDIO, SAMPLE_RATE, "aac", has_chapters=True, configure=configure)
    target = rewrite_file(source, tmp_path / "out.mka")
    assert probe_file(target)["covers"] == [cover]
    assert probe_file(target)["chapter_titles"] == CHAPTER_TITLES
    with av.open(str(target)) as container:
        assert [(stream.name, stream.data) for stream in container.streams.attachments] == [("font.ttf", b"a font")]
        assert container.streams.video[0].metadata["filename"] == "small_cover.jpg"
        assert container.streams.audio[0].metadata.keys() == {"language", "NARRATOR", "DURATION"}


@pytest.mark.parametrize("extension", [".m4a", ".m4b", ".mp3", ".mka"])
@pytest.mark.parametrize(("source_name", "muxer", "codec"), [("in.m4b", "mp4", "aac"), ("in.mp3", "mp3", "libmp3lame")])
def test_cover_and_chapters_are_kept(tmp_path, source_name, muxer, codec, extension):
    cover = create_image()
    source = encode_file(tmp_path / source_name, AUDIO, SAMPLE_RATE, codec, muxer=muxer, cover=cover, has_chapters=True)
    properties = probe_file(rewrite_file(source, tmp_path / f"out{extension}"))
    assert properties["covers"] == [cover]
    assert properties["chapter_titles"] == CHAPTER_TITLES


def test_undecodable_cover_does_not_prevent_conversion(tmp_path):
    source = encode_file(tmp_path / "in.mp3", AUDIO, SAMPLE_RATE, "libmp3lame", cover=b"not an image")
    assert probe_file(rewrite_file(source, tmp_path / "out.m4a"))["covers"] == []


@pytest.mark.parametrize(("source_name", "keeps_video"), [("in.mp4", False), ("in.m4a", True)])
def test_audio_extension_drops_video_unless_the_source_has_that_extension(tmp_path, source_name, keeps_video):
    source = encode_file(tmp_path / source_name, AUDIO, SAMPLE_RATE, "aac", muxer="mp4", video_codec="mpeg4")
    assert bool(probe_file(rewrite_file(source, tmp_path / "out.m4a"))["video_packets"]) == keeps_video


@pytest.mark.parametrize("extension", [".webm", ".ogv", ".flv"])
def test_unsupported_video_codec_raises(tmp_path, extension):
    source = encode_file(tmp_path / "in.mp4", AUDIO, SAMPLE_RATE, "aac", video_codec="mpeg4")
    with pytest.raises(LatentmarkError, match=r"video track cannot be kept.*mpeg4"):
        rewrite_file(source, tmp_path / f"out{extension}")
