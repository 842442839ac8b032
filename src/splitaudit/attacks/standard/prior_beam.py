"""A beam search for the likeliest text, given a likelihood for each row's token and the public model as the prior."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence

from splitaudit.attacks.base import Knowledge
from splitaudit.attacks.nearest import compute_topk_indices
from splitaudit.attacks.standard.language_prior import LanguagePrior
from splitaudit.models.candidate_forward import RaggedLayout
from splitaudit.models.devices import scale_batch_size

BEAM_WIDTH = 16
# A token is decided once the beam has read this many later ones.
DECISION_LAG = 4
# Sequences are decoded in windows of at most this length, so that time is linear in their length.
WINDOW_LENGTH = 64
WINDOWS_PER_BATCH = 32
# A hypothesis with less than this share of its window's probability is dropped.
MIN_HYPOTHESIS_WEIGHT = 1e-3
# The weights in the prior, beside the model's prediction, of the tokens that recur in the traffic and of all tokens.
FREQUENCY_WEIGHT = 0.1
UNIFORM_WEIGHT = 0.01

# From `[count]` row indices to `[count, vocabulary_size]` likelihoods, each row up to a factor.
LikelihoodFunction = Callable[[Tensor], Tensor]


def decode_with_language_prior(
    layout: RaggedLayout, order: Tensor, compute_likelihoods: LikelihoodFunction, seen_ids: Tensor, knowledge: Knowledge
) -> tuple[Tensor, Tensor]:
    """Return the `[row_count]` likeliest token ids, and their posterior probabilities.

    Args:
        order: `[row_count]`, the row of each position in the text.
        seen_ids: Tokens of this traffic. The prior favors those that recur.
    """
    sequences = order.split(layout.lengths.tolist())
    windows = [window for sequence in sequences for window in sequence.chunk(-(-len(sequence) // WINDOW_LENGTH))]
    windows.sort(key=len, reverse=True)
    decoder = _WindowDecoder(len(order), compute_likelihoods, seen_ids, knowledge)
    batch_size = scale_batch_size(WINDOWS_PER_BATCH, knowledge.device)
    for start in range(0, len(windows), batch_size):
        decoder.decode_windows(pad_sequence(windows[start : start + batch_size], batch_first=True, padding_value=-1))
    return decoder.token_ids, decoder.confidence


class _WindowDecoder:
    """A beam search whose results accumulate in `token_ids` and `confidence`, each `[row_count]`."""

    def __init__(
        self, row_count: int, compute_likelihoods: LikelihoodFunction, seen_ids: Tensor, knowledge: Knowledge
    ) -> None:
        self.compute_likelihoods = compute_likelihoods
        self.vocabulary_size = min(len(knowledge.tokenizer), knowledge.scorer.vocabulary_size)
        self.token_ids = seen_ids.new_zeros(row_count)
        self.confidence = torch.zeros(row_count, device=seen_ids.device)
        # A token's own occurrence is no evidence that it is frequent.
        repeats = (seen_ids.bincount(minlength=self.vocabulary_size)[: self.vocabulary_size] - 1.0).clamp_min(0)
        self.base_prior = FREQUENCY_WEIGHT * normalize(repeats, p=1, dim=0) + UNIFORM_WEIGHT / self.vocabulary_size
        self.prior = LanguagePrior(knowledge, min(WINDOW_LENGTH, knowledge.position_limit))

    def decode_windows(self, rows: Tensor) -> None:
        """Decode the `[window_count, length]` row indices of windows, which are padded with -1."""
        self.prior.reset(len(rows))
        # By hypothesis: its window, its probability within that window, and its tokens.
        windows = torch.arange(len(rows), device=rows.device)
        weights, token_ids = torch.ones_like(windows).float(), rows[:, :0]
        previous_coverage = weights
        for index in range(rows.shape[1]):
            likelihoods = self.compute_likelihoods(rows[:, index])[:, : self.vocabulary_size]
            prior = self.prior.probabilities[:, : self.vocabulary_size]
            joint = (prior + self.base_prior).mul_(likelihoods[windows]).mul_(weights[:, None])
            parents, new_ids, weights, coverage = _select_children(joint, windows, len(rows))
            windows, token_ids = windows[parents], torch.cat([token_ids[parents], new_ids[:, None]], 1)
            # A dropped hypothesis might have won with a later token, and would also predict the next one differently.
            self.confidence[rows[windows, index]] = (coverage * previous_coverage)[windows]
            previous_coverage = coverage
            is_last = rows[windows, index + 1] < 0 if index + 1 < rows.shape[1] else windows >= 0
            for decided in range(max(0, index - DECISION_LAG), index + 1):
                mask = is_last | (decided == index - DECISION_LAG)
                self._record_marginals(rows[windows[mask], decided], token_ids[mask, decided], weights[mask])
            if is_last.all():
                return
            windows, weights, token_ids = windows[~is_last], weights[~is_last], token_ids[~is_last]
            self.prior.extend(parents[~is_last], token_ids[:, -1])

    def _record_marginals(self, rows: Tensor, token_ids: Tensor, weights: Tensor) -> None:
        """Give each of `rows` the token on which its hypotheses have the most weight. All are `[hypothesis_count]`."""
        is_same_row = rows[:, None] == rows
        marginals = (is_same_row & (token_ids[:, None] == token_ids)).float() @ weights
        if len(rows):
            best = (is_same_row * marginals).argmax(1).unique()
            self.token_ids[rows[best]] = token_ids[best]
            self.confidence[rows[best]] *= marginals[best].clamp_max(1)


def _select_children(joint: Tensor, windows: Tensor, window_count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Keep the likeliest continuations in each window.

    Args:
        joint: `[hypothesis_count, vocabulary_size]`, proportional to their probabilities.
        windows: `[hypothesis_count]`.

    Returns:
        The `[child_count]` parents, token ids and weights, and the `[window_count]` probability that they cover.
    """
    token_ids = compute_topk_indices(joint, BEAM_WIDTH)
    is_member = windows == torch.arange(window_count, device=windows.device)[:, None]
    totals = (is_member.float() @ joint.sum(1)).clamp_min(1e-37)
    probabilities = joint.gather(1, token_ids) / totals[windows, None]
    best = (probabilities.flatten() * is_member.repeat_interleave(BEAM_WIDTH, 1)).topk(BEAM_WIDTH)
    weights = normalize(best.values, p=1, eps=1e-37)
    is_kept = weights > MIN_HYPOTHESIS_WEIGHT
    children = best.indices[is_kept]
    return children // BEAM_WIDTH, token_ids.flatten()[children], weights[is_kept], best.values.sum(1)
