"""Run the system under audit beside its baselines, and price its defenses."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from splitaudit.config.objects import SystemConfig
from splitaudit.corpus.documents import DatasetSplit
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.models.hidden_state_cache import HiddenStates
from splitaudit.results.schema import Cost, Finding, UtilityComparison
from splitaudit.runtime.defense_weights import describe_untrained_defenses
from splitaudit.runtime.training import compute_perplexity
from splitaudit.simulation.baselines import (
    CONTROL_DOCUMENT_COUNT,
    ZeroResponse,
    compute_serverless_loss,
    run_baseline_system,
    supports_bfloat16,
)
from splitaudit.simulation.cache import AuditCache
from splitaudit.simulation.inputs import AuditInputs
from splitaudit.simulation.labeled_capture import LabeledCapture
from splitaudit.simulation.runtimes import start_target_system
from splitaudit.simulation.target import TargetSystem, build_manifest

_UNMIXED_ROWS_FINDING = Finding(
    code="unmixed-rows-sent",
    effect="fail",
    channel="forward",
    message="Mixup's published correction runs the server's blocks on unmixed rows. Those are left "
    "out of the figures here, but a real server would see them.",
    remedy="Leave out correct=true.",
)


@dataclass(frozen=True)
class _Baselines:
    cost: Cost | None = None
    capture: LabeledCapture | None = None
    # The held-out loss when the server contributes nothing, in training too.
    zero_response_loss: float | None = None


@contextmanager
def run_target_system(
    system: SystemConfig,
    split: DatasetSplit,
    cache: AuditCache,
    *,
    records_training: bool,
    utility_limit: float,
) -> Iterator[AuditInputs]:
    """Train and run `system` on `split`. It stays available for experiments until the `with` block ends.

    Args:
        records_training: Whether the training steps are captured too.
    """
    defenses = DefensePipeline(system.defenses)
    if defenses.codec and system.dtype == "auto" and supports_bfloat16(system.device):
        # The model is frozen, so no update can vanish in 16 bits.
        system = replace(system, dtype="bfloat16")
    hidden_states: HiddenStates = cache.get_or_replace("hidden states", (system.model, system.cut, system.dtype), dict)
    # The baselines run first, so that one model at a time is in memory.
    baselines = _run_baselines(system, defenses, split, cache, hidden_states)
    key = system.cache_key, tuple(split.training), records_training
    artifacts = cache.get_or_replace(
        "training", key, lambda: cache.open_artifacts(key, records_training, needs_weights=True)
    )
    try:
        with start_target_system(system, split, artifacts, hidden_states) as target_system:
            captures, cost = target_system.capture_traffic()
            yield AuditInputs(
                build_manifest(system),
                captures,
                list(system.defenses),
                undefended=baselines.capture,
                findings=[*_find_simulation_gaps(defenses)],
                notes=[*_list_untrained_notes(defenses, target_system)],
                statistics=split.usage,
                cost=cost,
                price=_compare_utility(cost, baselines, target_system, utility_limit),
                target_system=target_system,
            )
    except BaseException:
        cache.keeps_checkpoint = False
        raise
    finally:
        if not cache.keeps_checkpoint:
            cache.evict_entries("training")


def _find_simulation_gaps(defenses: DefensePipeline) -> Iterator[Finding]:
    """Yield a finding for each way in which the simulation flatters `defenses`."""
    if defenses.correction:
        yield _UNMIXED_ROWS_FINDING
    view_only_stages = defenses.stages[defenses.runnable_count :]
    if unpriced := [stage.description for stage in view_only_stages if not stage.properties.is_secret_key]:
        yield Finding(
            code="defense-not-priced",
            effect="inconclusive",
            message=f"The loss that {', '.join(unpriced)} adds is unmeasured, as it follows a secret key.",
            remedy=f"Give it before {view_only_stages[0].description}, where it really runs.",
        )


def _list_untrained_notes(defenses: DefensePipeline, target_system: TargetSystem) -> Iterator[str]:
    if defenses.modules and not target_system.split.training and not target_system.client.has_defense_weights:
        yield describe_untrained_defenses(defenses)


def _run_baselines(
    system: SystemConfig, defenses: DefensePipeline, split: DatasetSplit, cache: AuditCache, hidden_states: HiddenStates
) -> _Baselines:
    undefended = replace(system, defenses=(), replica_count=1)
    if defenses.codec:
        # The latent system is priced against the frozen model. A few documents give its speed.
        speed_split = replace(split, training=[], held_out=split.held_out[:CONTROL_DOCUMENT_COUNT])
        _, frozen_cost = run_baseline_system(undefended, speed_split, cache)
        # With a zero response, no other defense can matter.
        codec = replace(defenses.codec, warmup=system.step_count or 0)
        serverless = replace(undefended, defenses=(codec, ZeroResponse()))
        _, serverless_cost = run_baseline_system(serverless, split, cache, hidden_states)
        return _Baselines(frozen_cost, zero_response_loss=serverless_cost.held_out_loss)
    if system.defenses or system.replica_count > 1:
        capture, cost = run_baseline_system(undefended, split, cache)
        serverless_loss = compute_serverless_loss(undefended, split, cache) if defenses.runnable_count else None
        return _Baselines(cost, capture, serverless_loss)
    return _Baselines()


def _compare_utility(
    cost: Cost, baselines: _Baselines, target_system: TargetSystem, limit: float
) -> UtilityComparison | None:
    if not baselines.cost:
        return None
    comparison = UtilityComparison(defended=cost, undefended=baselines.cost, added_loss=None, limit=limit)
    if cost.held_out_loss is None:
        return comparison
    if target_system.is_latent:
        teacher_loss = target_system.compute_teacher_loss()
        losses = {"held_out_loss": teacher_loss, "perplexity": compute_perplexity(teacher_loss)}
        comparison.undefended = Cost(**baselines.cost.model_dump() | losses)
    if baselines.zero_response_loss is not None:
        comparison.zero_response_loss = baselines.zero_response_loss
        comparison.server_contribution = baselines.zero_response_loss - cost.held_out_loss
    comparison.added_loss = cost.held_out_loss - (comparison.undefended.held_out_loss or 0)
    return comparison
