import pytest
import torch
from support.audio import SAMPLE_RATE

from latentmark import LatentmarkError
from latentmark.attacks import ATTACKS
from latentmark.attacks.registry import Attack, Setting
from latentmark.evaluation.adapters import LatentmarkAdapter
from latentmark.evaluation.benchmarks.localization import measure_localization
from latentmark.evaluation.dataset import AudioClip
from latentmark.evaluation.runner import ClipAttacker, embed_dataset, run_trials, validate_attacks

CPU = torch.device("cpu")
SILENT_CLIP = AudioClip(torch.zeros(1, 100), SAMPLE_RATE)


@pytest.fixture
def attack_contexts(monkeypatch):
    """Registers the attack `add`, which adds a constant, and collects the context of each of its passes."""
    contexts = []

    def add_constant(audio, context, value):
        contexts.append(context)
        return audio + value

    monkeypatch.setitem(ATTACKS, "add", Attack(add_constant, {"value": Setting("1", 0, 100)}))
    return contexts


def create_attacker(seed=0):
    return ClipAttacker([SILENT_CLIP], [SILENT_CLIP], seed, CPU)


@pytest.mark.parametrize(
    "previous_attack",
    [
        "add:1",
        "add:2",
        "add:1,times=2",
        "add:1,times=3",
        "add:1,times=3+add:10",
        "add:1,times=3..3",
        "add:1,times=1..9",
    ],
)
def test_attack_output_is_independent_of_previous_attack(attack_contexts, previous_attack):
    attacker = create_attacker()
    attacker.apply_attack(previous_attack)
    [clip] = attacker.apply_attack("add:1,times=2")
    assert clip.waveform.unique().tolist() == [2]


def test_repeated_attack_reuses_previous_output(attack_contexts):
    attacker = create_attacker()
    attacks = ["add:1", "add:1,times=2", "add:times=3", "add:value=1,times=4"]
    values = [attacker.apply_attack(attack)[0].waveform.max().item() for attack in attacks]
    assert values == [1, 2, 3, 4]
    assert len(attack_contexts) == 4


@pytest.mark.parametrize(("seed", "is_equal_expected"), [(0, True), (1, False)])
def test_random_parameters_depend_on_seed_and_not_on_attack_order(seed, is_equal_expected):
    [expected] = create_attacker().apply_attack("white")
    attacker = create_attacker(seed)
    attacker.apply_attack("pink")
    [actual] = attacker.apply_attack("white")
    assert torch.equal(actual.waveform, expected.waveform) == is_equal_expected


@pytest.fixture(scope="module")
def dataset(watermarker, speech):
    clip = AudioClip(torch.tensor(speech)[None], SAMPLE_RATE).truncate(3)
    return embed_dataset(LatentmarkAdapter(watermarker), [clip], [0xBEEF])


def test_run_trials_detects_watermarked_clips_and_not_controls(dataset):
    [result] = run_trials({"model": dataset}, dataset.originals, ["none"], 0, CPU)
    assert [detection.payload for detection in result.detections] == [(0xBEEF, 16)]
    assert result.count_bit_errors() == [0]
    assert [detection.detected for detection in result.control_detections] == [False]


def test_run_trials_records_attack_error_and_continues(dataset):
    failed, completed = run_trials({"model": dataset}, [], ["crop:10", "none"], 0, CPU)
    assert "crop" in failed.error
    assert completed.error is None


def test_run_trials_attacks_controls_once_for_all_models(dataset, attack_contexts):
    results = run_trials({"first": dataset, "second": dataset}, dataset.originals, ["add:0"], 0, CPU)
    assert [len(result.control_detections) for result in results] == [1, 1]
    assert len(attack_contexts) == 3


def test_run_trials_passes_device_to_attacks(dataset, attack_contexts):
    device = torch.device("cuda:1")
    run_trials({"model": dataset}, dataset.originals, ["add:0"], 0, device)
    assert [context.device for context in attack_contexts] == [device, device]


def test_localization_passes_watermarker_device_to_attacks(watermarker, speech, attack_contexts):
    clip = AudioClip(torch.tensor(speech)[None], SAMPLE_RATE).truncate(5)
    measure_localization(watermarker, [clip], ["add:0"], num_splices=1, seed=0)
    assert {context.device for context in attack_contexts} == {watermarker.device}


def test_validate_attacks_rejects_unknown_attack():
    with pytest.raises(LatentmarkError, match="unknown attack 'nois'"):
        validate_attacks(["none", "nois:10"])
