"""A report as JUnit XML: one test case for each gate, and one for each finding. It holds no document text."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from splitaudit.common.errors import InputError
from splitaudit.common.files import write_file
from splitaudit.common.progress import escape_control_characters
from splitaudit.results.schema import Report
from splitaudit.results.scores import Gate

_HEADER = '<?xml version="1.0" encoding="utf-8"?>\n<testsuites name="splitaudit"'
_ELEMENTS_BY_EFFECT = {"fail": "failure", "inconclusive": "error"}


class _Case(NamedTuple):
    group: str
    name: str
    # "failure", "error" or "skipped", and None if the case passes.
    outcome: str | None
    message: str


def check_junit_path(path: Path) -> None:
    """Raise InputError unless `path` is absent, empty, or an earlier output."""
    if not path.exists():
        blocking_file = next((parent for parent in path.parents if parent.is_file()), None)
        if blocking_file:
            raise InputError(f"{blocking_file} is a file. Give --junit a path in a directory.")
        return
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_HEADER)) in (b"", _HEADER.encode()):
                return
    raise InputError(f"{path} exists, and is not a JUnit file of splitaudit. Give --junit another file name.")


def write_junit(report: Report, path: Path) -> None:
    """The file has a failure if and only if the verdict is `fail`, and otherwise an error if it is `inconclusive`."""
    cases = [*_iter_gate_cases(report), *_iter_finding_cases(report)]
    outcomes = [case.outcome for case in cases]
    counts = {"tests": len(cases), "failures": outcomes.count("failure"), "errors": outcomes.count("error")}
    attributes = {"name": "splitaudit"} | {name: str(count) for name, count in counts.items()}
    root = ElementTree.Element("testsuites", attributes)
    suite = ElementTree.SubElement(root, "testsuite", attributes, skipped=str(outcomes.count("skipped")))
    for case in cases:
        name, message = map(escape_control_characters, (case.name, case.message))
        element = ElementTree.SubElement(suite, "testcase", classname=f"splitaudit.{case.group}", name=name)
        if case.outcome:
            ElementTree.SubElement(element, case.outcome, message=message)
        else:
            ElementTree.SubElement(element, "system-out").text = message
    ElementTree.indent(root)
    check_junit_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, f"{_HEADER.splitlines()[0]}\n{ElementTree.tostring(root, 'unicode')}\n", 0o644)


def _iter_gate_cases(report: Report) -> Iterator[_Case]:
    for channel, result in report.channels.items():
        gates = [
            (f"{reading.traffic}: {reading.label}: {metric}", metric, gate)
            for reading in result.readings
            for metric, gate in reading.gates.items()
        ]
        gates += [(f"{test.attack}: {test.question}", test.metric, test.gate) for test in result.separations]
        for name, metric, gate in gates:
            is_deciding = report.verdict == "fail" and (report.policy == "text" or metric in report.secrets)
            yield _Case(channel, name, _get_gate_outcome(gate, is_deciding), _describe_gate(gate))
    for name, counts in report.secrets.items():
        outcome = None if counts.tested and not counts.recovered else "skipped"
        outcome = _ELEMENTS_BY_EFFECT[report.verdict] if counts.recovered and report.verdict != "pass" else outcome
        yield _Case("secrets", name, outcome, f"{counts.recovered:,} of {counts.tested:,} tested were recovered.")
    if report.price and (added_loss := report.price.added_loss) is not None:
        outcome = None if added_loss <= report.price.limit else "failure"
        yield _Case("utility", "added loss", outcome, f"{added_loss:.3f} nats, with a limit of {report.price.limit:g}.")


def _get_gate_outcome(gate: Gate, is_deciding: bool) -> str | None:
    """A gate that is only wide is skipped. If it blocks a pass, a finding says so."""
    if not gate.exceeds_limit:
        return None
    return "failure" if gate.leaks and is_deciding else "skipped"


def _describe_gate(gate: Gate) -> str:
    detection = "A leak is detected." if gate.detected else "No leak is detected."
    return f"The gate is {gate.excess:.2f}, with a limit of {gate.limit:g}. {detection}"


def _iter_finding_cases(report: Report) -> Iterator[_Case]:
    for number, finding in enumerate(report.findings, 1):
        # With --show-text, this message may quote the data.
        message = "An attack failed to run." if finding.code == "attack-failed" else finding.message
        name = f"{number}. {finding.code}" + (f" on {finding.channel}" if finding.channel else "")
        yield _Case("findings", name, _ELEMENTS_BY_EFFECT[finding.effect], f"{message} {finding.remedy}")
