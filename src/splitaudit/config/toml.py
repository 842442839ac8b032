"""Reading a TOML file of options, within its limits."""

import tomllib
from pathlib import Path
from typing import Any

from splitaudit.common.errors import InputError, get_first_line

MAX_CONFIG_BYTES, MAX_DEPTH, MAX_DOTS = 2**17, 16, 256


def read_toml(path: Path) -> dict[str, Any]:
    if path.is_dir():
        raise InputError(
            f"{path} is a directory, not a TOML file of options. To audit a capture, run `splitaudit audit --capture`."
        )
    if not path.is_file() or path.stat().st_size > MAX_CONFIG_BYTES:
        raise InputError(f"There is no config file {path}, or it is over 128 KiB. Give a TOML file of options.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        # The parser's memory grows with the square of a dotted key's length.
        if (
            max(line.count(".") for line in text.split("\n")) > MAX_DOTS
            or _compute_depth(table := tomllib.loads(text)) > MAX_DEPTH
        ):
            raise RecursionError
    except RecursionError as error:
        raise InputError(
            f"{path} nests over {MAX_DEPTH} deep, or has a line of over {MAX_DOTS} dots. Flatten it."
        ) from error
    except ValueError as error:
        raise InputError(f"{path} is not TOML in UTF-8: {get_first_line(error)}") from error
    return normalize_option_names(table)


def _compute_depth(value: Any) -> int:
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + max(map(_compute_depth, children), default=0)


def normalize_option_names(table: dict[str, Any]) -> dict[str, Any]:
    """Return `table` with each key spelled as the Python keyword is."""
    names = (key.strip().lower().replace("-", "_") for key in table)
    return {"defense" if name == "defenses" else name: value for name, value in zip(names, table.values(), strict=True)}
