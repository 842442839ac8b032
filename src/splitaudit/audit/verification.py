"""Check a run directory's hashes, and derive its verdict again from the stored predictions."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError

from splitaudit.audit.directory import SEAL_FILE, hash_outputs
from splitaudit.audit.predictions import rescore_predictions
from splitaudit.audit.protocol import PROTOCOL_FILE, PROTOCOL_VERSION, Protocol, hash_input
from splitaudit.common.errors import InputError, get_first_line
from splitaudit.common.run_directory import compute_sha256
from splitaudit.results.schema import Report
from splitaudit.scoring.secrets import count_secrets
from splitaudit.scoring.verdict import VERDICTS_BY_SEVERITY, compute_verdict

# An earlier protocol version worded the same findings differently, so these fields of its reports are not compared.
_WORDING_FIELDS = {"summary": True, "findings": {"__all__": {"message", "remedy"}}}


class VerificationResult(BaseModel):
    problems: list[str] = []
    # The inputs that are no longer where the audit found them.
    unchecked: list[str] = []
    # The verdict that the predictions give.
    verdict: str | None = None

    @property
    def ok(self) -> bool:
        return not self.problems


def verify_run_directory(directory: Path) -> VerificationResult:
    """A changed, missing or damaged file is a problem in the result.

    Raises:
        InputError: `directory` holds no audit.
    """
    if not (directory / SEAL_FILE).is_file() and not (directory / PROTOCOL_FILE).is_file():
        raise InputError(
            f"{directory} holds no finished audit. Give the --out directory of one, or a sweep's cells/ID."
        )
    result = VerificationResult()
    try:
        result.problems += _check_seal(directory)
        report = Report.model_validate_json((directory / "report.json").read_bytes())
        if report.seeds:
            seed_results = [verify_run_directory(directory / f"seed-{seed}") for seed in report.seeds]
            result.problems += [problem for seed_result in seed_results for problem in seed_result.problems]
            result.unchecked = sorted({name for seed_result in seed_results for name in seed_result.unchecked})
            result.verdict = max(
                (seed_result.verdict or "pass" for seed_result in seed_results), key=VERDICTS_BY_SEVERITY.index
            )
        elif result.ok:
            result = _verify_report(directory, report)
        if result.verdict not in (None, report.verdict):
            result.problems.append(f"The report says {report.verdict}, and the predictions give {result.verdict}.")
    except (FileNotFoundError, SafetensorError, ValidationError, json.JSONDecodeError, LookupError, TypeError) as error:
        result.problems.append(f"A file is missing or damaged: {get_first_line(error)}")
    return result


def _check_seal(directory: Path) -> list[str]:
    sealed = dict(json.loads((directory / SEAL_FILE).read_bytes()))
    actual = hash_outputs(directory, sealed)
    problems = []
    for name in sorted(sealed.keys() | actual.keys()):
        if name not in actual:
            problems.append(f"{name} is missing.")
        elif sealed.get(name) != actual[name]:
            problems.append(f"{name} was {'changed' if name in sealed else 'added'}.")
    return problems


def _verify_report(directory: Path, report: Report) -> VerificationResult:
    result = VerificationResult()
    protocol = Protocol.model_validate_json((directory / PROTOCOL_FILE).read_bytes())
    if not report.provenance or compute_sha256(directory / PROTOCOL_FILE) != report.provenance.protocol:
        result.problems.append("The protocol is not the one that the report names.")
    for kind, hashes in protocol.inputs.items():
        for name, expected_hash in hashes.items():
            try:
                if hash_input(kind, name, protocol.version) != expected_hash:
                    result.problems.append(f"The {kind} {name} has changed since the audit.")
            except (FileNotFoundError, InputError):
                result.unchecked.append(f"the {kind} {name}")
    measurements = rescore_predictions(directory, protocol.limits)
    channels, findings, result.verdict, summary = compute_verdict(measurements, protocol.waivers, protocol.policy)
    secrets = count_secrets(measurements)
    derived = Report(
        **dict(report) | {"channels": channels, "findings": findings, "summary": summary, "secrets": secrets}
    )
    excluded = _WORDING_FIELDS if protocol.version < PROTOCOL_VERSION else None
    if _dump_rounded(derived, excluded) != _dump_rounded(report, excluded):
        result.problems.append("The report's figures or findings are not those that the predictions give.")
    return result


def _dump_rounded(report: Report, excluded: Any) -> object:
    """Another machine may round the last digits differently."""
    return json.loads(report.model_dump_json(exclude=excluded), parse_float=lambda text: f"{float(text):.6g}")
