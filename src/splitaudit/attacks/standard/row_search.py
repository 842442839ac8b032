"""Choose the search for the messages at hand, and adapt it to the defenses that only distort or reorder rows."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace

from safetensors.torch import save
from torch import Tensor

from splitaudit.attacks.base import Guess, Knowledge, Traffic
from splitaudit.attacks.standard.gradients import ActivationPrior, GradientSearch
from splitaudit.attacks.standard.keyed import read_activations
from splitaudit.attacks.standard.noise import estimate_noise, find_pure_noise
from splitaudit.attacks.standard.ordering import find_row_order
from splitaudit.attacks.standard.precompute import get_context_index
from splitaudit.attacks.standard.response import predict_tokens_from_response
from splitaudit.attacks.standard.search import ActivationSearch
from splitaudit.attacks.standard.settings import StandardSettings
from splitaudit.attacks.standard.token_index import MatchScore
from splitaudit.attacks.standard.unmixing import unmix_rows
from splitaudit.common.wire import Message, get_first_gradient
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.models.candidate_forward import RaggedLayout


def search_rows(
    traffic: Traffic,
    knowledge: Knowledge,
    settings: StandardSettings,
    get_match_score: Callable[[Knowledge], MatchScore],
) -> Guess:
    """Recover the tokens that entered the client's model. The arguments are those of `run_standard_attack`."""
    layout, gradient_message = traffic.layout, get_first_gradient(traffic.messages)
    if "activation" not in traffic.messages:
        if gradient_message:
            return GradientSearch(traffic, gradient_message, knowledge, settings).run()
        return predict_tokens_from_response(layout, traffic.messages["response"], knowledge)
    attack = _ActivationAttack(knowledge, settings, get_match_score)
    guess = attack.recover_tokens(layout, traffic.messages["activation"])
    # A key that hides the activations hides the gradients too.
    if not gradient_message or guess.invariant:
        return guess
    if guess.order is None:
        return attack.refine_with_gradient(traffic, gradient_message, guess)
    messages = {name: rows[guess.order] for name, rows in traffic.messages.items()}
    ordered_traffic = Traffic(RaggedLayout(layout.lengths, layout.index_in_sequence), messages)
    ordered_guess = replace(guess.sort_rows(), converged=guess.converged)
    return _restore_row_order(
        attack.refine_with_gradient(ordered_traffic, gradient_message, ordered_guess), guess.order
    )


