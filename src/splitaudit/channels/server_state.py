"""`server_state`: whether the server's trained weights reveal which documents they were trained on."""

from collections.abc import Iterator

import numpy as np

from splitaudit.channels.base import AuditContext, UnmeasurableError
from splitaudit.channels.distinguishing import evaluate_with_controls
from splitaudit.channels.outcome import EvaluatorOutcome, evaluate_until_leak
from splitaudit.common.wire import Channel
from splitaudit.corpus.documents import Document
from splitaudit.scoring.thresholds import Thresholds
from splitaudit.stats.ranks import LabeledScores

CANARY_LENGTH = 16
# A member is a canary that is trained on.
MIN_MEMBER_COUNT = 12
MAX_MEMBER_COUNT = 256
CANARIES_PER_MEMBER = 4


class CanaryEvaluator:
    """Trains on random token sequences. This changes the server's weights, so it must run last."""

    name = "canary"

    def evaluate(
        self, context: AuditContext, channel: Channel, thresholds: Thresholds, previous: EvaluatorOutcome
    ) -> EvaluatorOutcome:
        target_system = context.inputs.target_system
        if not target_system:
            raise UnmeasurableError("A capture holds no weights. Audit the same setup with --model and --data.")
        rng = np.random.default_rng(context.seed)
        length = min(CANARY_LENGTH, target_system.split.usage.length or CANARY_LENGTH)
        vocabulary_size = target_system.client.model.body.get_input_embeddings().weight.shape[0]

        # For each round: whether each canary is a member, and its two loss reductions. A larger sample adds a round.
        rounds: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

        def evaluate_sample(total_member_count: int) -> Iterator[EvaluatorOutcome]:
            member_count = total_member_count - sum(int(is_member.sum()) for is_member, _, _ in rounds)
            token_ids = rng.integers(vocabulary_size, size=(CANARIES_PER_MEMBER * member_count, length))
            canaries = [Document(tuple(canary_ids)) for canary_ids in token_ids.tolist()]
            reductions = target_system.measure_canary_loss_reduction(canaries, member_count)
            # Each round shifts the losses of all its canaries.
            server_reduction, joint_reduction = (values - np.median(values) for values in reductions)
            rounds.append((np.arange(len(canaries)) < member_count, server_reduction, joint_reduction))
            is_member, *scores = map(np.concatenate, zip(*rounds, strict=True))
            observed, planted = (LabeledScores.from_scores(values, is_member) for values in scores)
            outcome = evaluate_with_controls(
                self.name,
                "canaries that were trained on from others",
                observed,
                planted,
                "the client's trained weights as well",
                thresholds.split_alpha(2),
            )
            for separation in outcome.separations:
                separation.exposure = _compute_exposure(observed.scores, is_member)
            yield outcome
            if not outcome.separations:
                raise UnmeasurableError("The canaries' losses are not finite. Lower --learning-rate.")

        sample_sizes = context.get_sample_sizes(target_system.split.held_out[: CANARIES_PER_MEMBER * MAX_MEMBER_COUNT])
        member_counts = {max(MIN_MEMBER_COUNT, size // CANARIES_PER_MEMBER) for size in sample_sizes}
        return evaluate_until_leak(sorted(member_counts), evaluate_sample)


def _compute_exposure(scores: np.ndarray, is_member: np.ndarray) -> float:
    """Return the mean of log2(candidate count / rank), where each member is ranked among the non-members."""
    nonmember_scores = scores[~is_member]
    ranks = 1 + (nonmember_scores >= scores[is_member, None]).sum(1)
    return float(np.log2((1 + len(nonmember_scores)) / ranks).mean())
