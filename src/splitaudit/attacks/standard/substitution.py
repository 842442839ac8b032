"""Infer the original tokens from those that were sent, by the probabilities with which a defense replaces them."""

import hashlib
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from splitaudit.attacks.base import Guess, Knowledge, create_attacker_generator
from splitaudit.attacks.cache import Tensors, load_or_compute
from splitaudit.attacks.nearest import compute_topk_indices
from splitaudit.attacks.standard.prior_beam import decode_with_language_prior
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.defenses.spec import DefenseStage
from splitaudit.models.candidate_forward import RaggedLayout

# The replacements that are listed for each token. It is also the number of draws from a defense with no closed form.
REPLACEMENT_COUNT = 64
TOKENS_PER_BATCH = 256
# A stored table is identified by the probabilities of this many tokens.
FINGERPRINT_TOKEN_COUNT = 16
# Draws may have missed any replacement.
UNSEEN_PROBABILITY = 0.01


@dataclass(frozen=True)
class SubstitutionTable:
    """A sparse matrix of each token's likeliest replacements, plus one of rank 1 for all others.

    Attributes:
        replacement_ids: `[vocabulary_size, REPLACEMENT_COUNT]`.
        probabilities: In the same shape.
        tail: `[vocabulary_size]`, the distribution of the replacements that are not listed.
    """

    replacement_ids: Tensor
    probabilities: Tensor
    tail: Tensor

    def propagate_likelihoods(self, likelihoods: Tensor) -> Tensor:
        """Map `[vocabulary_size, count]` likelihoods of the tokens that were sent to those of the original tokens."""
        listed = embedding_bag(self.replacement_ids, likelihoods, per_sample_weights=self.probabilities, mode="sum")
        return listed.addr_((1 - self.probabilities.sum(1)).clamp_min(0), self.tail @ likelihoods)


def infer_original_tokens(layout: RaggedLayout, guess: Guess, knowledge: Knowledge) -> Guess:
    """Replace the sent tokens in `guess` by the likeliest originals. Several channels often give the same guess."""
    tables = _get_tables(knowledge)
    vocabulary_size, order = len(tables[0].tail), layout.rows if guess.order is None else guess.order
    sent_ids = guess.tokens.clamp_max(vocabulary_size - 1)

    def compute_likelihoods(rows: Tensor) -> Tensor:
        confidence = guess.confidence[rows].float().clamp(0.5, 1 - 1e-6)
        likelihoods = ((1 - confidence) / vocabulary_size).repeat(vocabulary_size, 1)
        likelihoods.scatter_(0, sent_ids[rows][None], confidence[None])
        for table in reversed(tables):
            likelihoods = table.propagate_likelihoods(likelihoods)
        return likelihoods.T

    results = knowledge.cache.setdefault("inferred originals", {})
    if (key := (*layout.lengths.tolist(), *order.tolist(), *sent_ids.tolist())) not in results:
        results[key] = decode_with_language_prior(layout, order, compute_likelihoods, sent_ids, knowledge)
    token_ids, confidence = results[key]
    return replace(guess, tokens=token_ids, confidence=confidence * guess.confidence)


def _get_tables(knowledge: Knowledge) -> list[SubstitutionTable]:
    """Return a table for each declared defense of tokens, in order."""
    if "substitution tables" not in knowledge.cache:
        pipeline = knowledge.build_pipeline()
        stages = pipeline.get_stages("tokens")
        knowledge.cache["substitution tables"] = [_build_table(stage, pipeline, knowledge) for stage in stages]
    return knowledge.cache["substitution tables"]


def _build_table(stage: DefenseStage, pipeline: DefensePipeline, knowledge: Knowledge) -> SubstitutionTable:
    token_ids = torch.arange(len(knowledge.tokenizer), device=knowledge.device)
    is_special = torch.isin(token_ids, token_ids.new_tensor(knowledge.tokenizer.all_special_ids))[:, None]
    if hasattr(stage.defense, "compute_probabilities"):
        sample_ids = token_ids[~is_special[:, 0]][:: len(token_ids) // FINGERPRINT_TOKEN_COUNT]
        sample = stage.defense.compute_probabilities(sample_ids).float().cpu().numpy()
        name = f"substitutions of {stage.description} {hashlib.sha256(sample.tobytes()).hexdigest()}"
        tensors = load_or_compute(knowledge, name, partial(_list_replacements, stage, token_ids))
    else:
        pipeline.stages = [stage]
        draws = token_ids[:, None].repeat(1, REPLACEMENT_COUNT)
        generator = create_attacker_generator()
        batches = draws.split(TOKENS_PER_BATCH)
        draws = torch.cat([pipeline.apply_to_tokens(batch, batch >= 0, generator) for batch in batches])
        tensors = {
            "replacement_ids": draws,
            "probabilities": torch.full_like(draws, (1 - UNSEEN_PROBABILITY) / REPLACEMENT_COUNT, dtype=torch.float),
            "tail": normalize(draws.flatten().bincount(minlength=len(draws)) + 1.0, p=1, dim=0),
        }
    # A special token is sent unchanged.
    replacement_ids = tensors["replacement_ids"].where(~is_special, token_ids[:, None])
    probabilities = tensors["probabilities"].where(~is_special, 1 / replacement_ids.shape[1])
    return SubstitutionTable(replacement_ids, probabilities, tensors["tail"])


def _list_replacements(stage: DefenseStage, token_ids: Tensor) -> Tensors:
    replacement_ids, listed = [], []
    tail = torch.zeros_like(token_ids, dtype=torch.float)
    for batch in token_ids.split(TOKENS_PER_BATCH):
        probabilities = stage.defense.compute_probabilities(batch).float().nan_to_num_()  # type: ignore[attr-defined]
        replacement_ids.append(compute_topk_indices(probabilities, min(REPLACEMENT_COUNT, len(token_ids))))
        listed.append(probabilities.gather(1, replacement_ids[-1]))
        tail += probabilities.scatter_(1, replacement_ids[-1], 0).sum(0)
    return {
        "replacement_ids": torch.cat(replacement_ids),
        "probabilities": torch.cat(listed),
        "tail": normalize(tail, p=1, dim=0),
    }