@dataclass(frozen=True)
class _ActivationAttack:
    knowledge: Knowledge
    settings: StandardSettings
    get_match_score: Callable[[Knowledge], MatchScore]

    def recover_tokens(self, layout: RaggedLayout, activation: Tensor) -> Guess:
        """The result is cached, as the joint channel starts from the forward channel's guess."""
        tensors = {"lengths": layout.lengths, "positions": layout.positions, "activation": activation}
        digest = hashlib.sha256(save({name: tensor.contiguous() for name, tensor in tensors.items()})).hexdigest()
        guesses = self.knowledge.cache.setdefault("standard guesses", {})
        if (key := (digest, self.settings, self.get_match_score)) not in guesses:
            if self.get_match_score is get_context_index:
                guesses[key] = read_activations(layout, activation, self.knowledge, self._read_open_rows)
            else:
                guesses[key] = self._read_open_rows(
                    layout, activation, DefensePipeline(self.knowledge.defenses).shuffles_rows
                )
        return guesses[key]

    def refine_with_gradient(self, traffic: Traffic, message: Message, guess: Guess) -> Guess:
        """Search the gradients of the sequences in which the activations leave a token uncertain."""
        layout, settings = traffic.layout, self.settings.gradient
        is_uncertain = (guess.confidence < settings.min_final_confidence) & (layout.index_in_sequence > 0)
        sequence_mask = layout.sequence.bincount(is_uncertain.float()) > 0
        if not sequence_mask.any():
            return guess
        subset_layout, row_indices = layout.select_sequences(sequence_mask)
        messages = {name: rows[row_indices] for name, rows in traffic.messages.items()}
        subset = Traffic(subset_layout, messages)
        match_score = self.get_match_score(self.knowledge)
        activation_guess = Guess(guess.tokens[row_indices], guess.confidence[row_indices])
        prior = ActivationPrior(activation_guess, match_score.project_rows(messages["activation"]), match_score.keys)
        refined = GradientSearch(subset, message, self.knowledge, self.settings, prior).run()
        merged = replace_rows(guess, row_indices, refined.tokens, refined.confidence)
        return replace(merged, converged=guess.converged and refined.converged)

    def _read_open_rows(self, layout: RaggedLayout, activation: Tensor, is_shuffled: bool) -> Guess:
        stages = zip(self.knowledge.defenses, DefensePipeline(self.knowledge.defenses).stages, strict=True)
        knowledge = self.knowledge.with_defenses([spec for spec, stage in stages if not stage.properties.is_secret_key])
        if not is_shuffled:
            return self._search_unless_noise(layout, activation, knowledge)
        layout = RaggedLayout(layout.lengths, layout.index_in_sequence)
        order = find_row_order(layout, activation, knowledge)
        return _restore_row_order(self._search_adaptively(layout, activation[order], knowledge), order)

    def _search_unless_noise(self, layout: RaggedLayout, activation: Tensor, knowledge: Knowledge) -> Guess:
        """Give up on the sequences that look like pure noise, if they are the majority and a trial reads nothing."""
        settings = self.settings.adaptation
        if self.get_match_score is not get_context_index or len(activation) < settings.min_skipped_row_count:
            return self._search_adaptively(layout, activation, knowledge)
        noise_mask = find_pure_noise(layout, activation, knowledge, settings)
        if noise_mask.float().mean() <= 0.5:
            return self._search_adaptively(layout, activation, knowledge)
        noise_lengths = layout.lengths * noise_mask
        trial_mask = noise_mask & (noise_lengths.cumsum(0) - noise_lengths < settings.trial_row_count)
        trial_layout, rows = layout.select_sequences(trial_mask)
        trial = self._search_adaptively(trial_layout, activation[rows], knowledge)
        if trial.confidence.mean() > settings.max_trial_confidence:
            return self._search_adaptively(layout, activation, knowledge)
        # The trial's tokens are as arbitrary as those that a search of the other rows would give.
        guess = Guess(trial.tokens[layout.rows % len(rows)], trial.confidence.new_zeros(len(activation)))
        guess = replace_rows(guess, rows, trial.tokens, trial.confidence)
        if noise_mask.all():
            return guess
        # The other sequences did not get the same defenses.
        other_layout, rows = layout.select_sequences(~noise_mask)
        other = self._search_adaptively(other_layout, activation[rows], knowledge.with_defenses([]))
        return replace_rows(guess, rows, other.tokens, other.confidence)

    def _search_adaptively(self, layout: RaggedLayout, activation: Tensor, knowledge: Knowledge) -> Guess:
        settings = self.settings.adaptation
        stages = DefensePipeline(knowledge.defenses).get_stages("activation")
        pool_size = next(filter(None, (stage.properties.mixing_pool_size for stage in stages)), None)
        if pool_size and len(layout.lengths) > 1:
            initial_guess = self._create_search(layout, activation, knowledge).run(allows_tuning=False)
            predicted = knowledge.scorer.forward(layout, initial_guess.tokens)
            whitening = get_context_index(knowledge).whitening
            activation = unmix_rows(layout, activation, predicted, whitening, pool_size, settings)
        if not knowledge.defenses:
            sigma = estimate_noise(activation[layout.index_in_sequence > 0], knowledge, settings)
            knowledge = knowledge.with_defenses([f"noise:sigma={sigma}"] if sigma else [])
        search = self._create_search(layout, activation, knowledge)
        return self._search_clean_sequences(search, search.run())

    def _search_clean_sequences(self, search: ActivationSearch, guess: Guess) -> Guess:
        """Search again, as undefended traffic, the sequences that match far better than a noisy majority.

        A search adapts to the median row, so it would stop early on a step that was sent without its defense.
        """
        layout, state = search.layout, search.state
        if state.first_mask.all() or not state.is_noisy:
            return guess
        mean_errors = layout.sequence.bincount(state.error) / (layout.lengths - 1)
        sequence_mask = mean_errors < state.median_error / 2
        if not sequence_mask.any():
            return guess
        clean_layout, row_indices = layout.select_sequences(sequence_mask)
        clean_search = self._create_search(
            clean_layout, state.activation[row_indices], search.knowledge.with_defenses([])
        )
        clean_guess = clean_search.run()
        if clean_search.state.is_noisy:
            return guess
        is_better = clean_guess.confidence >= guess.confidence[row_indices]
        rows = row_indices[is_better]
        return replace_rows(guess, rows, clean_guess.tokens[is_better], clean_guess.confidence[is_better])

    def _create_search(self, layout: RaggedLayout, activation: Tensor, knowledge: Knowledge) -> ActivationSearch:
        return ActivationSearch(layout, activation, knowledge, self.get_match_score(knowledge), self.settings)


def _restore_row_order(guess: Guess, order: Tensor) -> Guess:
    """Turn a guess in the order of the text into one for each observed row."""
    inverse_order = order.argsort()
    return replace(guess, tokens=guess.tokens[inverse_order], confidence=guess.confidence[inverse_order], order=order)


def replace_rows(guess: Guess, rows: Tensor, token_ids: Tensor, confidence: Tensor) -> Guess:
    """Return `guess` with other tokens and confidences at `rows`. All three tensors are `[count]`."""
    tokens = guess.tokens.index_put((rows,), token_ids)
    return replace(guess, tokens=tokens, confidence=guess.confidence.index_put((rows,), confidence))
