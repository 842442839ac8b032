"""Guess every token at once, run the guess forward, and spend more work only on the rows that match badly."""

import math

import torch
from torch import Tensor

from splitaudit.attacks.base import Guess, Knowledge
from splitaudit.attacks.standard.first_token_context import infer_first_tokens_from_context
from splitaudit.attacks.standard.first_tokens import recover_first_tokens
from splitaudit.attacks.standard.likelihood import (
    compute_angular_error,
    compute_chance_cosine,
    compute_confidence,
    mark_duplicates,
)
from splitaudit.attacks.standard.precompute import get_first_token_index, measure_first_lookup_accuracy
from splitaudit.attacks.standard.prior import apply_language_prior
from splitaudit.attacks.standard.settings import StandardSettings
from splitaudit.attacks.standard.state import ReconstructionState
from splitaudit.attacks.standard.token_index import MatchScore, compute_key_cosines
from splitaudit.attacks.standard.tuning import can_fine_tune, fine_tune_surrogate
from splitaudit.common.randomness import fork_seeded_rng
from splitaudit.models.candidate_forward import RaggedLayout


class ActivationSearch:
    """Recovers one token for each row of `activation`, which is `[row_count, hidden_size]`."""

    def __init__(
        self,
        layout: RaggedLayout,
        activation: Tensor,
        knowledge: Knowledge,
        match_score: MatchScore,
        settings: StandardSettings,
    ) -> None:
        self.layout = layout
        self.knowledge = knowledge
        self.settings = settings
        self.state = ReconstructionState(layout, activation, knowledge.scorer, match_score, settings)
        self.token_ids = self.state.token_ids
        self.first_mask = self.state.first_mask
        self.first_token_index = get_first_token_index(knowledge)
        self.token_ids[self.first_mask], self.first_confidence = recover_first_tokens(
            activation[self.first_mask], self.first_token_index, knowledge.token_case_classes, settings.first_token
        )
        # A quantizer can turn all first rows into the same few, which then match one unrelated token well.
        if (accuracy := measure_first_lookup_accuracy(knowledge)) < settings.first_token.min_lookup_accuracy:
            self.first_confidence *= torch.where(
                self.first_confidence < settings.first_token.certain_confidence, accuracy, 1
            )
        # By sequence: whether its first row alone does not determine its first token.
        self.uncertain_first_mask = self.first_confidence < settings.first_token.min_confidence
        self.margin = torch.where(self.first_mask, math.inf, 0.0)
        self.changed_fraction = 0.0
        self.is_tuned = False
        # The bigrams that have had an expanded search with the current weights.
        self.expanded_bigrams = self.token_ids[:0]
        # By token, its latest correction. The same error often occurs in many rows.
        self.corrections = torch.arange(knowledge.scorer.vocabulary_size, device=activation.device)

    def run(self, allows_tuning: bool = True) -> Guess:
        state, tuning = self.state, self.settings.tuning
        if not self.first_mask.all():
            self._refine_tokens(is_final=not (allows_tuning and can_fine_tune(state.scorer, tuning)))
        for attempt in range(tuning.max_attempts if allows_tuning else 0):
            # Under noise some rows stay uncertain, and a longer fine-tuning would fit the noise.
            if (attempt and state.is_noisy) or not self._needs_tuning():
                break
            previous_ids = self.token_ids.clone()
            state.best_previous_error = state.error.clone()
            with fork_seeded_rng(attempt):
                state.replace_scorer(
                    fine_tune_surrogate(state, self._compute_sample_weights(), self._compute_loss, attempt)
                )
            self.is_tuned = True
            self._refine_tokens(is_final=attempt == tuning.max_attempts - 1 or state.is_noisy)
            if torch.equal(previous_ids, self.token_ids):
                break
        if not self.first_mask.all() and state.is_noisy and self._exceeds_chance():
            self._score_nearest_keys()
        log_likelihood = state.compute_log_likelihood(state.error)
        confidence = compute_confidence(self.margin, log_likelihood, state.scorer.vocabulary_size**2)
        confidence[self.first_mask] = self.first_confidence
        is_stable = self.changed_fraction <= self.settings.search.max_changed_fraction
        return Guess(self.token_ids, confidence, converged=is_stable and not self._is_budget_exhausted())

    def _refine_tokens(self, is_final: bool) -> None:
        """`is_final` says that no fine-tuning follows."""
        state, settings = self.state, self.settings.search
        exact_error = self.settings.likelihood.exact_error
        state.update_all_rows()
        if not self._exceeds_chance():
            return
        self._infer_uncertain_first_tokens()
        self._iterate_corrections(~self.first_mask, settings.expanded_candidate_count, is_final)
        if state.signal_scale < 1 and state.median_error < exact_error:
            # The apparent noise was a poor initial guess, so the likelihoods had the wrong scale.
            state.update_all_rows()
            self._iterate_corrections(~self.first_mask, settings.expanded_candidate_count, is_final)
        outlier_mask = (state.error > state.outlier_threshold) & (self.margin < settings.min_accept_margin)
        if state.median_error < exact_error and outlier_mask.sum() <= settings.max_expanded_rows // 4:
            candidate_count = settings.outlier_expansion_factor * settings.expanded_candidate_count
            eligible_mask = self.layout.mask_from_first_true(outlier_mask)
            self._iterate_corrections(outlier_mask, candidate_count, is_final, eligible_mask)

    def _exceeds_chance(self) -> bool:
        """Return whether the median squared cosine of predicted and observed rows is above chance level."""
        return 1 - self.state.median_error >= compute_chance_cosine(self.state.match_score.keys) ** 2

    def _score_nearest_keys(self) -> None:
        """Under noise a residual points toward arbitrary tokens, so a row's nearest keys may never have been scored."""
        state, settings = self.state, self.settings.search
        rows, previous_ids = (~self.first_mask).nonzero()[:, 0], self.token_ids.clone()
        candidate_ids = torch.cat([self.token_ids[rows, None], state.shortlist[rows, : settings.noisy_key_count]], 1)
        scores = state.score_candidates(rows, candidate_ids, ~mark_duplicates(candidate_ids))
        is_close = scores[:, 0] - scores[:, 1:].amax(1) < settings.min_accept_margin
        if is_close.any():
            unigram_prior, count = self._estimate_unigram_prior(), settings.close_candidate_count
            self._rescore_with_language_prior(
                rows[is_close], candidate_ids[is_close], scores[is_close], unigram_prior, count
            )
            state.best_previous_error[self.token_ids != previous_ids] = math.inf
            state.update_rows(self.token_ids != previous_ids)

    def _infer_uncertain_first_tokens(self) -> None:
        sequence_mask = self.uncertain_first_mask & (self.layout.lengths > 1)
        if sequence_mask.any():
            previous_ids = self.token_ids.clone()
            token_ids, confidence = infer_first_tokens_from_context(
                self.state, sequence_mask, self.first_confidence, self.knowledge
            )
            self.token_ids[self.layout.starts[sequence_mask]] = token_ids
            self.first_confidence[sequence_mask] = confidence
            stale_mask = self.layout.mask_from_first_true(self.token_ids != previous_ids)
            self.state.best_previous_error[stale_mask] = math.inf
            self.state.update_rows(stale_mask)

    def _iterate_corrections(
        self, pending_mask: Tensor, candidate_count: int, is_final: bool, eligible_mask: Tensor | bool = True
    ) -> None:
        """A changed token changes the context of all later rows, so those are examined again."""
        state, settings = self.state, self.settings.search
        self.expanded_bigrams = self.token_ids[:0]
        for iteration in range(settings.max_iterations):
            if not pending_mask.any() or self._is_budget_exhausted():
                break
            previous_ids = self.token_ids.clone()
            if defers_rows := iteration == 0 and state.median_error < self.settings.likelihood.exact_error:
                pending_mask = self._defer_context_errors(pending_mask)
            self._correct_rows(pending_mask.nonzero()[:, 0], candidate_count)
            changed_mask = self.token_ids != previous_ids
            self.changed_fraction = float(changed_mask.float().mean())
            state.best_previous_error[changed_mask] = math.inf
            self.corrections.scatter_reduce_(
                0, previous_ids[changed_mask], self.token_ids[changed_mask], "amax", include_self=False
            )
            pending_mask = self.layout.mask_from_first_true(changed_mask)
            state.update_rows(pending_mask)
            # A search in a wrong context proves nothing about a row whose error is still large.
            is_far = state.error > self.settings.likelihood.max_outlier_factor * state.median_error
            retry_bigrams = self._encode_bigrams()[pending_mask & ~changed_mask & is_far]
            self.expanded_bigrams = self.expanded_bigrams[~torch.isin(self.expanded_bigrams, retry_bigrams)]
            # As the median error falls, rows that were accepted become outliers.
            is_outlier = state.error > state.outlier_threshold
            outlier_mask = eligible_mask & is_outlier & ~torch.isin(self._encode_bigrams(), self.expanded_bigrams)
            # Many outliers with few corrections indicate weight drift, which fine-tuning removes faster.
            has_many_outliers = outlier_mask.sum() > 2 * settings.max_expanded_rows > 4 * changed_mask.sum()
            if not (is_final or defers_rows) and (has_many_outliers or self._is_drift_dominant()):
                break
            pending_mask |= outlier_mask | (self.margin == 0)

    def _defer_context_errors(self, pending_mask: Tensor) -> Tensor:
        """With nearly exact weights, a small error after a large one is due to the context. Return the other rows."""
        is_large = pending_mask & (self.state.error > self.settings.likelihood.outlier_error)
        deferred_mask = pending_mask & ~is_large & self.layout.mask_from_first_true(is_large)
        # The next iteration examines every row with this margin.
        self.margin[deferred_mask] = 0
        return pending_mask & ~deferred_mask

    def _correct_rows(self, rows: Tensor, expanded_count: int) -> None:
        """Score alternatives where the residual points toward one, and expand the search where none matches."""
        state, settings = self.state, self.settings.search
        outlier_threshold = state.outlier_threshold
        alignment = state.compute_alignment(rows, state.shortlist[rows]).amax(1)
        alignment_margin = settings.nats_per_alignment * (settings.alignment_threshold - alignment)
        self.margin[rows] = settings.min_accept_margin + alignment_margin
        rows = rows[(alignment > settings.alignment_threshold) | (state.error[rows] > outlier_threshold)]
        if not len(rows):
            return
        candidate_ids, scores = self._score_alternatives(rows)
        best_score, second_score = scores.topk(2).values.T
        is_outlier = best_score < state.compute_log_likelihood(best_score.new_tensor(outlier_threshold))
        is_outlier &= ~self._is_explained_by_context(rows, scores)
        bigrams = self._encode_bigrams()[rows]
        needs_expansion = is_outlier & ~torch.isin(bigrams, self.expanded_bigrams)
        expanded_mask = self._select_worst_rows(bigrams, best_score, needs_expansion)
        close_mask = (is_outlier | (best_score - second_score < settings.min_accept_margin)) & ~needs_expansion
        unigram_prior = self._estimate_unigram_prior()
        clear_mask = ~close_mask & ~expanded_mask
        self._select_tokens(rows[clear_mask], candidate_ids[clear_mask], scores[clear_mask])
        for mask, count in ((close_mask, settings.close_candidate_count), (expanded_mask, expanded_count)):
            if mask.any():
                self._rescore_with_language_prior(rows[mask], candidate_ids[mask], scores[mask], unigram_prior, count)
        new_bigrams = self._encode_bigrams()[rows[expanded_mask]]
        self.expanded_bigrams = torch.cat([self.expanded_bigrams, bigrams[expanded_mask], new_bigrams])
        self.margin[rows[needs_expansion & ~expanded_mask]] = 0

    def _is_explained_by_context(self, rows: Tensor, scores: Tensor) -> Tensor:
        """Mask the `rows` with a small error that follow a token that is clearly replaced. They are examined again."""
        best_scores, small_error = scores.amax(1), scores.new_tensor(self.settings.likelihood.outlier_error)
        is_replaced = best_scores - scores[:, 0] > self.settings.search.min_accept_margin
        stale_mask = self.layout.mask_from_first_true(torch.zeros_like(self.first_mask).index_put((rows,), is_replaced))
        return stale_mask[rows - 1] & (best_scores > self.state.compute_log_likelihood(small_error))

    def _score_alternatives(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return `[len(rows), candidate_count]` token ids and log-likelihoods. Column 0 is the current token."""
        state, settings = self.state, self.settings.search
        current_ids = self.token_ids[rows, None]
        residual_ids = state.find_residual_candidates(rows, settings.shortlist_size // 2)
        pool_ids = torch.cat([state.shortlist[rows], residual_ids], 1)
        alignments = state.compute_alignment(rows, pool_ids).masked_fill(mark_duplicates(pool_ids), -math.inf)
        alignments, indices = alignments.topk(settings.alternative_count)
        alternative_ids = torch.cat([self.corrections[current_ids], pool_ids.gather(1, indices)], 1)
        candidate_ids = torch.cat([current_ids, alternative_ids], 1)
        is_aligned = alignments >= alignments[:, :1] - settings.alignment_tolerance
        query_mask = torch.cat([torch.ones_like(current_ids).bool(), is_aligned], 1)
        scores = state.score_candidates(rows, alternative_ids, query_mask & ~mark_duplicates(candidate_ids)[:, 1:])
        return candidate_ids, torch.cat([state.compute_log_likelihood(state.error[rows, None]), scores], 1)

    def _select_worst_rows(self, bigrams: Tensor, scores: Tensor, eligible_mask: Tensor) -> Tensor:
        """Return a mask of the eligible rows with the lowest scores, at most one for each bigram."""
        order = scores.masked_fill(~eligible_mask, math.inf).argsort()
        order = order[eligible_mask[order] & ~mark_duplicates(bigrams[order][None])[0]]
        return torch.zeros_like(eligible_mask).index_fill_(0, order[: self.settings.search.max_expanded_rows], True)

    def _rescore_with_language_prior(
        self, rows: Tensor, candidate_ids: Tensor, scores: Tensor, unigram_prior: Tensor, count: int
    ) -> None:
        """Add candidates from the shortlist, the residual and the language model, and choose again."""
        state, settings, scored_count = self.state, self.settings.search, candidate_ids.shape[1]
        # What fine-tuning leaves are rows that no prediction fits, and their keys are the better evidence.
        prefers_keys = self.is_tuned and not state.is_noisy
        key_weight = settings.tuned_key_weight if prefers_keys else settings.key_weight
        key_count = max(settings.close_candidate_count, count // 2) if prefers_keys else count
        pool_size = settings.language_pool_factor * count if prefers_keys else count
        new_ids = [state.shortlist[rows, :key_count], state.find_residual_candidates(rows, key_count)]
        fixed_count = scored_count + sum(ids.shape[1] for ids in new_ids)
        pool_ids = torch.cat([candidate_ids, *new_ids, state.shortlist[rows, key_count:count]], 1)
        pool_ids, log_prior = apply_language_prior(
            self.knowledge.full_model, self.layout, self.token_ids, rows, pool_ids, unigram_prior, pool_size
        )
        key_cosines = compute_key_cosines(state.match_score.keys, state.observed[rows], pool_ids)
        prior_scores = log_prior + key_weight * key_cosines
        # Of the rest of the pool, only the `count` tokens that are best by prior and key together get a forward pass.
        pool_scores = prior_scores.masked_fill(mark_duplicates(pool_ids), -math.inf)
        fixed_indices = torch.arange(fixed_count, device=rows.device).expand(len(rows), -1)
        best_indices = pool_scores[:, fixed_count:].argsort(descending=True)[:, :count]
        indices = torch.cat([fixed_indices, fixed_count + best_indices], 1)
        candidate_ids = pool_ids.gather(1, indices)
        scored_ids = candidate_ids.clone()
        scored_ids[:, :scored_count][scores.isinf()] = -1
        query_mask = ~mark_duplicates(scored_ids)[:, scored_count:]
        scores = torch.cat([scores, state.score_candidates(rows, candidate_ids[:, scored_count:], query_mask)], 1)
        # A token matches at least as well as its key does, even if the attacker's weights make it an attention sink.
        key_scores = state.compute_log_likelihood(compute_angular_error(key_cosines.gather(1, indices)))
        scores = scores.where(scores.isinf(), scores.maximum(key_scores))
        self._select_tokens(rows, candidate_ids, scores + prior_scores.gather(1, indices))

    def _select_tokens(self, rows: Tensor, candidate_ids: Tensor, scores: Tensor) -> None:
        top = scores.topk(2)
        self.token_ids[rows] = candidate_ids.gather(1, top.indices[:, :1])[:, 0]
        self.margin[rows] = top.values[:, 0] - top.values[:, 1]

    def _is_budget_exhausted(self) -> bool:
        settings = self.settings.search
        return self.state.candidate_forward_count > settings.budget_per_row * len(self.token_ids) + settings.base_budget

    def _encode_bigrams(self) -> Tensor:
        """Return one integer for each row's token together with the previous one."""
        return self.token_ids.roll(1) * self.state.scorer.vocabulary_size + self.token_ids

    def _estimate_unigram_prior(self) -> Tensor:
        """A repeated bigram counts once, so that an error in boilerplate does not reinforce itself."""
        settings, vocabulary_size = self.settings.search, self.state.scorer.vocabulary_size
        accepted_ids = self._encode_bigrams()[self.margin >= settings.min_accept_margin].unique() % vocabulary_size
        counts = accepted_ids.bincount(minlength=vocabulary_size)
        return (counts + settings.unigram_smoothing / vocabulary_size) / (counts.sum() + settings.unigram_smoothing)

    def _needs_tuning(self) -> bool:
        settings, min_margin = self.settings.tuning, self.settings.search.min_accept_margin
        uncertain_count = len(self.layout.sequence[self.margin < min_margin / 2].unique())
        return (
            int((self.margin[~self.first_mask] >= min_margin).sum()) >= settings.min_accepted_rows
            and not self._is_budget_exhausted()
            and uncertain_count > max(2, settings.max_uncertain_fraction * len(self.layout.lengths))
            and can_fine_tune(self.state.scorer, settings)
        )

    def _is_drift_dominant(self) -> bool:
        """Return whether so many rows are uncertain that fine-tuning is cheaper than a further iteration."""
        settings = self.settings
        uncertain_fraction = float((self.margin < settings.search.min_accept_margin / 2).float().mean())
        return (
            uncertain_fraction > settings.tuning.max_uncertain_row_fraction
            and self.changed_fraction < settings.tuning.max_changed_fraction
            and settings.likelihood.exact_error < self.state.median_error <= settings.likelihood.noisy_error
            and self._needs_tuning()
        )

    def _compute_sample_weights(self) -> Tensor:
        """Uncertain rows get weight 0 and frequent tokens a lower one, so that no error is learned."""
        layout = self.layout
        is_near_start = layout.index_in_sequence < self.settings.first_token.context_position_count
        is_inferred = self.uncertain_first_mask[layout.sequence] & is_near_start
        is_inferred &= self.first_mask | (self.first_confidence < 0.99)[layout.sequence]
        is_accepted = self.margin >= self.settings.search.min_accept_margin / 2
        return (is_accepted & ~is_inferred) / self.token_ids.bincount()[self.token_ids].sqrt()

    def _compute_loss(self, rows: Tensor, activations: Tensor) -> Tensor:
        """Return the fine-tuning loss of each of `rows`, given its `[len(rows), hidden_size]` prediction."""
        state, settings = self.state, self.settings.tuning
        is_first, target = self.first_mask[rows], state.activation[rows]
        cosine = (state.observed[rows] * state.match_score.project_rows(activations)).sum(-1)
        project_first = self.first_token_index.project_rows
        first_products = project_first(target[is_first]) * project_first(activations[is_first])
        cosine = cosine.index_put((is_first,), first_products.sum(-1))
        # Norms identify attention sinks. They are compared up to the scale of the whole traffic.
        log_ratio = (activations.float().norm(dim=-1) / target.float().norm(dim=-1).clamp_min(1e-12)).log()
        angle_loss = settings.angle_weight * (settings.angle_offset - cosine).sqrt()
        return angle_loss + (log_ratio - log_ratio.detach().median()).abs()
