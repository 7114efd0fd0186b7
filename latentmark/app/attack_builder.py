"""The controls that compose a chain of attacks, in the syntax of the command line."""

from typing import Any

import gradio as gr

from latentmark.app.service import MAX_CHAIN_PASSES
from latentmark.attacks import ATTACKS

PRESETS = {
    "Neural codec": "mimi:32",
    "Codec, 3 times": "mimi:32,times=3",
    "MP3": "mp3:32",
    "Noisy call": "noise:25+telephone",
    "Room": "reverb:0.4,wet=-3+noise:30",
    "Faster": "fast:1.15",
}
DEFAULT_PRESET = "Neural codec"
DEFAULT_ATTACK = "noise"
MAX_CHAIN_LENGTH = 300
NUM_SETTING_FIELDS = max(len(attack.settings) for attack in ATTACKS.values())
BACKGROUND_EVENT: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden"}


def create_attack_builder() -> gr.Textbox:
    """Add the controls to the current layout, and return the field that holds the chain's text."""
    preset = gr.Radio(list(PRESETS), value=DEFAULT_PRESET, label="Preset", elem_id="preset")
    chain = gr.Textbox(
        PRESETS[DEFAULT_PRESET], label="Chain", max_length=MAX_CHAIN_LENGTH, max_lines=1, elem_id="chain"
    )
    with gr.Accordion(f"Add any of {len(ATTACKS)} attacks to the chain", open=False):
        attack_name = gr.Dropdown(
            sorted(ATTACKS),
            value=DEFAULT_ATTACK,
            label="Attack",
            info=ATTACKS[DEFAULT_ATTACK].summary,
            elem_id="attack-name",
        )
        with gr.Row():
            setting_fields = [
                gr.Textbox(**properties, max_lines=1, min_width=110)
                for properties in _get_field_properties(DEFAULT_ATTACK)
            ]
        num_passes = gr.Slider(1, MAX_CHAIN_PASSES, value=1, step=1, label="Passes")
        with gr.Row():
            add_button = gr.Button("Add to the chain", min_width=140)
            clear_button = gr.Button("Clear the chain", min_width=140)

    preset.input(PRESETS.get, preset, chain, **BACKGROUND_EVENT)
    attack_name.change(_show_settings, attack_name, [attack_name, *setting_fields], **BACKGROUND_EVENT)
    # Editing the chain also deselects the preset.
    add_button.click(
        _append_step, [chain, attack_name, num_passes, *setting_fields], [chain, preset], **BACKGROUND_EVENT
    )
    clear_button.click(lambda: ("", None), None, [chain, preset], **BACKGROUND_EVENT)
    return chain


def _get_field_properties(attack_name: str) -> list[dict[str, Any]]:
    """Return the properties of every setting field. Those that the attack does not need are hidden."""
    visible_fields = [
        {
            "label": label,
            "value": setting.default,
            "info": f"{setting.minimum:g} to {setting.maximum:g}; a..b draws a random value",
            "visible": True,
        }
        for label, setting in ATTACKS[attack_name].settings.items()
    ]
    return visible_fields + [{"value": "", "visible": False}] * (NUM_SETTING_FIELDS - len(visible_fields))


def _show_settings(attack_name: str) -> list[dict[str, Any]]:
    field_updates = [gr.update(**properties) for properties in _get_field_properties(attack_name)]
    return [gr.update(info=ATTACKS[attack_name].summary), *field_updates]


def _append_step(chain_text: str, attack_name: str, num_passes: float, *values: str) -> tuple[str, None]:
    labels = ATTACKS[attack_name].settings
    arguments = [f"{label}={value.strip()}" for label, value in zip(labels, values, strict=False)]
    if num_passes > 1:
        arguments.append(f"times={num_passes:g}")
    step_text = f"{attack_name}:{','.join(arguments)}" if arguments else attack_name
    chain_text = chain_text.strip()
    return (f"{chain_text}+{step_text}" if chain_text else step_text), None
