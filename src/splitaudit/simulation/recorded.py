"""Open the captures that a user recorded, with their truth."""

import re
from collections.abc import Sequence
from pathlib import Path

from splitaudit.capture.format import MANIFEST, Manifest
from splitaudit.common.errors import InputError
from splitaudit.config.objects import SystemConfig
from splitaudit.config.registry import describe_defense
from splitaudit.defenses.base import Defense
from splitaudit.defenses.spec import is_installed
from splitaudit.results.schema import Finding
from splitaudit.simulation.inputs import AuditInputs
from splitaudit.simulation.labeled_capture import LabeledCapture

# The manifest fields that may differ between the sessions of one system.
_SESSION_FIELDS = {"session", "steps", "left_out", "left_out_reason"}


def open_captures(capture_path: Path, truth_path: Path | None, system: SystemConfig) -> AuditInputs:
    """Open one capture, or each session in a directory that `serve --record` filled.

    Args:
        truth_path: The client's run directory, if the captures hold no truth.
        system: Its model and cut, if given, replace the declared ones. Its defenses complete the declared ones.

    Raises:
        InputError: A capture is invalid or lacks its truth, or the captures are of different systems.
    """
    session_paths = [] if (capture_path / MANIFEST).exists() else sorted(capture_path.glob("*.capture"))
    paths = session_paths or [capture_path]
    truth_paths = _find_truth_paths(paths, truth_path) if truth_path else dict.fromkeys(paths)
    # A server that is killed early leaves a session with no shard.
    scored_paths = [path for path in truth_paths if any(path.glob("view/*.safetensors"))] or list(truth_paths)
    manifests = [Manifest.read(truth_paths[path] or path) for path in scored_paths]
    if len({manifest.model_dump_json(exclude=_SESSION_FIELDS) for manifest in manifests}) > 1:
        raise InputError(
            f"The captures in {capture_path} differ in their setup. Audit one at a time, or give --truth one run."
        )
    captures = [
        LabeledCapture.open(_get_capture_name(path) if len(scored_paths) > 1 else "recorded", path, truth_paths[path])
        for path in scored_paths
    ]
    manifest = manifests[0]
    defenses, unknown_defenses = _resolve_defenses(manifest.defenses, system.defenses)
    manifest.model = system.model or manifest.model
    manifest.cut = system.cut or manifest.cut
    manifest.defenses = [*map(describe_defense, defenses), *unknown_defenses]
    complete_paths = {capture.view.path for capture in captures if _is_complete(capture)}
    incomplete_names = [path.name for path in paths if path not in complete_paths]
    findings = [_make_unscored_finding(incomplete_names)] if incomplete_names else []
    return AuditInputs(manifest, captures, defenses, unknown_defenses, findings)


def _is_complete(capture: LabeledCapture) -> bool:
    return len(capture.truths) == len(capture.view) and capture.view.manifest.steps is not None


def _get_capture_name(path: Path) -> str:
    """`serve` names a capture by its session id, which is shortened here."""
    return re.sub(r"^([0-9a-f]{8})[0-9a-f]{24}$", r"session \1", path.stem)


def _resolve_defenses(declared: list[str], given: Sequence[str | Defense]) -> tuple[list[str | Defense], list[str]]:
    """Return the defenses that can be built, and the specs of the others.

    The `given` defenses replace, in order, the `declared` ones that are not installed. Any that remain come last.
    """
    remaining = [spec for spec in given if not (isinstance(spec, str) and spec in declared and is_installed(spec))]
    known: list[str | Defense] = []
    unknown = []
    for spec in declared:
        if is_installed(spec):
            known.append(spec)
        elif remaining:
            known.append(remaining.pop(0))
        else:
            unknown.append(spec)
    return known + remaining, unknown


def _make_unscored_finding(names: list[str]) -> Finding:
    return Finding(
        code="traffic-unscored",
        effect="inconclusive",
        message=f"The server saw traffic that was not scored: {', '.join(names)} ended abruptly, or lacks its truth.",
        remedy="Audit each run's captures with its own --truth, from runs that ended in order.",
    )


def _find_truth_paths(capture_paths: list[Path], run_directory: Path) -> dict[Path, Path | None]:
    """Return the truth in `run_directory` of each capture that has one there, matched by session id."""
    shards = (shard for prefix in ("", "*/", "private/*/") for shard in run_directory.glob(f"{prefix}truth/*"))
    by_session = {Manifest.read(path).session: path for path in {shard.parents[1] for shard in shards}}
    sessions = {path: Manifest.read(path).session for path in capture_paths}
    if not any(session and session in by_session for session in sessions.values()):
        raise InputError(
            f"{run_directory} holds no truth for these sessions. Give --truth the --out directory of the client's run "
            "against the server that recorded them."
        )
    return {path: by_session[session] for path, session in sessions.items() if session and session in by_session}
