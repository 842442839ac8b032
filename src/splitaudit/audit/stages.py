"""The finished stages of an audit, under private/stages/ in its run directory. The same command reuses them."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from splitaudit.audit.directory import JUDGMENT_OPTIONS
from splitaudit.audit.plan import AuditPlan
from splitaudit.audit.protocol import Protocol
from splitaudit.channels.stored_results import ResultStore
from splitaudit.common.files import create_private_directory
from splitaudit.common.run_directory import compute_sha256
from splitaudit.config.registry import list_input_files
from splitaudit.defenses.spec import are_builtin_specs
from splitaudit.simulation.cache import AuditCache


@contextmanager
def open_stages(
    plan: AuditPlan, protocol: Protocol, cache: AuditCache, private_directory: Path
) -> Iterator[ResultStore]:
    """Yield the store of the attacks' results, and make `cache` keep the system's runs until the audit has finished."""
    directory, identity = create_private_directory(private_directory / "stages"), _compute_identity(plan, protocol)
    runs_directory = directory / f"runs-{identity}"
    _remove_runs(directory, runs_directory)
    # Any other defense may have state that no checkpoint contains.
    if cache.is_resumable and are_builtin_specs(plan.system.defenses):
        cache.resume_directory = runs_directory
    store = ResultStore(directory, identity)
    try:
        yield store
    finally:
        cache.resume_directory = None
    if cache.is_resumable:
        # These refer to captures in the directory.
        cache.evict_entries("baseline")
    _remove_runs(directory)
    store.remove_unused_results()


def _compute_identity(plan: AuditPlan, protocol: Protocol) -> str:
    """Hash the inputs, the source code, and the options that do more than judge or show the results."""
    options = {name: value for name, value in protocol.options.items() if name not in JUDGMENT_OPTIONS}
    sources = (*list_input_files(plan.system.defenses), *sorted(Path(__file__).parents[1].rglob("*.py")))
    values = [options, protocol.inputs, *map(compute_sha256, sources), *map(version, ("torch", "transformers"))]
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


def _remove_runs(directory: Path, kept_directory: Path | None = None) -> None:
    for path in set(directory.glob("runs-" + "[0-9a-f]" * 16)) - {kept_directory}:
        shutil.rmtree(path)
