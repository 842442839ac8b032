"""Stage 5: derive the verdict from the measurements, and assemble the `Report`."""

from collections.abc import Iterator
from datetime import UTC, datetime
from importlib.metadata import version

from splitaudit.audit.advice import list_advice
from splitaudit.audit.measurement import MeasurementOutcome
from splitaudit.audit.plan import AuditPlan
from splitaudit.audit.protocol import Protocol
from splitaudit.audit.recovery_bound import compute_bound
from splitaudit.audit.sampling import Look
from splitaudit.channels.comparisons import compute_gradient_gains
from splitaudit.common.wire import MESSAGES
from splitaudit.config.options import TRAINED
from splitaudit.corpus.spans import NAME_RULE
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.results.schema import Provenance, Report, Sampling, Setup
from splitaudit.results.scores import ReconstructionResult
from splitaudit.scoring.secret_policy import measure_other_text
from splitaudit.scoring.secrets import count_secrets
from splitaudit.scoring.summary import describe_coverage
from splitaudit.scoring.verdict import compute_verdict
from splitaudit.simulation.inputs import AuditInputs


def build_report(
    plan: AuditPlan, protocol: Protocol, look: Look | None, inputs: AuditInputs, outcome: MeasurementOutcome
) -> Report:
    channels, findings, verdict, summary = compute_verdict(outcome.measurements, protocol.waivers, protocol.policy)
    readings = [reading for result in channels.values() for reading in result.readings]
    report = Report(
        verdict=verdict,
        policy=protocol.policy,
        summary=summary,
        other_text_read=measure_other_text(channels),
        setup=_describe_setup(plan, look, inputs, readings),
        channels=channels,
        findings=findings,
        secrets=count_secrets(outcome.measurements),
        flags=outcome.flags,
        gradient_adds=list(compute_gradient_gains(channels)),
        token_presence=outcome.token_presence,
        cost=inputs.cost,
        price=inputs.price,
        bound=compute_bound(inputs, channels["forward"].readings),
        examples=outcome.examples,
        notes=[*_list_notes(plan, look, readings), *inputs.notes],
        provenance=Provenance(
            protocol=protocol.hash,
            inputs={kind: list(hashes.values()) for kind, hashes in protocol.inputs.items() if hashes},
            versions={name: version(name) for name in ("splitaudit", "torch", "transformers")},
            seed=plan.system.seed,
            finished=datetime.now(UTC).replace(microsecond=0),
        ),
    )
    if (verdict, protocol.policy) == ("pass", "secrets"):
        report.notes.insert(0, describe_coverage(channels))
    report.advice = list_advice(report, plan.given_options)
    return report


def _describe_setup(
    plan: AuditPlan, look: Look | None, inputs: AuditInputs, readings: list[ReconstructionResult]
) -> Setup:
    system = plan.system
    replicas = [f"median of {system.replica_count} replicas"] if system.replica_count > 1 else []
    return Setup(
        model=system.model or None,
        cut=system.cut or None,
        mode=system.mode,
        runtime=system.runtime,
        workers=[worker.describe() for worker in plan.workers],
        defenses=inputs.manifest.defenses + replicas,
        # The defenses of recorded traffic really ran.
        view_only_defenses=[] if plan.recorded else DefensePipeline(system.defenses).view_only_descriptions,
        attacks=list(dict.fromkeys(reading.attack for reading in readings)),
        attacker=_describe_attacker(plan, readings),
        documents=inputs.statistics,
        sampling=Sampling(looks=look.index + 1, steps=look.step_count) if look else None,
        recorded=[message for message in MESSAGES if any(capture.view.rows[message] for capture in inputs.sources)],
    )


def _describe_attacker(plan: AuditPlan, readings: list[ReconstructionResult]) -> str:
    assumptions = []
    if plan.knowledge:
        name = plan.threat_model.attacker_model
        descriptions = {None: "the public weights", TRAINED: "the trained weights"}
        assumptions.append(descriptions.get(name, f"the weights of {name}"))
        if any(reading.knows_defense_weights for reading in readings):
            assumptions[0] += " and the trained defense"
    if any(reading.known_plaintext for reading in readings):
        assumptions.append("the text of half of the documents")
    return ", and where it says known plaintext, ".join(assumptions) or "no model"


def _list_notes(plan: AuditPlan, look: Look | None, readings: list[ReconstructionResult]) -> Iterator[str]:
    if look:
        yield look.partition.usage.describe()
    if look and not plan.data.document_count:
        yield (
            f"The sample has {look.partition.usage.tokens:,} tokens, at look {look.index + 1}. "
            "It grows only while the verdict is undecided."
        )
    yield from plan.notes
    yield NAME_RULE
    if plan.knowledge and not plan.knowledge.scorer.uses_trees:
        yield "This model cannot share a prefix between candidates, so each was scored by a plain forward."
    if any(reading.arms for reading in readings):
        yield "The probes barely see a leak that turns with each frame's rotation, so such a one may be missed."
