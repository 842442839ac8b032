"""Give a public function a typed signature with the fields of its options class, so each option is declared once."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from splitaudit.config.options import Options

Function = TypeVar("Function", bound=Callable[..., Any])

# The options whose validators accept more than the validated type.
_INPUT_TYPES: dict[str, Any] = {
    "model": str | Path,
    "attacker_model": str | Path,
    "cut": int | str,
    # A spec, a defense object, or a list of either.
    "defense": Any,
}


def declare_options(options_class: type[Options]) -> Callable[[Function], Function]:
    """Replace `**options` in the function's signature and docstring by the fields of `options_class`.

    Every default is None, which stands for the value in the TOML file, or else the field's default.
    `scripts/write_stub.py` writes these signatures to `__init__.pyi`, for editors and type checkers.
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        parameters = {name: value for name, value in signature.parameters.items() if value.kind != value.VAR_KEYWORD}
        descriptions = []
        for name, field in options_class.model_fields.items():
            has_default = not field.is_required() and field.default not in (None, [], {})
            descriptions.append(f"    {name}: {field.description}" + (f" Default: {field.default!r}." * has_default))
            annotation = _INPUT_TYPES.get(name) or _get_input_type(field.annotation)
            annotation = annotation if annotation is Any else annotation | None
            keyword = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            parameters.setdefault(name, keyword)
        function.__signature__ = signature.replace(parameters=list(parameters.values()))  # type: ignore[attr-defined]
        raises = "Raises:\n    InputError: An option, a file or the model is invalid."
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Args:", *descriptions, "", raises])
        return function

    return decorate


def _get_input_type(annotation: Any) -> Any:
    if annotation is Path or Path in get_args(annotation):
        return str | Path
    if get_origin(annotation) is list:
        return str | Sequence[str]
    if get_origin(annotation) is dict:
        return str | Sequence[str] | (Mapping[str, str] if get_args(annotation)[1] is str else Mapping[str, float])
    return annotation
