from types import SimpleNamespace

import pytest

from latentmark import Detection
from latentmark.app import html
from latentmark.app.service import AttackResult, Payload


def create_detection(p_value=1e-20, message=5, detected=True):
    return Detection(detected, p_value, message, best_guess=5, bits=16, key_name=None, segments=())


@pytest.mark.parametrize(
    ("keyed", "detection", "expected_text"),
    [
        (True, create_detection(3e-42), "p-value &lt; 1e-41"),
        (True, create_detection(0.0), "p-value &lt; 1e-300"),
        (True, create_detection(message=None), "the message cannot be decoded"),
        (True, create_detection(0.5, None, detected=False), "No watermark found with this key"),
        (False, create_detection(0.0005), "p-value = 0.0005, estimated"),
        (False, create_detection(0.5, None, detected=False), "No watermark of this backend found"),
    ],
)
def test_detection_text_depends_on_whether_backend_is_keyed(keyed, detection, expected_text):
    backend = SimpleNamespace(keyed=keyed, default_false_positive_rate=0.001)
    assert expected_text in html.render_detection(detection, backend, None, duration_seconds=3)


def test_bit_errors_are_counted_and_highlighted():
    backend = SimpleNamespace(keyed=True)
    rendered = html.render_detection(create_detection(message=0b101), backend, Payload(0b110, 16), duration_seconds=3)
    assert "14 of 16 bits match" in rendered
    assert '<i class="lm-bit1">1</i><i class="lm-bad">0</i><i class="lm-bad">1</i></div>' in rendered


def test_suite_summary_counts_only_correct_messages_of_attacks_that_ran():
    results = [
        AttackResult("mp3:32", create_detection()),
        AttackResult("noise+gain:+6", create_detection(message=6)),
        AttackResult("lyra", None, "<b>an error</b>"),
    ]
    rendered = html.render_suite_results(results, Payload(5, 16), num_attacks=7)
    assert "after 1 of 2 attacks; 4 remaining." in rendered
    assert "&lt;b&gt;an error&lt;/b&gt;" in rendered
