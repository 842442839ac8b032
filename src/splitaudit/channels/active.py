"""`active`: a server that perturbs its responses, and reads what the client sends back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from splitaudit.channels.base import AuditContext, TokenEvaluator, UnmeasurableError, list_declared_attacks
from splitaudit.channels.outcome import EvaluatorOutcome, evaluate_until_leak
from splitaudit.common.wire import Channel
from splitaudit.scoring.thresholds import Thresholds

# In units of a response row's RMS: from a perturbation that is hard to detect to one that dominates the response.
AMPLITUDES = (0.1, 1.0, 10.0)


@dataclass(frozen=True)
class ActiveEvaluator:
    """Runs `token_evaluators` on the traffic that follows perturbed responses."""

    token_evaluators: Sequence[TokenEvaluator]
    name = "perturbation"

    def list_attack_names(self) -> list[str]:
        return list_declared_attacks(self.token_evaluators)

    def evaluate(
        self, context: AuditContext, channel: Channel, thresholds: Thresholds, previous: EvaluatorOutcome
    ) -> EvaluatorOutcome:
        target_system = context.inputs.target_system
        if not target_system:
            raise UnmeasurableError(
                "A capture cannot be sent other responses. Audit the same setup with --model and --data."
            )
        # In inference the client sends no gradient, but it sends the activations of the generated tokens.
        observed_channel: Channel = "active" if target_system.system.mode == "training" else "forward"
        thresholds = thresholds.split_alpha(2 * len(self.token_evaluators))

        def evaluate_sample(sequence_count: int) -> Iterator[EvaluatorOutcome]:
            groups = [(amplitude,) for amplitude in AMPLITUDES] if context.is_text_read else [AMPLITUDES]
            merged = previous
            for amplitudes in groups:
                sources = [target_system.capture_perturbed_traffic(sequence_count, value) for value in amplitudes]
                for evaluator in self.token_evaluators:
                    outcome = evaluator.evaluate_sources(context, observed_channel, thresholds, merged, sources)
                    merged = merged.merge(outcome)
                    yield outcome
                if merged.leaks:
                    return

        outcome = evaluate_until_leak(context.get_sample_sizes(target_system.split.held_out), evaluate_sample)
        return replace(
            outcome,
            flags=tuple(flag.model_copy(update={"channel": channel}) for flag in outcome.flags),
            findings=tuple(finding.model_copy(update={"channel": channel}) for finding in outcome.findings),
        )
