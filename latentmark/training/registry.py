"""The table of training methods, from which `latentmark train` builds its help and validates its options."""

from collections.abc import Mapping
from dataclasses import dataclass

from latentmark.errors import LatentmarkError
from latentmark.training import deltamark, neumark, waveform
from latentmark.training.recipe import Recipe, RecipeConfig


@dataclass(frozen=True)
class TrainingMethod:
    """A row of TRAINING_METHODS.

    Attributes:
        name: The argument of `latentmark train`.
        description: A noun phrase, for the help.
        recipe_class: Constructed with a config from `presets`.
        default_codec_name: A key of CODECS.
        presets: Configs by name. The first is the default.
        options: The command-line options that it takes, beyond those that every method takes.
    """

    name: str
    description: str
    recipe_class: type[Recipe]
    default_codec_name: str
    presets: Mapping[str, RecipeConfig]
    options: tuple[str, ...]

    def get_preset(self, name: str | None) -> RecipeConfig:
        """Return the config called `name`, or the default one for None."""
        if name is None:
            return next(iter(self.presets.values()))
        if name not in self.presets:
            raise LatentmarkError(f"{self.name} has no preset {name!r}; choose from {', '.join(self.presets)}")
        return self.presets[name]


DEFAULT_METHOD = "waveform"
TRAINING_METHODS = {
    method.name: method
    for method in (
        TrainingMethod(
            name="waveform",
            description="the default embedder and the chip estimator",
            recipe_class=waveform.WaveformRecipe,
            default_codec_name="mimi",
            presets={"default": waveform.WaveformRecipeConfig()},
            options=("--music", "--init"),
        ),
        TrainingMethod(
            name="deltamark",
            description="DeltaMark as published",
            recipe_class=deltamark.DeltaMarkRecipe,
            default_codec_name="encodec",
            presets={"paper": deltamark.PAPER_PRESET, "small": deltamark.SMALL_PRESET},
            options=("--codec", "--preset", "--batch", "--no-cycle"),
        ),
        TrainingMethod(
            name="neumark",
            description="NeuMark as published",
            recipe_class=neumark.NeuMarkRecipe,
            default_codec_name="speechtokenizer",
            presets={"paper": neumark.PAPER_PRESET, "small": neumark.SMALL_PRESET},
            options=("--codec", "--preset", "--batch", "--reference"),
        ),
    )
}


def get_training_method(name: str) -> TrainingMethod:
    if name not in TRAINING_METHODS:
        raise LatentmarkError(f"unknown training method {name!r}; choose from {', '.join(TRAINING_METHODS)}")
    return TRAINING_METHODS[name]
