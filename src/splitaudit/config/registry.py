"""The registry of attacks and defenses, and the specs that name them: `name:key=value,...`.

A built-in is a module of `splitaudit.attacks` or `splitaudit.defenses` that assigns `ATTACK` or `DEFENSE`. Another
package adds one through the entry point group of that name. Built-ins are listed from their source, as importing them
loads torch.
"""

import ast
import importlib.util
import inspect
import json
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from splitaudit.common.errors import InputError, format_validation_errors, get_first_line, make_unknown_name_error

USER_FILE_SPEC = re.compile(r"(?P<file>.+\.py):(?P<name>\w+)(?::(?P<settings>.*))?")

PluginKind = Literal["attack", "defense"]


@dataclass(frozen=True)
class Plugin:
    entry_point: EntryPoint
    description: str
    # The default of each setting. None if the settings are unknown until the plug-in is imported.
    settings: dict[str, str] | None = None


@cache
def list_plugins(kind: PluginKind) -> dict[str, Plugin]:
    """Return the plug-ins by name, without importing them. A built-in takes precedence over an entry point."""
    group, attribute = f"splitaudit.{kind}s", kind.upper()
    plugins = {point.name: Plugin(point, f"From {point.module}.") for point in entry_points(group=group)}
    directory = Path(__file__).parents[1] / f"{kind}s"
    for path in [*directory.glob("*.py"), *directory.glob("*/__init__.py")]:
        source = path.read_text(encoding="utf-8")
        if match := re.search(rf"^{attribute}\b[^=\n]*= *(\w*)", source, re.MULTILINE):
            module_name = path.parent.name if path.stem == "__init__" else path.stem
            point = EntryPoint(module_name.replace("_", "-"), f"{group}.{module_name}:{attribute}", group)
            plugins[point.name] = _describe_plugin(point, ast.parse(source), match[1])
    return dict(sorted(plugins.items()))


def load_plugin(kind: PluginKind, spec: str) -> tuple[Any, dict[str, Any]]:
    """Import the object that `spec` names, and return it with the settings of `spec`.

    Raises:
        InputError: No plug-in has that name, the user's file does not import, or the settings are malformed.
    """
    if match := USER_FILE_SPEC.fullmatch(spec.strip()):
        return _load_user_object(kind, Path(match["file"]), match["name"]), parse_settings(
            spec, match["settings"] or ""
        )
    name, _, settings_text = spec.partition(":")
    if name.strip().endswith(".py"):
        raise InputError(f"Name the class in {name} too, as in {name}:My{kind.capitalize()}.")
    return _find_plugin(kind, spec).entry_point.load(), parse_settings(spec, settings_text)


def list_user_files(specs: Iterable[Any]) -> list[Path]:
    """Return the file of each spec of the form `FILE.py:Class`."""
    matches = (USER_FILE_SPEC.fullmatch(spec.strip()) for spec in specs if isinstance(spec, str))
    return [Path(match["file"]) for match in matches if match]


def list_input_files(specs: Iterable[Any]) -> list[Path]:
    """Return the files whose content decides what `specs` do: the user's classes, and those that settings name."""
    texts = [spec for spec in specs if isinstance(spec, str)]
    settings = (parse_settings(spec, spec.partition(":")[2]) for spec in texts if not list_user_files([spec]))
    paths = (Path(value) for values in settings for value in values.values() if isinstance(value, str))
    return [*list_user_files(texts), *filter(Path.is_file, paths)]


def check_spec(kind: PluginKind, spec: str) -> None:
    """Raise InputError for an unknown plug-in or setting name. Values are checked by `construct_plugin`."""
    name = spec.partition(":")[0]
    if USER_FILE_SPEC.fullmatch(spec.strip()) or name.strip().endswith(".py"):
        return
    if (settings := _find_plugin(kind, spec).settings) is not None:
        accepted = [*settings, "on"] if kind == "defense" else [*settings]
        for key in sorted(parse_settings(spec, spec.partition(":")[2]).keys() - accepted):
            raise make_unknown_name_error(f"{name} setting", key, accepted)


