"""What to do next, from an audit's findings. It names no defense that the catalog breaks."""

import math
import shlex
from collections.abc import Iterator
from itertools import islice
from typing import Any

from splitaudit.config.options import AuditOptions
from splitaudit.config.presets import PRESETS
from splitaudit.config.registry import get_spec_name, parse_settings
from splitaudit.results.schema import Advice, Finding, Report

MAX_ADVICE_COUNT = 3
EMAIL_PATTERN = r"[\w.+-]+@[\w-]+(\.[\w-]+)+"
# The options of a suggested command that come first.
_LEADING_OPTIONS = ("model", "data", "capture", "cut", "mode")


def list_given_options(options: AuditOptions) -> dict[str, Any]:
    """Return the options that repeat the audit. A secret's pattern may spell it out, so a placeholder replaces it."""
    values = options.model_dump(mode="json", exclude={"out", "junit", "show_text"}, exclude_defaults=True)
    if options.preset:
        # The preset's own options and defenses follow from its name.
        preset_options = PRESETS[options.preset].options
        values = {name: value for name, value in values.items() if preset_options.get(name) != value}
        values["defense"] = [spec for spec in values.get("defense", []) if spec not in preset_options["defense"]]
    secrets = {name: spec if spec.startswith("@") else "PATTERN" for name, spec in options.secret.items()}
    return values | {"secret": secrets}


def list_advice(report: Report, options: dict[str, Any]) -> list[Advice]:
    """Return the steps for the most important findings. `options` is from `list_given_options`."""
    steps = _select_advice(report, options)
    for step in steps:
        if "=PATTERN" in step.command:
            step.text = f"{step.text.rstrip(':.')} (replace PATTERN by the secret's regular expression):"
    return steps


def _select_advice(report: Report, options: dict[str, Any]) -> list[Advice]:
    if report.verdict == "pass":
        text = "Run this audit in CI on each change of the model, the data or the defenses."
        return [Advice(text=text, command=_format_command(options | {"junit": "audit.xml"}))]
    codes = {finding.code for finding in report.findings}
    if codes & {"secret-survived", "secret-read", "text-recovered"}:
        # Nothing else matters while the text is readable.
        return [*_iter_leak_advice(report, options)]
    findings = {finding.code: finding for finding in report.findings if finding.effect == report.verdict}
    return [_advise_on_finding(finding, report, options) for finding in islice(findings.values(), MAX_ADVICE_COUNT)]


def _iter_leak_advice(report: Report, options: dict[str, Any]) -> Iterator[Advice]:
    setup = report.setup
    if report.policy == "text":
        text = "Treat the server as able to read this text: no defense in our catalog hides it at a useful cost."
        arguments = {"model": setup.model or "MODEL", "cut": setup.cut or "CUT", "prompt": "Any sentence of yours"}
        yield Advice(text=f"{text} To see it on one sentence:", command=_format_command(arguments, "recover"))
    if options.get("capture"):
        system = {"model": setup.model or "MODEL", "cut": setup.cut or "CUT", "mode": setup.mode, "data": "FILE"}
        options = system | {"secret": options["secret"]}
    current_spec = next((spec for spec in setup.defenses if get_spec_name(spec) == "pseudonymize"), None)
    options = options | {
        "policy": "secrets",
        "preset": None,
        "only": [],
        "secret": options["secret"] or {"email": EMAIL_PATTERN},
    }
    survivors = [name for name, counts in report.secrets.items() if counts.survived]
    if current_spec and survivors:
        settings = parse_settings(current_spec, current_spec.partition(":")[2])
        path = settings.setdefault("patterns", "patterns.txt")
        spec = "pseudonymize:" + ",".join(f"{key}={value}" for key, value in settings.items())
        text = f"The detector misses {' and '.join(survivors)}. Add a regular expression for each to {path}:"
        yield Advice(text=text, command=_format_command(options | {"defense": [spec]}))
    else:
        subject = "the declared secrets" if report.secrets else "secrets such as emails"
        text = f"If it is enough to protect {subject}, replace them by made-up values before the model runs:"
        yield Advice(text=text, command=_format_command(options | {"defense": [current_spec or "pseudonymize"]}))


def _advise_on_finding(finding: Finding, report: Report, options: dict[str, Any]) -> Advice:
    """The command is the same audit, with the change that the remedy names if that is an option."""
    changes: dict[str, Any] = {}
    if finding.code == "partial-audit":
        changes = {"only": []}
    elif finding.code == "too-few-documents":
        changes = {"documents": None}
    elif finding.code == "channel-unmeasured":
        unmeasured = [channel for channel, result in report.channels.items() if result.status == "unmeasured"]
        changes = {"waive": options.get("waive", {}) | dict.fromkeys(unmeasured, "REASON")}
    elif finding.code == "utility-gate" and report.price and math.isfinite(report.price.added_loss or math.nan):
        changes = {"utility_limit": math.ceil(10 * (report.price.added_loss or 0)) / 10}
    return Advice(text=finding.remedy, command=_format_command(options | changes))


def _format_command(options: dict[str, Any], command: str = "audit") -> str:
    words = ["splitaudit", command]
    for name in sorted(options, key=lambda name: (*_LEADING_OPTIONS, name).index(name)):
        flag, value = name.replace("_", "-"), options[name]
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, dict):
            words += [word for key, item in value.items() for word in (f"--{flag}", f"{key}={item}")]
        elif value is not None:
            words += [
                word for item in (value if isinstance(value, list) else [value]) for word in (f"--{flag}", str(item))
            ]
    return shlex.join(words)
