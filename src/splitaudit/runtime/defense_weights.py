"""The trained parameters of defenses, which `train` saves beside the model and later commands load from there."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from splitaudit.common.errors import InputError, get_first_line
from splitaudit.common.files import write_file
from splitaudit.config.registry import get_spec_name
from splitaudit.defenses.pipeline import DefensePipeline

WEIGHTS_FILE = "defense_weights.safetensors"


def save_defense_weights(defenses: DefensePipeline, model_directory: Path) -> None:
    """Write nothing unless a defense has parameters."""
    states = [state for module in defenses.modules.values() if (state := module.state_dict())]
    tensors = {
        f"{index}.{name}": value.cpu().contiguous().clone()
        for index, state in enumerate(states)
        for name, value in state.items()
    }
    if tensors:
        metadata = {"format": "pt", "defenses": json.dumps(list_trained_defenses(defenses))}
        write_file(model_directory / WEIGHTS_FILE, save(tensors, metadata))


def load_defense_weights(defenses: DefensePipeline, model_name: str) -> bool:
    """Load the parameters that were saved with the model `model_name`. Return whether there were any.

    Raises:
        InputError: They are damaged, or belong to other defenses.
    """
    path, descriptions = Path(model_name) / WEIGHTS_FILE, list_trained_defenses(defenses)
    if not descriptions or not path.is_file():
        return False
    try:
        with safe_open(path, "pt") as file:
            stored_descriptions = json.loads(file.metadata()["defenses"])
        if [*map(_get_name, stored_descriptions)] != [*map(_get_name, descriptions)]:
            raise ValueError(f"it is of {'; '.join(stored_descriptions)}")
        tensors = load_file(path)
        for index, module in enumerate(module for module in defenses.modules.values() if module.state_dict()):
            module.load_state_dict({name: tensors[f"{index}.{name}"] for name in module.state_dict()})
    except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{path} does not fit {'; '.join(descriptions)} ({get_first_line(error).rstrip(':')}). "
            "Give the --defense options that the model was trained with, or move that file."
        ) from error
    return True


def list_trained_defenses(defenses: DefensePipeline) -> list[str]:
    """Return the description of each defense that has parameters. `defenses` must be set up."""
    return [defenses.stages[index].description for index, module in defenses.modules.items() if module.state_dict()]


def describe_untrained_defenses(defenses: DefensePipeline) -> str:
    descriptions = "; ".join(defenses.stages[index].description for index in defenses.modules)
    return (
        f"No training ran, so {descriptions} acts as it was constructed, which may hide nothing. "
        "Train with it in `splitaudit train`, and give that run's model directory as --model."
    )


def _get_name(description: str) -> str:
    """An object is described as `Class(settings)`, and the same class in a file as `FILE.py:Class:settings`."""
    return get_spec_name(description).partition("(")[0].lower()
