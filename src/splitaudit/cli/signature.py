"""Giving a command the fields of an options class, so that each option is declared once."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from splitaudit.cli.failures import CommandError
from splitaudit.common.errors import InputError
from splitaudit.config.options import Options

Command = Callable[..., Any]

_LEADING_OPTIONS = ("model", "data", "cut", "out", "capture", "mode", "defense", "steps", "documents", "length")


def add_options(options: type[Options], argument: str | None = None) -> Callable[[Command], Command]:
    """Every default is None, so a config file's value stands unless the option is given.

    An unexpected exception becomes a `CommandError`, as what may be said of it depends on the options.
    """

    def decorate(command: Command) -> Command:
        fields = dict(options.model_fields)
        parameters = []
        if argument == "config":
            info = typer.Argument(help="A TOML file whose keys are these options.", show_default=False)
            parameters.append(_build_parameter("config", Annotated[Path | None, info]))
        elif argument:
            field = fields.pop(argument)
            option_type: Any = field.annotation
            info = typer.Argument(help=field.description, show_default=False)
            parameters.append(_build_parameter(argument, Annotated[option_type, info], field.is_required()))
        for name in sorted(fields, key=lambda name: (*_LEADING_OPTIONS, name).index(name)):
            parameters.append(_build_parameter(name, _build_annotation(fields[name])))

        @wraps(command)
        def run_command(**given: Any) -> Any:
            validated = options.parse(given | {"config": None}, given.get("config"))
            try:
                return command(**given)
            except (InputError, EOFError, BrokenPipeError):
                raise
            except Exception as error:
                raise CommandError(error, validated) from error

        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run_command

    return decorate


def _build_parameter(name: str, annotation: Any, required: bool = False) -> inspect.Parameter:
    default = inspect.Parameter.empty if required else None
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def _build_annotation(field: FieldInfo) -> Any:
    option_type: Any = field.annotation
    choices = "|".join(get_args(option_type)) if get_origin(option_type) is Literal else None
    if get_origin(option_type) in (list, dict):
        option_type = list[str]
    elif option_type is not bool:
        # The options class reads numbers too, so that it can report all problems at once.
        choices, option_type = {int: "INTEGER", float: "NUMBER"}.get(option_type, choices), str
    default = None if field.is_required() else field.default
    default_text = ", ".join(default) if isinstance(default, list | dict) else "" if default is None else str(default)
    return Annotated[
        option_type | None, typer.Option(help=field.description, metavar=choices, show_default=default_text or False)
    ]
