"""`response`: the answers that the model generates for chats that end with a recorded answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from splitaudit.channels.base import AuditContext, TokenEvaluator
from splitaudit.channels.outcome import EvaluatorOutcome, evaluate_until_leak
from splitaudit.common.wire import Channel
from splitaudit.scoring.thresholds import Thresholds


@dataclass(frozen=True)
class GeneratedAnswerEvaluator:
    """Runs `token_evaluators` on traffic in which generated answers replace the recorded ones.

    A response only predicts the next token of a recorded answer, but it determines that of a generated one.
    """

    token_evaluators: Sequence[TokenEvaluator]
    name = "generated-answers"

    def needs_error_rate(self, context: AuditContext) -> bool:
        """Only a live system that generates answers, and was sent a recorded one, is evaluated."""
        target_system = context.inputs.target_system
        if not target_system or not target_system.system.answer_tokens:
            return False
        return any(sequence.has_recorded_answer for sequence in target_system.split.held_out)

    def evaluate(
        self, context: AuditContext, channel: Channel, thresholds: Thresholds, previous: EvaluatorOutcome
    ) -> EvaluatorOutcome:
        target_system = context.inputs.target_system
        if not target_system or not self.needs_error_rate(context):
            return EvaluatorOutcome()
        held_out = target_system.split.held_out
        # A sample is a prefix of `held_out`, and must include a sequence with a recorded answer.
        min_sample_size = 1 + [sequence.has_recorded_answer for sequence in held_out].index(True)
        sample_sizes = sorted({max(min_sample_size, size) for size in context.get_sample_sizes(held_out)})
        thresholds = thresholds.split_alpha(len(sample_sizes) * len(self.token_evaluators))

        def evaluate_sample(sequence_count: int) -> Iterator[EvaluatorOutcome]:
            sources = [target_system.capture_generated_traffic(sequence_count)]
            merged = previous
            for evaluator in self.token_evaluators:
                outcome = evaluator.evaluate_sources(context, channel, thresholds, merged, sources)
                merged = merged.merge(outcome)
                yield outcome

        return evaluate_until_leak(sample_sizes, evaluate_sample)
