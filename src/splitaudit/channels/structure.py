"""The structural attacks against the truth: can the server tell real rows from decoys, or a prompt from its answer?"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from splitaudit.channels.base import AuditContext
from splitaudit.channels.distinguishing import evaluate_with_controls
from splitaudit.channels.outcome import EvaluatorOutcome, collect_outcomes
from splitaudit.channels.row_analysis import LEARNED_ATTACK, STRUCTURAL_ATTACKS, RowAnalysis
from splitaudit.common.wire import Channel
from splitaudit.scoring.distinguishers import group_scores_by_frame
from splitaudit.scoring.thresholds import Thresholds

DECOY_QUESTION = "real rows from made-up ones"
PROMPT_QUESTION = "answers from prompts"


class StructureEvaluator:
    name = "structural"

    def evaluate(
        self, context: AuditContext, channel: Channel, thresholds: Thresholds, previous: EvaluatorOutcome
    ) -> EvaluatorOutcome:
        return collect_outcomes(_run_attacks(context, channel, thresholds))


def _run_attacks(context: AuditContext, channel: Channel, thresholds: Thresholds) -> Iterator[EvaluatorOutcome]:
    analysis = context.get_row_analysis()
    attacks = _list_decoy_attacks(context, channel) if analysis.has_decoys else []
    thresholds = thresholds.split_alpha(len(attacks) + 2)
    for attack in attacks:
        scores = analysis.learned_scores if attack == LEARNED_ATTACK else analysis.scores[attack]
        observed = group_scores_by_frame(scores, analysis.real_masks, analysis.clusters)
        planted = group_scores_by_frame(analysis.planted_scores[attack], analysis.real_masks, analysis.clusters)
        leak_description = "made-up rows replayed, with no gradient"
        yield evaluate_with_controls(attack, DECOY_QUESTION, observed, planted, leak_description, thresholds, "auc")
    if channel == "gradient":
        yield from _evaluate_prompt_boundaries(analysis, thresholds)


def _list_decoy_attacks(context: AuditContext, channel: Channel) -> list[str]:
    """The learned attack reads all messages, so it runs once, on the recorded channel that has the most."""
    attacks = list(STRUCTURAL_ATTACKS.get(channel, ()))
    candidates: tuple[Channel, ...] = ("joint", "gradient", "forward")
    if channel == next(filter(context.list_sources, candidates)):
        attacks.append(LEARNED_ATTACK)
    return attacks


def _evaluate_prompt_boundaries(analysis: RowAnalysis, thresholds: Thresholds) -> Iterator[EvaluatorOutcome]:
    """Distinguish the rows before the first labeled one by their gradient. A zero last row, or padding, is public."""
    norms = []
    answer_masks = []
    for frame_norms, truth in zip(analysis.scores["norm-rank"], analysis.truths, strict=True):
        text_norms = frame_norms[truth.order[:-1]]
        # If no labels were recorded, only the gradient shows where the loss starts.
        is_labeled = truth.label_mask[truth.order[1:]] if truth.label_mask.any() else text_norms > 0
        norms.append(text_norms)
        answer_masks.append(np.logical_or.accumulate(is_labeled))
    support_scores = group_scores_by_frame([np.sign(values) for values in norms], answer_masks, analysis.clusters)
    # Norms vary with the position, so they are compared between documents at each position.
    positions = np.concatenate([np.arange(len(mask)) for mask in answer_masks])
    norm_scores = replace(group_scores_by_frame(norms, answer_masks, analysis.clusters), group=positions)
    for attack, observed, metric in ("zero-support", support_scores, "auc"), ("norm-rank", norm_scores, "document_auc"):
        planted = replace(observed, scores=observed.marked.astype(float))
        leak_description = "prompts with no gradient"
        yield evaluate_with_controls(attack, PROMPT_QUESTION, observed, planted, leak_description, thresholds, metric)
