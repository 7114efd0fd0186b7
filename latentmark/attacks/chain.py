"""Parses and applies a chain of attacks, such as `noise:snr=10..30+mimi:8,times=4`."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from latentmark.attacks.registry import ATTACKS, AttackContext, Setting
from latentmark.errors import LatentmarkError

STEP_SEPARATOR = re.compile(r"\+(?![\d.])")  # before a number, "+" is its sign or the sign of its exponent
TIMES_SETTING = Setting("1", 1, 100, is_integer=True)  # every attack accepts it


class ValueRange(NamedTuple):
    """The inclusive bounds from which a setting's value is drawn. They are equal for a fixed value."""

    low: float
    high: float


@dataclass(frozen=True)
class AttackStep:
    """One attack of a chain. Steps that do the same compare equal, however they were written.

    Attributes:
        name: A key of `ATTACKS`.
        setting_ranges: One range for each of the attack's settings, in their order.
        times: The range of the number of passes.
    """

    name: str
    setting_ranges: tuple[ValueRange, ...]
    times: ValueRange

    def __call__(self, audio: Tensor, context: AttackContext) -> Tensor:
        """Attack audio of shape (num_channels, num_samples). Each pass draws its own values."""
        attack = ATTACKS[self.name]
        num_passes = int(_draw_value(TIMES_SETTING, self.times, context.rng))
        for _ in range(num_passes):
            values = [
                _draw_value(setting, value_range, context.rng)
                for setting, value_range in zip(attack.settings.values(), self.setting_ranges, strict=True)
            ]
            audio = attack.function(audio, context, *values)
            if audio.shape[1] == 0:
                raise LatentmarkError(f"the attack '{self.name}' left no audio")
            if audio.shape[1] > context.max_seconds * context.sample_rate:
                raise LatentmarkError(f"the attack '{self.name}' made the audio longer than {context.max_seconds:g} s")
        return audio


class AttackChain:
    """Attacks that are applied in order.

    Args:
        steps: Parsed steps, or text. In text, `+` separates attacks, and an attack's settings follow a colon. The
            first setting needs no name, `low..high` draws a value for each pass, and `times` repeats the attack.

    Raises:
        LatentmarkError: The text has an unknown attack or setting, or a value outside its setting's limits.
    """

    def __init__(self, steps: str | Iterable[AttackStep]) -> None:
        if isinstance(steps, str):
            steps = [_parse_step(text.strip()) for text in STEP_SEPARATOR.split(steps)]
        self.steps = tuple(steps)

    @property
    def max_pass_count(self) -> int:
        """The largest total number of passes that one call can draw."""
        return sum(int(step.times.high) for step in self.steps)

    def __call__(self, audio: Tensor, context: AttackContext) -> Tensor:
        """Attack audio of shape (num_channels, num_samples). The output may have another length."""
        for step in self.steps:
            audio = step(audio, context)
        return audio


def _draw_value(setting: Setting, value_range: ValueRange, rng: np.random.Generator) -> float:
    if setting.is_integer:
        return int(rng.integers(int(value_range.low), int(value_range.high) + 1))
    return rng.uniform(value_range.low, value_range.high)


def _parse_step(text: str) -> AttackStep:
    name, _, arguments = text.partition(":")
    if name not in ATTACKS:
        raise LatentmarkError(f"unknown attack {name!r}; choose from {', '.join(sorted(ATTACKS))}")
    settings = ATTACKS[name].settings | {"times": TIMES_SETTING}

    value_texts: dict[str, str] = {}
    for argument in filter(None, arguments.split(",")):
        label, _, value_text = argument.rpartition("=")
        label = label.strip() or next(iter(settings))
        if label not in settings:
            raise LatentmarkError(f"{name} has no setting {label!r}; it has {', '.join(settings)}")
        if label in value_texts:
            raise LatentmarkError(f"{name} was given {label} twice; name each setting after the first")
        value_texts[label] = value_text

    *setting_ranges, times = (
        _parse_range(value_texts.get(label, setting.default), setting, f"{name}'s {label}")
        for label, setting in settings.items()
    )
    return AttackStep(name, tuple(setting_ranges), times)


def _parse_range(text: str, setting: Setting, description: str) -> ValueRange:
    """Parse `value` or `low..high`. `description` names the setting in the error message."""
    low_text, _, high_text = text.partition("..")
    try:
        low, high = float(low_text), float(high_text or low_text)
    except ValueError:
        low = high = math.nan
    is_within_limits = setting.minimum <= low <= high <= setting.maximum
    has_valid_type = not setting.is_integer or (low.is_integer() and high.is_integer())
    if not (is_within_limits and has_valid_type):
        expected = "an integer" if setting.is_integer else "a number"
        raise LatentmarkError(
            f"{description} must be {expected} from {setting.minimum:g} to {setting.maximum:g}, not {text!r}"
        )
    return ValueRange(low, high)
