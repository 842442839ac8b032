"""Claim the run directory of an audit, and seal it when the audit has finished."""

import json
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path

from splitaudit.common.archive import OUTPUT_PATTERNS, archive_previous_audit
from splitaudit.common.files import write_file
from splitaudit.common.run_directory import RUN_RECORD_FILE, compute_sha256, list_visible_files, lock_output_directory
from splitaudit.config.options import AuditOptions

SEAL_FILE = "seal.json"
# The options that size the sample. A run directory's stored values apply where they are not given.
SAMPLE_OPTIONS = ("length", "documents", "steps")
# These change only how the traffic is judged or shown, so they may differ between the runs in one directory.
JUDGMENT_OPTIONS = (
    *("show_text", "junit", "policy", "waive", "secret"),
    *("limit", "rare_limit", "utility_limit", "secret_limit"),
)


@contextmanager
def claim_audit_directory(options: AuditOptions, directory: Path) -> Iterator[None]:
    """Lock `directory`, and archive the audit that it holds.

    Raises:
        InputError: It is in use, or holds a run with other options or another tool's output.
    """
    excluded = {"out", "data", "device", *JUDGMENT_OPTIONS, *(SAMPLE_OPTIONS if options.capture else ())}
    identity = options.model_dump(mode="json", exclude=excluded)
    input_paths = [path for path in (options.capture, options.truth, options.data) if path]
    with (
        lock_output_directory(directory, "audit", identity, options.data, ["report.html", "report.json"]),
        archive_previous_audit(directory, input_paths),
    ):
        yield


def write_seal(directory: Path) -> None:
    write_file(directory / SEAL_FILE, json.dumps(hash_outputs(directory), indent=2), 0o644)


def hash_outputs(directory: Path, sealed_names: Container[str] = ()) -> dict[str, str]:
    """Return the SHA-256 of each file that the audit wrote, by relative path. Files that the user added are skipped.

    Args:
        sealed_names: Further files under private/ to hash. A seal of format version 1 lists all of them.
    """
    patterns = [pattern for pattern in (RUN_RECORD_FILE, *OUTPUT_PATTERNS) if pattern != SEAL_FILE]
    outputs = [path for pattern in patterns for path in sorted(directory.glob(pattern))]
    files = {file.relative_to(directory).as_posix(): file for path in outputs for file in list_visible_files(path)}
    for file in list_visible_files(directory / "private"):
        if (name := file.relative_to(directory).as_posix()) in sealed_names:
            files[name] = file
    return {name: compute_sha256(file) for name, file in files.items()}