def describe_defense(defense: Any) -> str:
    """Return the spec of a built-in defense. Any other object gets parentheses, so that it is never taken for one."""
    if isinstance(defense, str):
        return defense
    attributes = getattr(defense, "__dict__", {})
    values = {key: value for key, value in attributes.items() if isinstance(value, str | int | float) and key[0] != "_"}
    if "_parameters" in attributes:
        # The mode of an `nn.Module` is no setting.
        del values["training"]
    if messages := attributes.get("messages"):
        values.pop("messages", None)
        values["on"] = messages if isinstance(messages, str) else "+".join(messages)
    settings = ",".join(f"{key}={value}" for key, value in values.items())
    package, _, module_name = type(defense).__module__.rpartition(".")
    if package == "splitaudit.defenses":
        return f"{module_name.replace('_', '-')}:{settings}".rstrip(":")
    return f"{type(defense).__name__}({settings})"


def get_spec_name(spec: str) -> str:
    """Return the name of a plug-in, or that of the class in a user's file."""
    match = USER_FILE_SPEC.fullmatch(spec.strip())
    return match["name"] if match else spec.partition(":")[0].strip().lower()


def parse_settings(spec: str, settings_text: str) -> dict[str, Any]:
    """Parse `settings_text`, the `key=value,...` part of `spec`. A value is JSON, or else a string."""
    settings = {}
    for pair in filter(str.strip, settings_text.split(",")):
        key, separator, value = (part.strip() for part in pair.partition("="))
        if not separator or key in settings:
            raise InputError(
                f"Cannot read {pair.strip()!r} in {spec!r}. Write each setting once, as in "
                "noise:sigma=0.5,on=activation+response_grad."
            )
        try:
            settings[key] = json.loads(value)
        except (ValueError, RecursionError):
            settings[key] = value
    return settings


def construct_plugin(spec: str, factory: Any, settings: dict[str, Any], extra_names: Iterable[str] = ()) -> Any:
    """Return `factory(**settings)`.

    Args:
        extra_names: Settings that the caller handles. An error lists them among the accepted ones.

    Raises:
        InputError: A setting is unknown or invalid.
    """
    parameters = inspect.signature(factory).parameters
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in settings.keys() - parameters.keys():
            raise make_unknown_name_error(f"{spec.partition(':')[0]} setting", key, [*parameters, *extra_names])
    try:
        return factory(**settings)
    except (TypeError, ValueError) as error:
        reasons = format_validation_errors(error) if isinstance(error, ValidationError) else [get_first_line(error)]
        raise InputError(f"{spec!r} cannot be set up: {'; '.join(reasons)}.") from error


def _find_plugin(kind: PluginKind, spec: str) -> Plugin:
    if (plugin := list_plugins(kind).get(get_spec_name(spec))) is None:
        raise make_unknown_name_error(kind, spec.partition(":")[0], list_plugins(kind))
    return plugin


def _load_user_object(kind: PluginKind, path: Path, name: str) -> Any:
    module_spec = importlib.util.spec_from_file_location(f"splitaudit_own_{path.stem}", path)
    if not path.is_file() or module_spec is None or module_spec.loader is None:
        raise InputError(f"There is no file {path}. Name your own {kind} as FILE.py:Class.")
    module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
    try:
        module_spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"{path} does not import: {type(error).__name__}: {get_first_line(error)}") from error
    definitions = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in definitions:
        raise make_unknown_name_error(f"class in {path} named", name, definitions)
    return definitions[name]


def _describe_plugin(entry_point: EntryPoint, module: ast.Module, object_name: str) -> Plugin:
    """Read the first paragraph of the docstring, and the fields, of the definition of `object_name`."""
    definitions = (node for node in module.body if isinstance(node, ast.ClassDef | ast.FunctionDef))
    definition = next((node for node in definitions if node.name == object_name), None)
    docstring = (definition and ast.get_docstring(definition)) or ast.get_docstring(module) or ""
    description = " ".join(docstring.split("\n\n")[0].split())
    if not definition or any(isinstance(node, ast.FunctionDef) and node.name == "__init__" for node in definition.body):
        return Plugin(entry_point, description)
    fields = [node for node in definition.body if isinstance(node, ast.AnnAssign)]
    settings = {ast.unparse(field.target): _format_default(field.value) for field in fields}
    return Plugin(entry_point, description, settings if isinstance(definition, ast.ClassDef) else {})


def _format_default(value: ast.expr | None) -> str:
    if isinstance(value, ast.Call):
        value = value.args[0] if value.args else value.keywords[0].value
    return ast.unparse(value).strip("'").lower() if value else ""
