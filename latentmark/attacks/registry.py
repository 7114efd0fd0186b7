"""The table of attacks, and the decorator that adds to it."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

AttackFunction = Callable[..., Tensor]


@dataclass(frozen=True)
class AttackContext:
    """The inputs of an attack other than the audio and its settings.

    Attributes:
        sample_rate: Of the audio, in Hz.
        rng: The source of every random value.
        original: The audio before it was watermarked. Only `replace` needs it.
        max_seconds: A chain raises an error as soon as the audio is longer than this.
        device: Runs the neural codecs. None selects the audio's device.
    """

    sample_rate: int
    rng: np.random.Generator
    original: Tensor | None = None
    max_seconds: float = math.inf
    device: torch.device | None = None


@dataclass(frozen=True)
class Setting:
    """A numeric parameter of an attack.

    Attributes:
        default: A number or a range in the chain syntax, such as "20" or "0.1..0.5".
        minimum: The smallest valid value.
        maximum: The largest valid value.
        is_integer: Whether only integers are valid.
    """

    default: str
    minimum: float
    maximum: float
    is_integer: bool = False


@dataclass(frozen=True)
class Attack:
    """A registered function, and its settings by their names in the chain syntax."""

    function: AttackFunction
    settings: dict[str, Setting]

    @property
    def summary(self) -> str:
        """The first line of the function's docstring."""
        return (inspect.getdoc(self.function) or "").partition("\n")[0]


ATTACKS: dict[str, Attack] = {}


def register_attack(name: str, **settings: Setting) -> Callable[[AttackFunction], AttackFunction]:
    """Return a decorator that registers `function(audio, context, *values)` as the attack `name`.

    The function receives one value for each of `settings`, in their order. Its input and its output have the shape
    (num_channels, num_samples), and it must not modify its input. The first line of its docstring is shown to users.
    """

    def register_function(function: AttackFunction) -> AttackFunction:
        ATTACKS[name] = Attack(function, settings)
        return function

    return register_function
