"""The ids of a cell and of its system, which are hashes of its options and of its input files."""

import hashlib
import json
from collections.abc import Collection
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_json

from splitaudit.capture.format import MANIFEST, Manifest
from splitaudit.common.errors import InputError
from splitaudit.common.run_directory import compute_sha256
from splitaudit.config.options import TRAINED, AuditOptions, RunOptions
from splitaudit.config.registry import list_input_files
from splitaudit.models.gguf_files import is_gguf_file
from splitaudit.models.loading import list_model_files
from splitaudit.models.tokenizer_loading import load_tokenizer
from splitaudit.sweeps.design import DEFAULT_SAMPLE

# The default `length` of the sweeps whose ids have no tokenizer hash.
LEGACY_LENGTH = 32
# These options do not apply to a capture, but its stored ids include these values.
_CAPTURE_PLACEHOLDERS = DEFAULT_SAMPLE | {"length": LEGACY_LENGTH}
# Stored ids depend on this order. Any other option is hashed only if it differs from its default.
_ALWAYS_HASHED_OPTIONS = (
    *("device", "model", "cut", "dtype", "defense", "replicas", "data", "column", "length", "short", "documents"),
    *("steps", "batch", "tune", "learning_rate", "lora_rank", "dropout", "seed", "preset", "mode", "answer_tokens"),
    *("capture", "truth", "attack", "attacker_model", "only", "probes", "calibration", "property", "secret", "seeds"),
    *("waive", "limit", "rare_limit", "utility_limit", "show_text", "out"),
)
_SYSTEM_OPTIONS = RunOptions.model_fields.keys() - {"preset", "documents"} | {"mode", "answer_tokens", "property"}
# These vary between the cells of one system.
_SYSTEM_INDEPENDENT_OPTIONS = {"seed": 0, "data": None, "property": None, "answer_tokens": 0, "device": "auto"}


class CellIds(NamedTuple):
    cell: str
    system: str


class CellHasher:
    """Reads each input once, however many cells use it."""

    def __init__(self) -> None:
        self._hash_path = cache(compute_sha256)
        self._hash_model = cache(_hash_model)
        self._hash_tokenizer = cache(_hash_tokenizer)
        self._find_declared_model = cache(_find_declared_model)

    def compute_ids(self, options: AuditOptions, is_legacy: bool) -> CellIds:
        """Return ids that change with any option or input file, so that a changed cell is run again.

        Args:
            is_legacy: Compute the ids of a sweep stored with `LEGACY_LENGTH` as its default. They cover a tokenizer
                only through its model's directory or revision.
        """
        paths = [options.data, options.capture, options.truth, *list_input_files([*options.defense, *options.attack])]
        input_hashes = [self._hash_path(path) if path.exists() else str(path) for path in paths if path]
        model = options.model or self._find_declared_model(options.truth, options.capture)
        # With `attacker_model`, the weights that a capture declares are never read, and may be absent.
        input_hashes.append(self._hash_model(options.model if options.attacker_model else model))
        if not is_legacy:
            input_hashes.append(self._hash_tokenizer(model, options.attacker_model))
        values = _dump_hashed_options(options)
        if options.capture:
            values |= _CAPTURE_PLACEHOLDERS
        cell_options = _serialize_values(values, values.keys() - {"data"})
        system_options = _serialize_values(values | _SYSTEM_INDEPENDENT_OPTIONS, _SYSTEM_OPTIONS)
        attacker_hash = self._hash_model(options.attacker_model)
        return CellIds(
            cell=_hash_strings(cell_options, *input_hashes, attacker_hash, version("splitaudit")),
            system=_hash_strings(system_options, *input_hashes),
        )


def _dump_hashed_options(options: AuditOptions) -> dict[str, Any]:
    """Return the JSON value of each hashed option, in hashing order."""
    values = options.model_dump(mode="json")
    other_names = sorted(options.model_dump(exclude_defaults=True).keys() - set(_ALWAYS_HASHED_OPTIONS))
    return {name: values[name] for name in (*_ALWAYS_HASHED_OPTIONS, *other_names) if name in values}


def _serialize_values(values: dict[str, Any], names: Collection[str]) -> str:
    return to_json({name: value for name, value in values.items() if name in names}).decode()


def _find_declared_model(*capture_directories: Path | None) -> str | None:
    manifests = (path for directory in capture_directories if directory for path in directory.rglob(MANIFEST))
    return min(filter(None, (Manifest.read(path.parent).model for path in manifests)), default=None)


def _hash_model(name: str | None) -> str:
    """A model in the Hugging Face cache is identified by its revision, as its weights may not be downloaded yet."""
    if not name or name == TRAINED:
        return ""
    directories = dict.fromkeys(path if is_gguf_file(str(path)) else path.parent for path in list_model_files(name))
    return " ".join(path.name if path.match("models--*/snapshots/*") else compute_sha256(path) for path in directories)


def _hash_tokenizer(*model_names: str | None) -> str:
    """Hash the tokenizer that an audit of these models loads. If there is none, the cell reports that when it runs."""
    if not (names := [name for name in model_names if name and name != TRAINED]):
        return ""
    try:
        tokenizer = load_tokenizer(*names)
    except InputError:
        return ""
    settings = json.dumps([tokenizer.chat_template, tokenizer.special_tokens_map], sort_keys=True)
    return _hash_strings(tokenizer.backend_tokenizer.to_str(), settings)


def _hash_strings(*parts: str) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:12]
