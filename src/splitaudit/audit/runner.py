"""Run the stages of a planned audit in order. Each stage is a function of the outputs of earlier ones."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

from splitaudit.audit.measurement import measure_traffic
from splitaudit.audit.plan import AuditPlan
from splitaudit.audit.predictions import save_predictions
from splitaudit.audit.protocol import PROTOCOL_FILE, declare_protocol
from splitaudit.audit.reporting import build_report
from splitaudit.audit.sampling import Look, is_training_undecided
from splitaudit.audit.stages import open_stages
from splitaudit.channels.stored_results import ResultStore
from splitaudit.common.files import create_private_directory, write_file
from splitaudit.results.schema import Report
from splitaudit.simulation.cache import AuditCache
from splitaudit.simulation.inputs import AuditInputs
from splitaudit.simulation.system import run_target_system


def run_audit(plan: AuditPlan, cache: AuditCache, output_directory: Path, keeps_traffic: bool = True) -> Report:
    """Measure each look in turn until the verdict is decided, and return the last look's report.

    Args:
        output_directory: Gets protocol.json, and the predictions and recovered text under private/.
        keeps_traffic: Whether the last look's captures, and the finished stages for a rerun, are written there too.
    """
    private_directory = create_private_directory(output_directory / "private")
    existing_paths = set(private_directory.iterdir())
    protocol = declare_protocol(plan, cache)
    write_file(output_directory / PROTOCOL_FILE, protocol.text, 0o644)
    with (
        open_stages(plan, protocol, cache, private_directory) if keeps_traffic else nullcontext(ResultStore()) as store
    ):
        for look in plan.iter_looks():
            for path in set(private_directory.glob("recovered-*.jsonl")) - existing_paths:
                path.unlink()
            with _open_traffic(plan, look, cache) as inputs:
                outcome = measure_traffic(plan, protocol, look, inputs, cache, private_directory, store)
                report = build_report(plan, protocol, look, inputs, outcome)
                if not look or not look.needs_larger_sample(report.findings, is_training_undecided(report)):
                    save_predictions(output_directory, outcome.measurements, plan.model_names, outcome.secret_patterns)
                    if inputs.target_system and keeps_traffic:
                        inputs.target_system.move_captures(private_directory)
                    break
    return report


def _open_traffic(plan: AuditPlan, look: Look | None, cache: AuditCache) -> AbstractContextManager[AuditInputs]:
    """Stage 3: the recorded traffic, or that of the system as it runs on the look's documents."""
    if not look:
        assert plan.recorded
        return nullcontext(plan.recorded)
    return run_target_system(
        replace(plan.system, step_count=look.step_count),
        look.partition,
        cache,
        records_training=not plan.threat_model.selected_channels,
        utility_limit=plan.policy.utility_limit,
    )
