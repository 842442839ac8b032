"""Checking for the packages of an optional extra."""

from importlib.util import find_spec

from splitaudit.common.errors import InputError

_MODULES_BY_EXTRA = {
    "datasets": ("datasets",),
    "ray": ("ray",),
    "gguf": ("gguf",),
    "llama-cpp": ("gguf", "llama_cpp"),
    "pseudonymize": ("presidio_analyzer",),
}


def require_extra(extra: str, feature: str) -> None:
    """Raise InputError with the install command, unless the packages of `extra`, which `feature` needs, exist."""
    if not all(map(find_spec, _MODULES_BY_EXTRA[extra])):
        raise InputError(f"{feature} needs an extra. Run: pip install 'splitaudit[{extra}]'")
