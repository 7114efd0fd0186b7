import pytest


@pytest.mark.parametrize("model", ["mimi", "deltamark-mimi"])
def test_message_is_read_from_decoded_tokens(run_bench, speech_directory, mimi_directory, model):
    report = run_bench("tokens", "--data", speech_directory, "--clips", 1, "--codebooks", 32, "--model", model).report
    assert report["message_accuracy"]["value"] == 1
