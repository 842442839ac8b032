"""The commands. Each is a thin call of the Python function of the same name."""

import logging
import os
import shlex
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import typer
from rich.console import Console

from splitaudit import api
from splitaudit.cli.listing import CommandWithPlugins
from splitaudit.cli.signature import add_options
from splitaudit.common.errors import InputError
from splitaudit.common.progress import escape_control_characters
from splitaudit.config import options

app = typer.Typer(
    help="Measure how much text a split language model gives away to its server.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
@add_options(options.DemoOptions)
def demo(**values: Any) -> None:
    """Audit made-up support chats, and show what the server reads with no defense, noise and pseudonyms."""
    result = api.demo(**values)
    from splitaudit.report.demo import print_demo

    print_demo(result, Console(), values["out"])


@app.command(cls=CommandWithPlugins)
@add_options(options.AuditOptions, "config")
def audit(**values: Any) -> int:
    """Measure what a split gives away. Exits 0 pass, 1 fail, 2 bad input, 3 inconclusive."""
    validated = options.AuditOptions.parse(values | {"config": None}, values["config"])
    # The process id separates audits that start in the same second.
    out = validated.out or Path("runs") / time.strftime(f"audit-%Y%m%d-%H%M%S-{os.getpid()}")
    report = api.audit(**values | {"out": out})
    _print_audit(report, out)
    return report.exit_code


@app.command(cls=CommandWithPlugins)
@add_options(options.RecoverOptions, "capture")
def recover(**values: Any) -> None:
    """Read the text from a capture, or from the traffic of one --prompt, as the server could."""
    if values["capture"] and not values["out"]:
        raise InputError("Give --out, the JSON Lines file for the recovered text.")
    recovered = api.recover(**values)
    if values["capture"]:
        _print_line(f"Wrote {len(recovered):,} sequences to {values['out']}. It is as sensitive as the text.")
    else:
        _print_line(f"You wrote:        {values['prompt']}")
        _print_line(f"The server reads: {recovered[0].text}")


@app.command()
@add_options(options.ConvertOptions, "path")
def convert(**values: Any) -> None:
    """Turn tensors that vLLM or another runtime exported into a capture."""
    count, out = api.convert(**values), values["out"]
    _print_line(f"Wrote {count:,} sequences to {out}. Audit it with: splitaudit audit --capture {shlex.quote(out)}")


@app.command()
@add_options(options.VerifyOptions, "folder")
def verify(**values: Any) -> int:
    """Check that an audit's run directory is intact and gives its verdict. Exits 1 if it does not."""
    result = api.verify(**values)
    for line in (*result.problems, *(f"Not checked, as it is no longer there: {name}." for name in result.unchecked)):
        _print_line(line)
    _print_line(
        f"Verified: the hashes match, and the predictions give the verdict {result.verdict}."
        if result.ok
        else "NOT verified."
    )
    return int(not result.ok)


@app.command()
@add_options(options.SweepOptions, "study")
def sweep(**values: Any) -> None:
    """Audit a grid of configurations, and recommend one. The same command resumes."""
    _enable_log_output()
    _print_sweep(api.sweep(**values), values["out"], shows_comparison=False)


@app.command()
@add_options(options.ReproduceOptions, "name")
def reproduce(**values: Any) -> None:
    """Run a published study, and print its figures beside ours."""
    _enable_log_output()
    _print_sweep(api.reproduce(**values), values["out"], shows_comparison=True)


@app.command()
@add_options(options.KeysOptions, "folder")
def keys(**values: Any) -> None:
    """Make the keys with which a client and a server know each other."""
    api.keys(**values)
    _print_line(f"Wrote {values['folder'] / 'client'} and {values['folder'] / 'server'}. Give each side only its own.")


@app.command()
@add_options(options.ServeOptions, "config")
def serve(**values: Any) -> None:
    """Serve a model's middle blocks over TLS, until interrupted."""
    _enable_log_output()
    with suppress(KeyboardInterrupt):
        api.serve(**values)


@app.command(cls=CommandWithPlugins)
@add_options(options.TrainOptions, "config")
def train(**values: Any) -> None:
    """Fine-tune a split model. The same command resumes from the last checkpoint."""
    result = api.train(**values)
    _print_line(result.documents.describe())
    if result.losses:
        resumed = f", resumed at step {result.resumed_at}" if result.resumed_at else ""
        first, last = result.losses[0], result.losses[-1]
        _print_line(f"Trained {len(result.losses):,} steps{resumed}. The loss went from {first:.3f} to {last:.3f}.")
    if result.held_out_loss is not None:
        _print_line(f"Held-out loss {result.held_out_loss:.3f}, perplexity {result.held_out_perplexity:,.1f}.")
    for flag in result.replica_flags:
        _print_line(f"Flagged {flag.server} at step {flag.step}. {flag.reason}")
    _print_line(f"Wrote {result.model} and {result.model.with_name('train.json')}.")


@app.command(cls=CommandWithPlugins)
@add_options(options.GenerateOptions, "config")
def generate(**values: Any) -> None:
    """Continue prompts with a split model, one line each."""
    for answer in api.generate(**values):
        _print_line(answer)


def _print_audit(report: Any, out: Any) -> None:
    from splitaudit.report.terminal import print_report

    # In one write, so that a reader who stops early does not cost the exit code.
    with Console() as console:
        print_report(report, console)
        if out:
            console.out(escape_control_characters(f"Wrote report.html and report.json in {out}."), highlight=False)


def _print_sweep(result: Any, out: Any, shows_comparison: bool) -> None:
    from splitaudit.sweeps.outputs import print_sweep

    print_sweep(result, Console(), shows_comparison)
    _print_line(f"Wrote results.csv and results.html in {out or 'the directory that the study names'}.")


def _enable_log_output() -> None:
    logging.getLogger("splitaudit").addHandler(_LineHandler())
    logging.getLogger("splitaudit").setLevel(logging.INFO)


def _print_line(line: str) -> None:
    typer.echo(escape_control_characters(line))


class _LineHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _print_line(record.getMessage())
