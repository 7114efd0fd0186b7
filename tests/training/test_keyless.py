"""What the DeltaMark and NeuMark recipes share."""

import numpy as np
import pytest
from support import tiny_recipes
from support.audio import SAMPLE_RATE
from support.environment import MINIATURES_DIRECTORY

from latentmark import LatentmarkError, Watermarker, samples
from latentmark.training.registry import TRAINING_METHODS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::latentmark.WeakMarkWarning")]


@pytest.fixture(scope="module", params=tiny_recipes.KEYLESS_METHODS)
def method_name(request):
    return request.param


@pytest.fixture(scope="module")
def run_directory(method_name, speech_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp(method_name)
    tiny_recipes.train(method_name, speech_directory, directory, 2)
    return directory


@pytest.fixture(scope="module")
def trained_watermarker(method_name, run_directory):
    codec_directory = MINIATURES_DIRECTORY / TRAINING_METHODS[method_name].default_codec_name
    return Watermarker.from_pretrained(run_directory, codec=codec_directory)


def test_exported_checkpoint_embeds_the_message(method_name, trained_watermarker, speech):
    watermarked = trained_watermarker.embed(speech, SAMPLE_RATE, message=5)
    assert trained_watermarker.backend == method_name
    assert not np.allclose(watermarked, trained_watermarker.embed(speech, SAMPLE_RATE, message=0xFF00), atol=1e-6)


def test_calibration_set_limits_p_value_and_false_positive_rate(trained_watermarker, speech):
    num_clips = tiny_recipes.NUM_CALIBRATION_CLIPS
    watermarked = trained_watermarker.embed(speech, SAMPLE_RATE, message=5)
    detection = trained_watermarker.detect(watermarked, SAMPLE_RATE, false_positive_rate=0.2)
    assert 1 / (num_clips + 1) <= detection.p_value <= 1
    with pytest.raises(LatentmarkError, match=f"calibrated on {num_clips} clips"):
        trained_watermarker.detect(watermarked, SAMPLE_RATE)


def test_finished_run_rejects_other_batch_size(method_name, speech_directory, run_directory):
    with pytest.raises(LatentmarkError, match="differs in its batch_size;"):
        tiny_recipes.train(method_name, speech_directory, run_directory, 2, batch_size=3)


def test_finished_run_rejects_new_data(method_name, run_directory):
    with pytest.raises(LatentmarkError, match="differs in its data;"):
        tiny_recipes.train(method_name, samples.SPEECH.parent, run_directory, 2)
