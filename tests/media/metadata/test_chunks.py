import struct
import wave

import av
import numpy as np
import pytest
import soundfile
import torch
from support.media import create_noise, encode_file, read_samples, rewrite_file

from latentmark.media.metadata import chunks
from latentmark.media.reader import open_audio_file
from latentmark.media.writer import AudioFileWriter

SAMPLE_RATE = 22_050
NUM_SAMPLES = 1001
AUDIO = create_noise(NUM_SAMPLES)


def create_chunk(chunk_id, payload):
    return chunk_id + len(payload).to_bytes(4, "little") + payload + bytes(len(payload) % 2)


def add_wav_chunks(path, leading_chunks=b"", trailing_chunks=b""):
    content = path.read_bytes()
    audio_offset = content.index(b"data")
    path.write_bytes(
        create_chunk(b"RIFF", content[8:audio_offset] + leading_chunks + content[audio_offset:] + trailing_chunks)
    )


@pytest.mark.parametrize(("subtype", "sample_rate"), [("PCM_U8", 8000), ("PCM_16", 96_000), ("PCM_24", 22_050)])
def test_plain_wav_with_chunks_is_rewritten_byte_for_byte(tmp_path, subtype, sample_rate):
    source = tmp_path / "in.wav"
    soundfile.write(source, AUDIO, sample_rate, subtype)
    add_wav_chunks(
        source,
        leading_chunks=create_chunk(b"bext", b"A description".ljust(603, b"\0")),
        trailing_chunks=create_chunk(b"iXML", b"<BWFXML><SCENE>1</SCENE></BWFXML>")
        + create_chunk(b"cue ", struct.pack("<III4sIII", 1, 1, 500, b"data", 0, 0, 500))
        + create_chunk(b"smpl", bytes(28) + struct.pack("<8I", 1, 0, 0, 0, 100, 900, 0, 0))
        + create_chunk(b"LIST", b"INFO" + create_chunk(b"INAM", b"caf\xe9\0"))
        + create_chunk(b"id3 ", b"ID3\3\0\0\0\0\0\x0cTIT2\0\0\0\2\0\0\0A"),
    )
    source.write_bytes(source.read_bytes() + b"TAG" + bytes(125))
    target = rewrite_file(source, tmp_path / "out.wav")
    assert target.read_bytes() == source.read_bytes()
    with wave.open(str(target)) as file:  # before Python 3.12, it refuses an extensible header
        assert file.getnframes() == NUM_SAMPLES


@pytest.mark.parametrize(
    ("name", "codec", "layout", "muxer_options"),
    [
        ("in.wav", "pcm_s24le", "FL+FR+LFE+TC", {}),
        ("in.wav", "pcm_f32le", "stereo", {"write_bext": "1"}),
        ("in.wav", "pcm_s16le", "mono", {"rf64": "always"}),
        ("in.w64", "pcm_s32le", "stereo", {}),
        ("in.aiff", "pcm_s16be", "5.1(side)", {"write_id3v2": "1"}),
        ("in.aiff", "pcm_s16le", "mono", {}),
        ("in.caf", "pcm_s24le", "quad", {}),
        ("in.au", "pcm_s16be", "mono", {}),
    ],
)
def test_other_pcm_files_are_rewritten_byte_for_byte(tmp_path, name, codec, layout, muxer_options):
    audio = create_noise(NUM_SAMPLES, av.AudioLayout(layout).nb_channels)
    source = encode_file(
        tmp_path / name,
        audio,
        SAMPLE_RATE,
        codec,
        layout=layout,
        tags={"title": "A title", "comment": "A comment"},
        muxer_options=muxer_options | {"fflags": "+bitexact"},  # the writer's FFmpeg would add its name
    )
    assert rewrite_file(source, source.with_stem("out")).read_bytes() == source.read_bytes()


@pytest.mark.parametrize("chunk_id", [b"PEAK", b"levl", b"MD5 ", b"C2PA"])
def test_stale_chunk_is_removed(tmp_path, chunk_id):
    soundfile.write(tmp_path / "in.wav", AUDIO, SAMPLE_RATE)
    expected_content = (tmp_path / "in.wav").read_bytes()
    add_wav_chunks(tmp_path / "in.wav", trailing_chunks=create_chunk(chunk_id, bytes(16)))
    assert rewrite_file(tmp_path / "in.wav", tmp_path / "out.wav").read_bytes() == expected_content


@pytest.mark.parametrize(("name", "subtype"), [("in.wav", "MS_ADPCM"), ("in.aiff", "IMA_ADPCM")])
def test_compressed_source_becomes_pcm_and_keeps_its_tags(tmp_path, name, subtype):
    with soundfile.SoundFile(tmp_path / name, "w", SAMPLE_RATE, 1, subtype) as file:
        file.title = "A title"
        file.write(AUDIO)
    target = rewrite_file(tmp_path / name, (tmp_path / name).with_stem("out"))
    with soundfile.SoundFile(target) as file:
        assert (file.subtype, file.title) == ("PCM_16", "A title")
        np.testing.assert_array_equal(file.read(always_2d=True), read_samples(tmp_path / name))


@pytest.mark.parametrize(
    ("name", "chunk_id", "byte_order"), [("in.wav", b"fact", "little"), ("in.aiff", b"COMM", "big")]
)
def test_sample_count_follows_the_new_audio(tmp_path, name, chunk_id, byte_order):
    source = tmp_path / name
    target = source.with_stem("out")
    soundfile.write(source, AUDIO, SAMPLE_RATE, "FLOAT")
    with open_audio_file(source) as reader:
        AudioFileWriter(reader, target).write(target, [torch.zeros(1, 77)])
    content = target.read_bytes()
    field_offset = content.index(chunk_id) + (8 if chunk_id == b"fact" else 10)
    assert int.from_bytes(content[field_offset : field_offset + 4], byte_order) == 77


def test_placeholder_sizes_are_replaced(tmp_path):
    soundfile.write(tmp_path / "in.wav", AUDIO, SAMPLE_RATE)
    content = (tmp_path / "in.wav").read_bytes()
    (tmp_path / "in.wav").write_bytes(content[:4] + b"\xff" * 4 + content[8:40] + b"\xff" * 4 + content[44:])
    assert rewrite_file(tmp_path / "in.wav", tmp_path / "out.wav").read_bytes() == content


def test_wav_beyond_32_bit_sizes_becomes_rf64(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "MAX_RIFF_SIZE", NUM_SAMPLES)
    soundfile.write(tmp_path / "in.wav", AUDIO, SAMPLE_RATE)
    target = rewrite_file(tmp_path / "in.wav", tmp_path / "out.wav")
    assert soundfile.info(target).format == "RF64"
    np.testing.assert_array_equal(soundfile.read(target)[0], soundfile.read(tmp_path / "in.wav")[0])


def test_big_endian_wav_becomes_little_endian(tmp_path):
    soundfile.write(tmp_path / "in.wav", AUDIO, SAMPLE_RATE, endian="BIG")
    target = rewrite_file(tmp_path / "in.wav", tmp_path / "out.wav")
    assert target.read_bytes().startswith(b"RIFF")
    np.testing.assert_array_equal(soundfile.read(target)[0], soundfile.read(tmp_path / "in.wav")[0])
