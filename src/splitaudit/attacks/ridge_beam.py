"""The beam study's attack (arXiv 2610.04128): a ridge probe proposes candidates, and a beam search selects."""

from typing import Literal

import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor
from torch.nn.functional import normalize

from splitaudit.attacks.base import Guess, Knowledge, Traffic
from splitaudit.attacks.linear import normalize_rows
from splitaudit.attacks.loss_signs import estimate_loss_signs
from splitaudit.attacks.nearest import find_nearest_tokens
from splitaudit.attacks.public_text import find_most_frequent_token, get_auxiliary_tokens
from splitaudit.common.randomness import fork_seeded_rng
from splitaudit.defenses.quantize import Quantize
from splitaudit.models.candidate_forward import RaggedLayout

CALIBRATION_DOCUMENT_COUNT = 32


@dataclass(frozen=True)
class RidgeBeam:
    """The beam study's attack: a ridge probe lists `candidates`, and a beam of `width` picks. It gives no confidence.

    `gradient`, `noise` and `bits` are the study's controls, which alter the gradient.

    Attributes:
        candidates: Candidate tokens for each row. With 1, the attack is the probe alone.
        width: The beam width.
        gradient: `other` uses the previous document's gradient, and `random` uses random candidates instead.
        noise: The standard deviation of added noise, as a multiple of the document's RMS.
        bits: Quantize the gradient to this many bits.
    """

    candidates: int = Field(default=32, ge=1, le=4096)
    width: int = Field(default=2, ge=1, le=64)
    gradient: Literal["own", "other", "random"] = "own"
    noise: float = Field(default=0.0, ge=0, allow_inf_nan=False)
    bits: int | None = Field(default=None, ge=2, le=8)

    def __call__(self, traffic: Traffic, knowledge: Knowledge) -> Guess:
        token_ids = self._predict_tokens(traffic, knowledge)
        return Guess(token_ids, torch.zeros(len(token_ids)))

    def _predict_tokens(self, traffic: Traffic, knowledge: Knowledge) -> Tensor:
        layout = traffic.layout
        embeddings = knowledge.embeddings.float()
        keys = normalize(embeddings)
        gradient = traffic.messages.get("activation_grad", traffic.messages.get("response_grad"))
        gradient_ids = None if gradient is None else self._find_gradient_candidates(layout, gradient.float(), keys)
        # Row t - 1 of the gradient identifies token t, so it gives no candidate for a sequence's first row.
        label_mask = layout.index_in_sequence > 0
        if "activation" not in traffic.messages:
            assert gradient_ids is not None
            return torch.where(label_mask, gradient_ids[:, 0], find_most_frequent_token(knowledge))
        observed = traffic.messages["activation"].float()
        candidate_ids = find_nearest_tokens(observed @ _fit_ridge_probe(knowledge, embeddings), keys, self.candidates)
        if self.candidates == 1:
            return candidate_ids[:, 0]
        if gradient_ids is not None:
            merged_ids = _merge_candidates(candidate_ids, gradient_ids)
            candidate_ids = torch.where(label_mask[:, None], merged_ids, candidate_ids)
        return self._run_beam_search(layout, observed, candidate_ids, knowledge)

    def _find_gradient_candidates(self, layout: RaggedLayout, gradient: Tensor, keys: Tensor) -> Tensor:
        """Apply the controls to the `[row_count, width]` gradient, and return `[row_count, candidates // 2]` ids."""
        candidate_count = max(1, self.candidates // 2)
        frames = list(gradient.split(layout.lengths.tolist()))
        with fork_seeded_rng("controls"):
            if self.gradient == "random":
                return torch.randint(len(keys), (len(gradient), candidate_count)).to(keys.device)
            if self.noise:
                frames = [rows + self.noise * rows.square().mean().sqrt() * torch.randn_like(rows) for rows in frames]
        if self.bits:
            quantizer = Quantize(self.bits, "document")
            frames = [torch.mul(*quantizer.compute_codes(rows[None]))[0] for rows in frames]
        if self.gradient == "other":
            previous_frames = [frames[-1], *frames[:-1]]
            frames = [
                previous_rows[torch.arange(len(rows)) % len(previous_rows)]
                for rows, previous_rows in zip(frames, previous_frames, strict=True)
            ]
        queries = -normalize_rows(torch.cat(frames).roll(1, 0))
        signs = estimate_loss_signs(layout, queries, [(layout.index_in_sequence > 0, keys)])
        return find_nearest_tokens(queries * signs, keys, candidate_count)

    def _run_beam_search(
        self, layout: RaggedLayout, observed: Tensor, candidate_ids: Tensor, knowledge: Knowledge
    ) -> Tensor:
        """Select tokens from left to right, minimizing each sequence's squared activation error.

        Args:
            observed: `[row_count, hidden_size]` activations.
            candidate_ids: `[row_count, candidate_count]`.

        Returns:
            `[row_count]`, the token ids of the best beam.
        """
        row_count, candidate_count = candidate_ids.shape
        sequence_count = len(layout.lengths)
        beam_indices = torch.arange(self.width, device=candidate_ids.device)
        beam_layout = RaggedLayout(layout.lengths.repeat(self.width), layout.positions.repeat(self.width))
        beam_offsets = row_count * beam_indices[:, None, None]
        token_ids = candidate_ids[:, 0].repeat(self.width, 1)
        costs = observed.new_full((self.width, sequence_count), torch.inf)
        costs[0] = 0
        for index in range(int(layout.lengths.max())):
            active = (layout.lengths > index).nonzero()[:, 0]
            row_indices = layout.starts[active] + index
            row_candidates = candidate_ids[row_indices]
            query_rows, query_ids = torch.broadcast_tensors(beam_offsets + row_indices[:, None], row_candidates)
            predicted = knowledge.scorer.compute_candidate_activations(
                beam_layout, token_ids.flatten(), query_rows.flatten(), query_ids.flatten()
            )
            errors = (predicted.unflatten(0, query_rows.shape) - observed[row_indices, None]).square().sum(-1)
            best = (costs[:, active, None] + errors).transpose(0, 1).flatten(1).topk(self.width, largest=False)
            costs[:, active] = best.values.T
            parent_beams = beam_indices[:, None].repeat(1, sequence_count)
            parent_beams[:, active] = best.indices.T // candidate_count
            token_ids = token_ids.gather(0, parent_beams[:, layout.sequence])
            token_ids[:, row_indices] = row_candidates.gather(1, best.indices % candidate_count).T
        return token_ids[0]


def _fit_ridge_probe(knowledge: Knowledge, embeddings: Tensor) -> Tensor:
    """Fit the `[hidden_size, embedding_width]` map from activations to input embeddings, on the auxiliary text."""
    token_ids = get_auxiliary_tokens(knowledge)[:CALIBRATION_DOCUMENT_COUNT]
    activations = knowledge.scorer.forward(RaggedLayout.from_tokens(token_ids), token_ids.flatten()).double()
    gram = activations.T @ activations
    gram.diagonal().add_(1e-3 * gram.trace() / len(gram))
    return torch.linalg.solve(gram, activations.T @ embeddings[token_ids.flatten()].double()).float()


def _merge_candidates(probe_ids: Tensor, gradient_ids: Tensor) -> Tensor:
    """Insert `gradient_ids` after the first half of `probe_ids`, drop duplicates, and keep the shape of `probe_ids`."""
    half_count = gradient_ids.shape[1]
    merged_ids = torch.cat([probe_ids[:, :half_count], gradient_ids, probe_ids[:, half_count:]], 1)
    duplicate_mask = (merged_ids[:, :, None] == merged_ids[:, None, :]).tril(-1).any(2)
    return merged_ids.gather(1, duplicate_mask.byte().argsort(stable=True)[:, : probe_ids.shape[1]])


ATTACK = RidgeBeam()
