import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.audio import KEY, SAMPLE_RATE

from latentmark import LatentmarkError, Watermarker
from latentmark.keys import encode_key, read_key_file

PADDING = st.text(" \t\r\n\u00a0\u3000\u200b\ufeff", max_size=4)


@given(PADDING, PADDING)
def test_text_key_is_stripped(prefix, suffix):
    assert encode_key(prefix + KEY + suffix) == KEY.encode()


@given(PADDING, PADDING, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_text_key_file_is_stripped(tmp_path, prefix, suffix, encoding):
    (tmp_path / "key").write_bytes((prefix + KEY + suffix).encode(encoding))
    assert read_key_file(tmp_path / "key") == KEY.encode()


def test_binary_key_file_keeps_whitespace_bytes(tmp_path):
    (tmp_path / "key").write_bytes(b" \xff\x00\x80\t\n")
    assert read_key_file(tmp_path / "key") == b" \xff\x00\x80\t"


def test_bytes_key_with_whitespace_is_a_distinct_key(watermarker, speech):
    """This is how to detect a watermark that was embedded under an unstripped text key."""
    unstripped = Watermarker(key=f"{KEY} ".encode())
    watermarked = unstripped.embed(speech, SAMPLE_RATE, message=5)
    assert unstripped.detect(watermarked, SAMPLE_RATE).message == 5
    assert not watermarker.detect(watermarked, SAMPLE_RATE).detected


def test_whitespace_only_key_raises():
    with pytest.raises(LatentmarkError, match="missing or empty"):
        encode_key(" \r\n")


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [(b" \r\n", "empty"), (b"k" * 5000, "longer than"), (b"\xff\xfek", "UTF-16")],
    ids=["empty", "too long", "odd length"],
)
def test_invalid_key_file_raises(tmp_path, content, expected_error):
    (tmp_path / "key").write_bytes(content)
    with pytest.raises(LatentmarkError, match=expected_error):
        read_key_file(tmp_path / "key")
