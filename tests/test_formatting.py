import pytest

from latentmark import Detection
from latentmark.formatting import format_detection


@pytest.mark.parametrize(
    ("detected", "p_value", "message", "bits", "key_name", "expected"),
    [
        (True, 3.14e-40, 0xBEEF, 16, None, "marked, message 0xBEEF (p = 3.1e-40)"),
        (True, 0.0, 7, 32, "2027", "marked, message 0x00000007, key 2027 (p < 1e-300)"),
        (True, 1e-7, None, 16, None, "marked, message unreadable (p = 1e-07)"),
        (False, 1.0, None, 16, None, "no mark found (p = 1)"),
    ],
)
def test_format_detection(detected, p_value, message, bits, key_name, expected):
    assert format_detection(Detection(detected, p_value, message, 0, bits, key_name, ())) == expected
