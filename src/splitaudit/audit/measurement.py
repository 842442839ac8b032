"""Stage 4: give one look's traffic to the channel evaluators."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from splitaudit.audit.plan import AuditPlan, check_traffic_matches_model
from splitaudit.audit.protocol import Protocol
from splitaudit.audit.sampling import Look
from splitaudit.audit.secret_scan import scan_defended_texts
from splitaudit.channels.base import AuditContext
from splitaudit.channels.comparisons import measure_token_presence
from splitaudit.channels.evaluation import evaluate_channels
from splitaudit.channels.stored_results import ResultStore
from splitaudit.common.wire import CHANNELS
from splitaudit.config.options import TRAINED
from splitaudit.config.registry import get_spec_name
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.models.devices import choose_device
from splitaudit.results.schema import Example, Flag, Measurements, SecretScan
from splitaudit.results.scores import ChannelResult
from splitaudit.scoring.secrets import add_scan_gates
from splitaudit.scoring.thresholds import Thresholds
from splitaudit.scoring.verdict import EXCLUDED_BY_ONLY
from splitaudit.simulation.baselines import capture_unrelated_traffic
from splitaudit.simulation.cache import AuditCache
from splitaudit.simulation.inputs import AuditInputs
from splitaudit.simulation.labeled_capture import LabeledCapture

# The length of a control's unrelated text is that of the traffic, within these bounds.
MIN_CONTROL_LENGTH = 8
MAX_CONTROL_LENGTH = 32


@dataclass(frozen=True)
class MeasurementOutcome:
    measurements: Measurements
    flags: list[Flag]
    examples: list[Example]
    token_presence: float | None
    # By declared secret, the regular expression that was scored.
    secret_patterns: dict[str, str]


def measure_traffic(
    plan: AuditPlan,
    protocol: Protocol,
    look: Look | None,
    inputs: AuditInputs,
    cache: AuditCache,
    private_directory: Path,
    store: ResultStore,
) -> MeasurementOutcome:
    """Evaluate the channels that `protocol` measures, at this look's share of the error rate.

    Args:
        private_directory: Gets the recovered text.
    """
    check_traffic_matches_model(inputs, plan.knowledge)
    defenses = DefensePipeline(plan.system.defenses)
    scans = _scan_secrets(plan, defenses, cache)
    secret_patterns = dict(plan.data.secrets)
    if look and plan.partitioner:
        # An answer may repeat a pseudonym, which has a secret's pattern but is none.
        secret_patterns = plan.partitioner.scan.build_secret_patterns(look.partition.text_indices, bool(scans))
    knowledge = plan.knowledge
    if knowledge and inputs.target_system and plan.threat_model.attacker_model == TRAINED:
        knowledge = inputs.target_system.build_white_box_attacker(knowledge)
    if knowledge and inputs.target_system and defenses.modules:
        knowledge = knowledge.derive_attacker(knowledge.defenses, inputs.target_system.get_defense_state())
    context = AuditContext(
        inputs=inputs,
        defenses=defenses,
        threat_model=plan.threat_model,
        attacks=plan.attacks,
        tokenizer=plan.tokenizer,
        knowledge=knowledge,
        secret_patterns=secret_patterns,
        is_secret_hit_needed=plan.policy.name == "secrets" and not (scans and defenses.span_replacer),
        seed=plan.system.seed,
        show_text=plan.show_text,
        private_directory=private_directory,
        store=store,
        device=choose_device(plan.system.device),
        capture_unrelated_traffic=partial(_capture_control_traffic, plan, inputs, cache),
    )
    error_rate = protocol.error_rate * (look.error_rate_fraction if look else 1)
    test_count = len(protocol.measured_channels) * plan.policy.seed_count
    thresholds = Thresholds(protocol.limits, error_rate).split_alpha(test_count)
    evaluation = evaluate_channels(context, protocol.measured_channels, protocol.waivers, thresholds)
    absent = ChannelResult(status="absent", reason="Inference sends no gradient, and trains nothing.")
    skipped = ChannelResult(
        status="unmeasured", reason=EXCLUDED_BY_ONLY if plan.threat_model.selected_channels else None
    )
    results = {
        name: evaluation.results.get(name, skipped if name in protocol.channels else absent) for name in CHANNELS
    }
    measurements = Measurements(
        channels=results,
        findings=evaluation.findings,
        price=inputs.price,
        secrets_present=plan.secrets_present,
        secret_scans=add_scan_gates(scans, Thresholds(protocol.limits, protocol.error_rate)),
    )
    # The study of the `ridge-beam` attack reports this figure too.
    token_presence = (
        measure_token_presence(inputs.sources[0]) if "ridge-beam" in map(get_spec_name, plan.attacks) else None
    )
    return MeasurementOutcome(measurements, evaluation.flags, evaluation.examples, token_presence, secret_patterns)


def _scan_secrets(plan: AuditPlan, defenses: DefensePipeline, cache: AuditCache) -> dict[str, SecretScan]:
    """The result is the same for every look and seed. It is empty unless a defense of text meets declared secrets."""
    if not (plan.partitioner and plan.data.secrets and defenses.get_stages("text")):
        return {}
    key = repr((plan.data, plan.system.model, plan.system.defense_specs, plan.partitioner.sequence_format))
    return cache.get_or_compute("secret scan", key, partial(scan_defended_texts, plan.partitioner, defenses))


def _capture_control_traffic(
    plan: AuditPlan, inputs: AuditInputs, cache: AuditCache, is_defended: bool
) -> LabeledCapture:
    """Send unrelated text through the attacker's model, with those declared defenses that its blocks can run behind."""
    pairs = zip(plan.system.defenses, DefensePipeline(plan.system.defenses).properties, strict=True)
    defenses = tuple(defense for defense, properties in pairs if is_defended and not properties.incompatibility_reason)
    system = replace(plan.system, model=plan.model_names[-1], defenses=defenses)
    length = max(MIN_CONTROL_LENGTH, *(capture.view.positions for capture in inputs.sources))
    return capture_unrelated_traffic(system, min(MAX_CONTROL_LENGTH, length), plan.tokenizer, cache)
