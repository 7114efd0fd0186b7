import io

import pytest
from support.media_files import APE_TAG, ID3V1_TAG, ID3V2_TAG, LYRICS3_TAG, TAGS, build_file

from latentmark.media.id3 import TagBlock, find_leading_tags, find_trailing_tags


@pytest.fixture
def frames():
    return build_file("mp3_without_xing")


def test_leading_tags_are_found(frames):
    size = len(ID3V2_TAG)
    tags = find_leading_tags(io.BytesIO(ID3V2_TAG * 2 + frames))
    assert tags == [TagBlock("id3v2", 0, size), TagBlock("id3v2", size, size)]


def test_id3v2_size_is_synchsafe_and_includes_the_footer(frames):
    tag = b"ID3\x04\0\x10\0\0\x01\x00" + bytes(128) + b"3DI\x04\0\x10\0\0\x01\x00"
    assert find_leading_tags(io.BytesIO(tag + frames)) == [TagBlock("id3v2", 0, len(tag))]


@pytest.mark.parametrize("tag_name", TAGS)
@pytest.mark.parametrize("padding_size", [0, 500])
def test_trailing_tags_are_found(frames, tag_name, padding_size):
    content = ID3V2_TAG + frames + TAGS[tag_name] + bytes(padding_size)
    tags = find_trailing_tags(io.BytesIO(content))
    assert b"".join(content[tag.offset : tag.end] for tag in tags) == TAGS[tag_name]


def test_trailing_tags_are_in_file_order(frames):
    tags = find_trailing_tags(io.BytesIO(frames + APE_TAG + LYRICS3_TAG + ID3V1_TAG))
    assert [tag.kind for tag in tags] == ["ape", "lyrics3", "id3v1"]


def test_tag_between_frames_is_not_trailing(frames):
    assert find_trailing_tags(io.BytesIO(frames + ID3V1_TAG + frames)) == []
