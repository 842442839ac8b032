"""Run one cell. Its files are returned as bytes, as it may run on another machine."""

import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from splitaudit.audit.directory import write_seal
from splitaudit.audit.plan import AuditPlan, plan_audit
from splitaudit.audit.runner import run_audit
from splitaudit.common.errors import InputError, describe_exception, is_out_of_memory
from splitaudit.common.progress import escape_control_characters
from splitaudit.common.run_directory import list_visible_files
from splitaudit.config.options import AuditOptions
from splitaudit.config.registry import list_user_files
from splitaudit.corpus.reading import Text
from splitaudit.report.page import write_reports
from splitaudit.results.schema import Report
from splitaudit.simulation.baselines import run_baseline_system
from splitaudit.simulation.cache import AuditCache
from splitaudit.sweeps.metrics import extract_document_metrics, extract_metrics
from splitaudit.sweeps.results import CellResult

# The documents of each data file and column.
TextsBySource = dict[tuple[Path, str | None, frozenset[str]], Sequence[Text]]


@dataclass(frozen=True)
class Task:
    options: AuditOptions
    # The fields that are known before the cell runs.
    result: CellResult


@dataclass(frozen=True)
class CellOutput:
    result: CellResult
    # The content and the permission mode of each file, by relative path.
    files: dict[str, tuple[bytes, int]]

    @classmethod
    def from_error(cls, task: Task, error: BaseException) -> "CellOutput":
        message = _describe_failure(error, task.options)
        return cls(task.result.model_copy(update={"error": message, "figures": {}}), {})


def _describe_failure(error: BaseException, options: AuditOptions) -> str:
    if isinstance(error, InputError):
        return " ".join(error.args)
    if is_out_of_memory(error):
        return "Out of memory. Use a machine with more memory" + ("." if options.capture else ", or limit --length.")
    if isinstance(error, OSError) and error.errno:
        return f"{escape_control_characters(str(error))}. Check the path, its permissions and the free space."
    description = describe_exception(error, options.show_text)
    return description if options.show_text else f"{description}. Its message may quote the data: see --show-text."


def run_cell(task: Task, cache: AuditCache, keep_checkpoint: bool) -> CellOutput:
    """Audit one cell. An exception is not raised, but returned as the result's `error`.

    Args:
        cache: Shared by the cells that run in this process.
        keep_checkpoint: The next cell uses the same training run.
    """
    start_time = time.perf_counter()
    run_directory = cache.create_directory()
    # A user's defense may have state that no checkpoint contains.
    cache.keeps_checkpoint = keep_checkpoint and not list_user_files(task.options.defense)
    try:
        plan = plan_audit(task.options, cache)
        report = run_audit(plan, cache, run_directory, keeps_traffic=False)
        attack_failure = next((finding for finding in report.findings if finding.code == "attack-failed"), None)
        if attack_failure and report.verdict != "fail":
            raise InputError(attack_failure.message)
        write_reports(report, run_directory)
        write_seal(run_directory)
        metrics = extract_metrics(report, task.options.probes, _compute_all_local_loss(plan, report, cache))
        files = _read_files(run_directory)
    except Exception as error:
        return CellOutput.from_error(task, error)
    finally:
        shutil.rmtree(run_directory)
    measured_fields = {
        "verdict": report.verdict,
        "findings": list(dict.fromkeys(finding.code for finding in report.findings)),
        "figures": task.result.figures | metrics,
        "usage": report.setup.documents,
        "by_document": extract_document_metrics(report),
        "seconds": time.perf_counter() - start_time,
    }
    return CellOutput(task.result.model_copy(update=measured_fields), files)


def _read_files(directory: Path) -> dict[str, tuple[bytes, int]]:
    return {
        path.relative_to(directory).as_posix(): (path.read_bytes(), path.stat().st_mode & 0o777)
        for path in list_visible_files(directory)
    }


def _compute_all_local_loss(plan: AuditPlan, report: Report, cache: AuditCache) -> float | None:
    """Return the held-out loss with no defense, and with training not restricted to the server's blocks.

    For the latent system, this is the frozen model's loss. It is None for a capture, and if memory runs out.
    """
    # A cell's sample is fixed, so it has one look.
    look = next(plan.iter_looks())
    if not look or not report.cost:
        return None
    if plan.system.tune != "server" or not look.partition.training:
        return (report.price.undefended if report.price else report.cost).held_out_loss
    # This run is independent of the cut, so all cells use the same cut and share one cache entry.
    all_local_system = replace(plan.system, tune="all", cut="0:1", defenses=(), replica_count=1)
    try:
        return run_baseline_system(all_local_system, look.partition, cache)[1].held_out_loss
    except torch.OutOfMemoryError:
        return None
