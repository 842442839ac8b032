"""The values in a record's fields: missing, repeated, nested, or serialized in a string."""

import ast
import json
import math
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any


class RecordError(ValueError):
    """A record cannot be read. The message is a predicate, to which the caller prepends the record's location."""


class RepeatedValues(list[Any]):
    """The values of several columns that have one name."""


def normalize_fields(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """Return the values by stripped, lower-case name."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        name = str(key).strip().casefold()
        if name not in fields:
            fields[name] = value
        elif isinstance(fields[name], RepeatedValues):
            fields[name].append(value)
        else:
            fields[name] = RepeatedValues([fields[name], value])
    return fields


def is_missing(value: Any) -> bool:
    if isinstance(value, (str, list, dict)):
        return not value
    return value is None or (isinstance(value, float) and math.isnan(value))


def iter_leaves(value: Any) -> Iterator[Any]:
    """Yield the scalars in a nested value, other than missing values and binary data."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_leaves(item)
    elif not is_missing(value) and not isinstance(value, bytes):
        yield value


def is_prose(value: Any) -> bool:
    """Return whether `value` is running text, and not an identifier, a label or a timestamp."""
    if not isinstance(value, str):
        return False
    prefix = value[:200]
    word_count = len(prefix.split())
    if word_count >= 4 or (word_count == 3 and len(prefix) >= 25):
        return word_count >= 8 or 2 * sum(map(str.isalpha, prefix)) > len(prefix)
    # Chinese, Japanese and Thai have no spaces, and take three bytes a character.
    return len(prefix) >= 10 and len(prefix.encode(errors="replace")) >= 2 * len(prefix)


def parse_literal(source: str) -> Any:
    """Parse JSON, or the `repr` of lists and dicts that a dataframe writes. Return None if `source` is neither."""
    try:
        return json.loads(source)
    except (ValueError, RecursionError):
        pass
    # NumPy separates the items of an array with a line break alone.
    source = re.sub(r"\}\r?\n *\{", "}, {", source.strip())
    try:
        # A warning about an invalid escape sequence would quote the data.
        with warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(ast.literal_eval(source)))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def encode_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
