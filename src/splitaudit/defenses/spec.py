"""Building a defense from its spec: `name`, `name:key=value,...` or `file.py:Class:key=value,...`."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeGuard

from torch import nn

from splitaudit.common.errors import InputError, make_unknown_name_error
from splitaudit.common.randomness import fork_seeded_rng
from splitaudit.common.wire import GRADIENTS, MESSAGES, Site
from splitaudit.config.registry import (
    construct_plugin,
    describe_defense,
    get_spec_name,
    list_plugins,
    list_user_files,
    load_plugin,
)
from splitaudit.defenses.base import Defense, DefenseProperties, Reversible

ROW_SITES: tuple[Site, ...] = ("embedding", *MESSAGES)


@dataclass(frozen=True)
class DefenseStage:
    """A defense, with the sites that it acts on."""

    defense: Defense
    messages: tuple[Site, ...]
    description: str

    @property
    def properties(self) -> DefenseProperties:
        return _get_properties(self.defense)

    @property
    def module(self) -> nn.Module | None:
        """The defense, if it is trainable: a module with no `apply` of its own."""
        return self.defense if _is_trainable(self.defense) else None

    @property
    def changes_input(self) -> bool:
        """Whether it acts before the first block: on text, tokens or embeddings."""
        return any(site not in MESSAGES for site in self.messages)

    @property
    def is_reversible(self) -> bool:
        return self.properties.acts_on == "rows" and isinstance(self.defense, Reversible)

    @property
    def has_secret_key(self) -> bool:
        """Whether the attacker's own copy of the defense would transform rows differently from the client's."""
        return self.is_reversible or self.properties.is_secret_key


def build_stage(spec: str | Defense) -> DefenseStage:
    """Build the defense that `spec` names. An object is copied, so that each run starts from the caller's state.

    Raises:
        InputError: The name, a setting or the user's file is invalid.
    """
    if not isinstance(spec, str):
        return _create_stage(copy.deepcopy(spec), None, describe_defense(spec))
    defense_class, settings = load_plugin("defense", spec)
    on = settings.pop("on", None)
    # Initial parameters are public, and the same in every process.
    with fork_seeded_rng("defense"):
        defense = construct_plugin(spec, defense_class, settings, ["on"])
    return _create_stage(defense, None if on is None else str(on).split("+"), spec)


def is_installed(spec: str) -> bool:
    """Return whether building `spec` runs only installed code. A capture's manifest must never run a file."""
    return not list_user_files([spec]) and get_spec_name(spec) in list_plugins("defense")


def are_builtin_specs(specs: Iterable[str | Defense]) -> bool:
    """Return whether each of `specs` is a string that names a defense of this package."""
    return all(
        isinstance(spec, str) and load_plugin("defense", spec)[0].__module__.startswith("splitaudit.") for spec in specs
    )


def _is_trainable(defense: Any) -> TypeGuard[nn.Module]:
    return isinstance(defense, nn.Module) and type(defense).apply is nn.Module.apply


def _get_properties(defense: Any) -> DefenseProperties:
    declared = getattr(defense, "properties", None)
    return declared if isinstance(declared, DefenseProperties) else DefenseProperties()


def _create_stage(defense: Any, on: list[str] | None, description: str) -> DefenseStage:
    if _is_trainable(defense) and type(defense).forward is nn.Module.forward:
        raise InputError(f"The defense {description} is an nn.Module, so it needs a method forward(rows, context).")
    if isinstance(defense, type) or not callable(getattr(defense, "apply", None)):
        raise InputError(f"The defense {description} must be an object with a method apply(rows, context).")
    if (acts_on := _get_properties(defense).acts_on) != "rows":
        if on:
            raise InputError(f"{description} acts on {acts_on}, before any message exists. Leave out on=.")
        return DefenseStage(defense, (acts_on,), description)
    names: Any = on or getattr(defense, "messages", "activation")
    messages = tuple(name.strip() for name in ([names] if isinstance(names, str) else names))
    for name in messages:
        if name not in ROW_SITES:
            raise make_unknown_name_error("message", name, ROW_SITES)
    stage = DefenseStage(defense, messages, description)  # type: ignore[arg-type]
    if stage.module is not None and set(messages) & set(GRADIENTS):
        raise InputError(f"{description} is trainable, and no loss depends on a gradient. Put it on `activation`.")
    if stage.has_secret_key and messages != ("activation",):
        raise InputError(
            f"{description} is put on `activation` and taken off `response`, and the gradients follow by "
            "themselves. Leave out on=."
        )
    return stage
