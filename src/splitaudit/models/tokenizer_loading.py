"""Loading a model's tokenizer, and listing its files."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers import PreTrainedTokenizerBase as Tokenizer

from splitaudit.common.errors import InputError
from splitaudit.models.gguf_files import is_gguf_file
from splitaudit.models.loading import find_base_name, find_config_file, guard_loading, resolve_name

# If mistral-common is installed, transformers would load a tekken.json with it, which gives no token offsets.
_TOKENIZER_OPTIONS: dict[str, Any] = {"trust_remote_code": False, "mistral_format": False}
# The files from which transformers builds a tokenizer that is backed by `tokenizers`, and its chat templates.
_TOKENIZER_FILE_PATTERNS = (
    "tokenizer*.json",
    "tokenizer.model*",
    "*.model",
    "*vocab*.json",
    "vocab.txt",
    "merges.txt",
    "tekken.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)


def load_tokenizer(name: str, *fallback_names: str) -> Tokenizer:
    """Load the tokenizer of the first model that has one. An adapter with no tokenizer files uses its base's.

    Raises:
        InputError: If neither `name` nor any of `fallback_names` has a tokenizer that is backed by `tokenizers`.
    """
    try:
        with guard_loading(name):
            if (base_name := find_base_name(name)) and not _find_tokenizer_files(name):
                return load_tokenizer(base_name)
            tokenizer = AutoTokenizer.from_pretrained(resolve_name(name), **_TOKENIZER_OPTIONS)
        # Given a directory with no tokenizer files, transformers builds one with an empty vocabulary.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise InputError(f"{name} holds no tokenizer. Add it with tokenizer.save_pretrained({name!r}).")
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError(f"The tokenizer of {name} is not built on `tokenizers`. Convert it to a tokenizer.json.")
    except InputError:
        if not fallback_names:
            raise
        return load_tokenizer(*fallback_names)
    return tokenizer


def list_tokenizer_files(name: str) -> list[Path]:
    """List the vocabulary, settings and chat template files of the tokenizer that `load_tokenizer(name)` loads.

    Returns:
        The paths in a fixed order, or an empty list if the tokenizer has no files of its own.

    Raises:
        InputError: If `name` is not a model or an adapter.
    """
    if is_gguf_file(name):
        return []
    with guard_loading(name):
        paths = _find_tokenizer_files(name)
        base_name = None if paths else find_base_name(name)
    return list_tokenizer_files(base_name) if base_name else paths


def _find_tokenizer_files(name: str) -> list[Path]:
    """Find the tokenizer files in the directory or hub repository `name`, excluding those of an adapter's base."""
    directory = find_config_file(name).parent

    def match_patterns() -> list[Path]:
        return sorted({path for pattern in _TOKENIZER_FILE_PATTERNS for path in directory.glob(pattern)})

    if not Path(name).is_dir() and not match_patterns():
        # Loading downloads the files into `directory`. It fails if the repository has none.
        with suppress(OSError, ValueError):
            AutoTokenizer.from_pretrained(name, **_TOKENIZER_OPTIONS)
    return match_patterns()
