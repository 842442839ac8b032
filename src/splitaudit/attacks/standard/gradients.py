"""Recover text from a gradient. Row t is mostly the step from token t + 1's embedding to the model's expectation of it.

The initial guess is each row's nearest key. Each iteration then runs that text through the public model, and
backpropagates each row's label and its alternatives. Those use the row's own Jacobian, which a key lacks.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from splitaudit.attacks.backprop import Backprop, ForwardGraph
from splitaudit.attacks.base import Guess, Knowledge, Traffic
from splitaudit.attacks.nearest import compute_topk_indices, find_nearest_tokens
from splitaudit.attacks.standard.bigram_counts import BigramCounts
from splitaudit.attacks.standard.first_token_prior import FirstTokenPrior, score_next_tokens
from splitaudit.attacks.standard.gradient_first_tokens import (
    predict_gradient,
    score_first_candidates,
    select_first_candidates,
)
from splitaudit.attacks.standard.likelihood import (
    compute_angular_error,
    compute_chance_cosine,
    compute_confidence,
    compute_log_likelihood_ratio,
    mark_duplicates,
)
from splitaudit.attacks.standard.precompute import get_gradient_maps
from splitaudit.attacks.standard.prior import get_first_token_prior
from splitaudit.attacks.standard.settings import GradientSettings, StandardSettings
from splitaudit.attacks.standard.token_index import compute_key_cosines
from splitaudit.common.wire import Message
from splitaudit.models.candidate_forward import RaggedLayout

PRIOR_ROWS_PER_BATCH = 512


@dataclass(frozen=True)
class ActivationPrior:
    """The evidence of the activations: their guess, and their `[row_count, feature_count]` projections."""

    guess: Guess
    projections: Tensor
    keys: Tensor

    def compute_log_prior(self, rows: Tensor, candidate_ids: Tensor, settings: GradientSettings) -> Tensor:
        """Return nats for `[len(rows), candidate_count]` candidates."""
        errors = compute_angular_error(compute_key_cosines(self.keys, self.projections[rows], candidate_ids))
        key_scores = compute_log_likelihood_ratio(errors, self.projections.shape[1] / settings.activation_temperature)
        log_error_rate = (1 - self.guess.confidence[rows, None]).clamp_min(1e-6).log()
        return key_scores - (candidate_ids == self.guess.tokens[rows, None]) * log_error_rate * 2


class GradientSearch:
    """Its tensors are indexed by the row of the label, which is one after the row of that label's gradient."""

    def __init__(
        self,
        traffic: Traffic,
        message: Message,
        knowledge: Knowledge,
        settings: StandardSettings,
        activation_prior: ActivationPrior | None = None,
    ) -> None:
        layout, gradient = traffic.layout, traffic.messages[message]
        self.layout = layout
        self.knowledge = knowledge
        self.settings = settings.gradient
        self.first_token_settings = settings.first_token
        self.max_changed_fraction = settings.search.max_changed_fraction
        self.activation_prior = activation_prior
        # The server knows its own response, which is all the context that the client's last blocks had.
        responses: dict[Message, Tensor] = {name: rows for name, rows in traffic.messages.items() if name == "response"}
        self.backprop = Backprop(knowledge, message, responses)
        self.maps = get_gradient_maps(knowledge, message)
        self.vocabulary_size = knowledge.scorer.vocabulary_size
        self.observed, _ = self.maps.normalize_gradient(layout, gradient)
        self.shortlist = self.maps.find_candidates(
            self.observed, layout.index_in_sequence, self.settings.shortlist_size
        )
        self.pending_mask = (layout.index_in_sequence > 0) & (self.observed.norm(dim=-1) > 0)
        self.token_ids = self.shortlist[:, 0].where(self.pending_mask, get_first_token_prior(knowledge).argmax())
        self.confidence = torch.zeros(len(gradient), device=gradient.device)
        self.cosine = torch.zeros_like(self.confidence)
        # The alternatives that each row tried last. The next iteration prefers others.
        self.tried_ids = self.token_ids.new_full((len(gradient), self.settings.alternative_count), -1)
        # By sequence, whether to infer its first token. A prediction from a recorded response does not depend on it.
        self.uncertain_first_mask = (layout.lengths > self.settings.first_label_count) & (
            not (responses and message == "response_grad")
        )
        if activation_prior:
            self._apply_activation_prior(activation_prior)

    def run(self) -> Guess:
        sequence = self.layout.sequence
        logit_bias = self.observed.new_zeros(self.vocabulary_size)
        sequence_mask = sequence.bincount(self.pending_mask.float()) > 0
        for iteration in range(self.settings.max_iterations):
            is_adapting = iteration < self.settings.adaptation_iterations
            previous_ids = self.token_ids.clone()
            expected_counts = torch.zeros_like(logit_bias)
            bigrams = BigramCounts(self.layout, previous_ids, self._compute_count_weights(), self.vocabulary_size)
            for graph in self.backprop(self.layout, previous_ids, sequence_mask, logit_bias):
                for row_slice, probabilities in graph.iter_predictions() if is_adapting else ():
                    expected_counts += self.pending_mask[graph.rows[row_slice]].float() @ probabilities
                self._correct_labels(graph, bigrams)
            if self.cosine[self.pending_mask].median() < compute_chance_cosine(self.maps.keys):
                # Further iterations cannot help if the median cosine is at chance level.
                return Guess(self.token_ids, self.confidence)
            if self.uncertain_first_mask.any() and iteration in self.settings.first_token_iterations:
                self._correct_first_tokens(logit_bias)
            if is_adapting:
                counts = self.token_ids[self.pending_mask].bincount(minlength=len(logit_bias))
                logit_bias += ((counts + 2) / (expected_counts + 2)).log()
            else:
                sequence_mask = sequence.bincount((self.token_ids != previous_ids).float()) > 0
            if not sequence_mask.any():
                return Guess(self.token_ids, self.confidence)
        changed_fraction = float((self.token_ids != previous_ids).float().mean())
        return Guess(self.token_ids, self.confidence, converged=changed_fraction <= self.max_changed_fraction)

    def _apply_activation_prior(self, prior: ActivationPrior) -> None:
        guess, settings = prior.guess, self.settings
        pending_rows = self.pending_mask.nonzero()[:, 0]
        nearest_ids = find_nearest_tokens(prior.projections, prior.keys, settings.alternative_count)
        self.shortlist = torch.cat([self.shortlist, guess.tokens[:, None], nearest_ids], 1)
        self.token_ids = guess.tokens.where(guess.confidence > settings.min_initial_confidence, self.token_ids)
        is_uncertain = guess.confidence < settings.min_final_confidence
        for rows in pending_rows.split(PRIOR_ROWS_PER_BATCH) if len(pending_rows) else ():
            candidate_ids = self.shortlist[rows]
            key_scores = settings.key_weight * self._compute_key_scores(rows, candidate_ids, self.observed[rows])
            scores = key_scores + prior.compute_log_prior(rows, candidate_ids, settings)
            best_ids = candidate_ids.gather(1, scores.argmax(1, keepdim=True))[:, 0]
            self.token_ids[rows] = best_ids.where(is_uncertain[rows], guess.tokens[rows])
        self.confidence = guess.confidence.clone()
        self.uncertain_first_mask &= guess.confidence[self.layout.starts] < self.first_token_settings.min_confidence
        self.pending_mask = self.pending_mask & is_uncertain

    def _correct_first_tokens(self, logit_bias: Tensor) -> None:
        layout, settings = self.layout, self.settings
        length = settings.first_label_count + 1
        sequences = self.uncertain_first_mask.nonzero()[:, 0]
        starts = layout.starts[sequences]
        rows = starts[:, None] + torch.arange(length, device=starts.device)
        weights = self.confidence[layout.starts]
        prior = FirstTokenPrior(self.knowledge, layout, self.token_ids, weights, self.first_token_settings)
        candidate_ids = select_first_candidates(
            prior, sequences, self.token_ids[starts], settings.first_candidate_count
        )
        prefix_ids = self.token_ids[rows][:, None].repeat(1, candidate_ids.shape[1], 1)
        prefix_ids[..., 0] = candidate_ids
        positions = layout.positions[rows][:, None].expand_as(prefix_ids).flatten()
        prefix_layout = RaggedLayout(torch.full_like(candidate_ids.flatten(), length), positions)
        prefixes = predict_gradient(self.backprop, self.maps, prefix_layout, prefix_ids.flatten(), logit_bias)
        predicted = predict_gradient(self.backprop, self.maps, layout, self.token_ids, logit_bias)
        prefixes = prefixes.unflatten(0, prefix_ids.shape)[:, :, 1:]
        scores = score_first_candidates(self.observed[rows[:, 1:]], predicted[rows[:, 1:]], prefixes, settings)
        probability, best_indices = (scores + prior.score_candidates(sequences, candidate_ids)).softmax(1).max(1)
        self.token_ids[starts] = candidate_ids.gather(1, best_indices[:, None])[:, 0]
        self.confidence[starts] = settings.max_first_confidence * probability

    def _correct_labels(self, graph: ForwardGraph, bigrams: BigramCounts) -> None:
        settings, rows = self.settings, graph.rows
        label_indices = self.layout.index_in_sequence[rows]
        is_pending = self.pending_mask[rows]
        label_embeddings = graph.embed_labels(self.token_ids[rows])
        gradient = graph.compute_gradient(graph.expected_output_embeddings - label_embeddings)
        predicted = self.maps.whiten_rows(gradient, label_indices)
        observed = self.observed[rows] / self._estimate_loss_weights(rows, predicted)[:, None]
        candidate_ids, log_prior = self._select_alternatives(graph, bigrams, observed, observed - predicted)
        cosine, norm_error = _compare_rows(observed, predicted)
        is_mismatch = (cosine < settings.min_accept_cosine) | (norm_error > settings.max_accept_norm_error)
        query_mask = (is_pending & (is_mismatch | (log_prior[:, 0] < log_prior[:, 1:].amax(1))))[:, None]
        # All rows try an alternative at once. The gradient that one sends to earlier rows is small beside their own.
        predictions = [predicted]
        for alternative_ids in candidate_ids.T[1:]:
            change = graph.compute_gradient((label_embeddings - graph.embed_labels(alternative_ids)) * query_mask)
            predictions.append((predicted + self.maps.whiten_rows(change, label_indices)) * query_mask)
        cosines = torch.cosine_similarity(observed[:, None], torch.stack(predictions, 1), -1, 1e-30)
        log_likelihoods = compute_log_likelihood_ratio(compute_angular_error(cosines), settings.inverse_temperature)
        self.tried_ids[rows] = candidate_ids[:, 1:].where(query_mask, -1)
        top = (log_prior + log_likelihoods + settings.cosine_weight * cosines).topk(2)
        best_indices = top.indices[:, :1]
        cosine = cosines.gather(1, best_indices)[:, 0]
        log_likelihood = compute_log_likelihood_ratio(
            compute_angular_error(cosine), settings.chance_inverse_temperature
        )
        confidence = compute_confidence(top.values[:, 0] - top.values[:, 1], log_likelihood, self.vocabulary_size**2)
        pending_rows = rows[is_pending]
        self.token_ids[pending_rows] = candidate_ids.gather(1, best_indices)[:, 0][is_pending]
        self.confidence[pending_rows] = confidence[is_pending]
        self.cosine[pending_rows] = cosine[is_pending]

    def _select_alternatives(
        self, graph: ForwardGraph, bigrams: BigramCounts, observed: Tensor, residual: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return `[row_count, candidate_count]` token ids and their log-priors. Column 0 is the current token."""
        settings, rows = self.settings, graph.rows
        current_ids = self.token_ids[rows, None]
        label_indices = self.layout.index_in_sequence[rows]
        # The row without the model's expectation and the gradient from later rows.
        label_part = residual + self.maps.get_label_vectors(current_ids, label_indices)[:, 0]
        residual_ids = self.maps.find_candidates(label_part, label_indices, settings.shortlist_size)
        pool_ids = torch.cat([current_ids, self.shortlist[rows], residual_ids, bigrams.find_successors(rows)], 1)
        id_batches, probability_batches = [], []
        for row_slice, probabilities in graph.iter_predictions():
            likely_ids = compute_topk_indices(probabilities, settings.alternative_count)
            id_batches.append(torch.cat([pool_ids[row_slice], likely_ids], 1))
            probability_batches.append(probabilities.gather(1, id_batches[-1]))
        pool_ids = torch.cat(id_batches)
        row_scores = settings.squared_key_weight * self._compute_key_scores(rows, pool_ids, observed).relu().square()
        label_scores = settings.label_key_weight * self._compute_key_scores(rows, pool_ids, label_part)
        text_scores = self._compute_text_scores(rows, pool_ids, torch.cat(probability_batches), bigrams)
        log_prior = row_scores + label_scores + text_scores
        if self.activation_prior:
            log_prior += self.activation_prior.compute_log_prior(rows, pool_ids, settings)
        log_prior = log_prior.masked_fill(mark_duplicates(pool_ids), -math.inf)
        is_tried = (pool_ids[..., None] == self.tried_ids[rows, None]).any(-1)
        priority = log_prior + settings.priority_key_factor * label_scores - settings.retry_penalty * is_tried
        alternative_indices = 1 + priority[:, 1:].topk(settings.alternative_count).indices
        indices = torch.cat([torch.zeros_like(current_ids), alternative_indices], 1)
        return pool_ids.gather(1, indices), log_prior.gather(1, indices)

    def _compute_count_weights(self) -> Tensor:
        """An uncertain token counts a little, as the same choice in many rows is evidence."""
        return self.confidence.clamp_min(self.settings.min_count_weight)

    def _compute_text_scores(
        self, rows: Tensor, candidate_ids: Tensor, probabilities: Tensor, bigrams: BigramCounts
    ) -> Tensor:
        """Return nats for how `[len(rows), candidate_count]` candidates fit the tokens before and after them."""
        settings, layout = self.settings, self.layout
        counts = bigrams.count_tokens(rows, candidate_ids)
        smoothed = probabilities + settings.unigram_weight * counts / len(self.token_ids) + 1e-7
        pair_counts = bigrams.count_pairs(rows, self.token_ids[rows - 1, None], candidate_ids)
        scores = settings.language_weight * smoothed.log() + settings.probability_weight * probabilities
        scores += settings.bigram_weight * pair_counts.log1p()
        # Activations say more about a token than the next one does, so the joint attack needs no bigram table.
        if self.activation_prior:
            return scores
        next_rows = (rows + 1).clamp_max(len(self.token_ids) - 1)
        next_ids = self.token_ids[next_rows]
        next_counts = bigrams.count_pairs(next_rows, candidate_ids, next_ids[:, None])
        next_counts += settings.bigram_smoothing * score_next_tokens(self.knowledge, candidate_ids, next_ids).exp()
        next_scores = (next_counts / (counts + settings.bigram_smoothing) + 1e-6).log()
        has_next = layout.index_in_sequence[next_rows] > layout.index_in_sequence[rows]
        return scores + settings.next_token_weight * has_next[:, None] * next_scores

    def _compute_key_scores(self, rows: Tensor, candidate_ids: Tensor, whitened: Tensor) -> Tensor:
        """Return the cosines with the candidates' keys, in standard deviations of a chance cosine."""
        keys = self.maps.get_label_directions(candidate_ids, self.layout.index_in_sequence[rows])
        return math.sqrt(keys.shape[2]) * (keys @ normalize(whitened, eps=1e-30)[..., None])[..., 0]

    def _estimate_loss_weights(self, rows: Tensor, predicted: Tensor) -> Tensor:
        """Return the loss weight of each row's sequence, estimated from its best-matching rows."""
        observed = self.observed[rows]
        sequence = self.layout.sequence[rows].unique(return_inverse=True)[1]
        weights = torch.cosine_similarity(observed, predicted, eps=1e-30).clamp_min(1e-3) ** 4 * observed.any(-1)
        log_ratio = _compute_log_norm(observed) - _compute_log_norm(predicted)
        return (sequence.bincount(weights * log_ratio) / sequence.bincount(weights).clamp_min(1e-20)).exp()[sequence]


def _compare_rows(observed: Tensor, predicted: Tensor) -> tuple[Tensor, Tensor]:
    """Return their cosine, and the absolute difference of their log norms."""
    norm_error = (_compute_log_norm(observed) - _compute_log_norm(predicted)).abs()
    return torch.cosine_similarity(observed, predicted, -1, 1e-30), norm_error


def _compute_log_norm(rows: Tensor) -> Tensor:
    return rows.norm(dim=-1).clamp_min(1e-18).log()
