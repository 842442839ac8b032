"""A disk cache, shared between runs, of tensors that depend only on public weights."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from splitaudit.attacks.base import Knowledge
from splitaudit.common.files import create_private_directory, get_cache_directory, write_file
from splitaudit.common.progress import show_spinner

MAX_BYTES = 16 * 2**30
# Raise this with any change to what a cached entry holds.
REVISION = 2

Tensors = dict[str, Tensor]


def load_or_compute(knowledge: Knowledge, name: str, compute: Callable[[], Tensors]) -> Tensors:
    """Load an entry, or compute and store it if it is missing or corrupt.

    Weights that were not loaded from files have no stable key, so their entries are held in memory.

    Args:
        name: Must identify every input of `compute` besides the weights and `knowledge.public_text`, including
            any token ids.
    """
    weights = knowledge.weights
    if not weights.files:
        if name not in weights.derived_tensors:
            weights.derived_tensors[name] = compute()
        return weights.derived_tensors[name]
    directory = create_private_directory(get_cache_directory() / "attacker")
    path = directory / f"{_compute_key(knowledge, name)}.safetensors"
    with FileLock(path.with_suffix(".lock")):
        try:
            tensors = {key: value.to(knowledge.device) for key, value in load_file(path).items()}
            path.touch()
        except (FileNotFoundError, SafetensorError):
            with show_spinner("Precomputing statistics of the public model (once)"):
                tensors = {key: value.contiguous() for key, value in compute().items()}
            _evict_entries(path.parent)
            write_file(path, save(tensors))
    return tensors


def _compute_key(knowledge: Knowledge, name: str) -> str:
    if knowledge.device.type == "cuda":
        # A GPU draws different random numbers.
        name += " on a GPU"
    auxiliary_ids = None if knowledge.public_text is None else knowledge.public_text.tolist()
    inputs = f"{REVISION} {knowledge.weights.file_signature} {knowledge.scorer.dtype} {auxiliary_ids} {name}"
    return hashlib.sha256(inputs.encode()).hexdigest()[:32]


def _evict_entries(directory: Path) -> None:
    """Delete the least recently used entries until the rest total at most MAX_BYTES."""
    total_bytes = 0
    for path in sorted(directory.glob("[0-9a-f]" * 32 + ".safetensors"), key=lambda entry: -entry.stat().st_mtime):
        total_bytes += path.stat().st_size
        if total_bytes > MAX_BYTES:
            path.unlink(missing_ok=True)
