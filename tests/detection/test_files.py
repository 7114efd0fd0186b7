"""Watermarker.detect_file, on files as programs really write them."""

import io
import os
import threading

import av
import numpy as np
import pytest
from support.audio import load_speech
from support.media_files import ID3V1_TAG, SAMPLE_RATE, build_wav, mux_audio

from latentmark import LatentmarkError

MESSAGE = 7


@pytest.fixture(scope="module")
def original():
    """int16 of shape (1, num_samples)."""
    return (load_speech(SAMPLE_RATE, 3)[None] * 32767).astype(np.int16)


@pytest.fixture(scope="module")
def watermarked(watermarker, original):
    return watermarker.embed(original, SAMPLE_RATE, message=MESSAGE)


@pytest.fixture
def detect_content(watermarker, tmp_path):
    def write_and_detect(content, **options):
        (tmp_path / "input").write_bytes(content)
        return watermarker.detect_file(tmp_path / "input", **options)

    return write_and_detect


@pytest.fixture(scope="module")
def two_track_content(original, watermarked):
    """Only the second track has a watermark."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", "matroska") as container:
        streams = [container.add_stream("flac", rate=SAMPLE_RATE, layout="mono") for _ in range(2)]
        for stream, samples in zip(streams, (original, watermarked), strict=True):
            frame = av.AudioFrame.from_ndarray(samples, "s16", "mono")
            frame.sample_rate = SAMPLE_RATE
            frame.pts = 0
            container.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()


@pytest.mark.parametrize(
    "wav_options",
    [{"data_size": 0xFFFFFFFF}, {"data_size": 0, "riff_size": 0}, {"trailer": ID3V1_TAG}],
    ids=["piped", "zero_sizes", "id3v1"],
)
def test_irregular_wav_gives_the_same_detection(detect_content, watermarked, wav_options):
    detection = detect_content(build_wav(watermarked, **wav_options))
    assert detection.message == MESSAGE
    assert detection == detect_content(build_wav(watermarked))


@pytest.mark.parametrize(
    ("muxer", "encoder", "video"),
    [("mpeg", "mp2", "mpeg4"), ("mpeg", "ac3", "mpeg4"), ("mpegts", "mp2", "mpeg4"), ("mpegts", "aac", None)],
)
def test_broadcast_stream_without_a_header_is_read(detect_content, watermarked, muxer, encoder, video):
    assert detect_content(mux_audio(watermarked, muxer, encoder, video=video)).message == MESSAGE


def test_browser_recording_without_a_duration_is_read(detect_content, watermarked):
    assert detect_content(mux_audio(watermarked, "webm", "libopus", {"live": "1"})).message == MESSAGE


@pytest.mark.parametrize(("muxer", "encoder"), [("wav", "pcm_s16le"), ("mp3", "libmp3lame")])
def test_watermark_in_the_second_of_two_files_is_located(detect_content, original, watermarked, muxer, encoder):
    (segment,) = detect_content(mux_audio(original, muxer, encoder) + mux_audio(watermarked, muxer, encoder)).segments
    assert segment.message == MESSAGE
    assert segment.start == pytest.approx(3, abs=0.5)


def test_truncated_file_raises(detect_content, watermarked):
    with pytest.raises(LatentmarkError, match="input: the file is truncated"):
        detect_content(build_wav(watermarked)[:-1000])


def test_every_track_is_searched_with_progress(detect_content, two_track_content):
    fractions = []
    assert detect_content(two_track_content, progress=fractions.append).message == MESSAGE
    assert fractions == pytest.approx([0.5, 1], abs=0.01)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_every_track_of_a_pipe_is_searched(watermarker, tmp_path, two_track_content):
    path = tmp_path / "fifo"
    os.mkfifo(path)
    threading.Thread(target=path.write_bytes, args=[two_track_content], daemon=True).start()
    assert watermarker.detect_file(path).message == MESSAGE
