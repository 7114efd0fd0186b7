import io
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from latentmark.media.metadata import splice


@given(before=st.binary(), old=st.binary(), new=st.binary(), after=st.binary(min_size=10))
def test_replace_range_equals_concatenation(before, old, new, after):
    file = io.BytesIO(before + old + after)
    with mock.patch.object(splice, "MOVE_BUFFER_SIZE", 3):
        splice.replace_range(file, len(before), len(before) + len(old), new)
    assert file.getvalue() == before + new + after
