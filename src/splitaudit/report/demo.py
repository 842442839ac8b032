"""The demo: three audits of the same made-up support chats, and their story in the terminal."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import Field
from rich.console import Console

from splitaudit.common.errors import InputError
from splitaudit.common.extras import require_extra
from splitaudit.common.files import create_private_directory, get_cache_directory, write_file
from splitaudit.config.options import DemoOptions
from splitaudit.corpus.synthetic import generate_support_chats
from splitaudit.report.page import Result
from splitaudit.report.terminal import make_escaped_text, print_examples, print_verdict
from splitaudit.results.schema import Report

# A pass needs about this many documents. The attacks read only `documents` of them.
CHAT_COUNT = 600
EXAMPLE_COUNT = 2
COMMON_OPTIONS: dict[str, Any] = {
    "model": "distilbert/distilgpt2",
    "cut": 3,
    "mode": "inference",
    "answer_tokens": 0,
    "documents": 12,
    "column": "text",
    "secret": {"email": "@email", "card": "@card"},
    "show_text": True,
}
# By the subdirectory of its reports: each stage's title, and its options.
STAGES: dict[str, tuple[str, dict[str, Any]]] = {
    "": ("1. No defense: only numbers cross to the server", {"only": "forward"}),
    "noise": ("2. Noise on those numbers", {"only": "forward", "defense": "noise:sigma=0.5"}),
    "pseudonyms": ("3. Pseudonyms, judged on the secrets alone", {"defense": "pseudonymize", "policy": "secrets"}),
}


class DemoResult(Result):
    """The undefended report.

    Attributes:
        stages: The report of each stage, by its title.
        skipped: Why the last stage did not run, if it did not.
    """

    stages: dict[str, Report] = Field({}, exclude=True, repr=False)
    skipped: str | None = Field(None, exclude=True)


def run_demo(audit: Callable[[dict[str, Any]], Report], options: DemoOptions) -> DemoResult:
    """`audit` runs the audit that has the given options."""
    stages, skipped = dict(STAGES), None
    try:
        require_extra("pseudonymize", "The last stage, with pseudonyms,")
    except InputError as error:
        skipped = str(error)
        del stages["pseudonyms"]
    reports = {}
    # The file is kept, so that the commands in the reports' advice work.
    common_options = COMMON_OPTIONS | options.model_dump(exclude_defaults=True) | {"data": _write_chats()}
    for name, (title, stage_options) in stages.items():
        reports[title] = audit(common_options | stage_options | {"out": options.out and options.out / name})
    return DemoResult.model_construct(**dict(next(iter(reports.values()))), stages=reports, skipped=skipped)


def print_demo(result: DemoResult, console: Console, output_directory: str | None) -> None:
    for title, report in result.stages.items():
        console.rule(title, align="left")
        print_verdict(report, console)
        counts = (f"{name}, {counts.recovered} of {counts.tested}" for name, counts in report.secrets.items())
        line = f"Secrets read: {'; '.join(counts)}."
        if report.price and report.price.added_loss is not None:
            line += f" The defense adds {report.price.added_loss:+.2f} nats of loss, of {report.price.limit:g} allowed."
        console.print(make_escaped_text(line))
        print_examples(report.examples[:EXAMPLE_COUNT], console)
        console.print()
    if result.skipped:
        console.print(make_escaped_text(result.skipped))
    if output_directory:
        console.print(make_escaped_text(f"Wrote the reports in {output_directory} and its subdirectories."))


def _write_chats() -> Path:
    """The model has no chat template, so each chat is one line of text."""
    lines = []
    for chat in generate_support_chats(CHAT_COUNT):
        question, answer = (message["content"] for message in chat.pop("messages"))
        lines.append(json.dumps({"text": f"Customer: {question} Agent: {answer}", **chat}))
    path = create_private_directory(get_cache_directory() / "demo") / "chats.jsonl"
    write_file(path, "\n".join(lines))
    return path
