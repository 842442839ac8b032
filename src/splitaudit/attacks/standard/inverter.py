"""Undo a defense that was trained on the activations, by a map fitted on public text that was sent through it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from splitaudit.attacks.base import Knowledge, create_attacker_generator
from splitaudit.attacks.linear import compute_second_moment, convert_to_float64, fit_near_identity, normalize_rows
from splitaudit.attacks.standard.precompute import get_first_rows, get_public_sequences
from splitaudit.common.randomness import fork_seeded_rng
from splitaudit.defenses.base import DefenseContext
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.defenses.spec import DefenseStage
from splitaudit.models.candidate_forward import RaggedLayout

FIRST_ROWS_PER_DIMENSION = 6
# A direction that keeps less than about this fraction of its signal is not scaled back up.
MIN_GAIN = 0.1


@dataclass(frozen=True)
class AffineInverse:
    """Maps defended rows to the directions of the clean ones.

    Attributes:
        matrix: `[hidden_size, hidden_size]`.
        offset: `[hidden_size]`.
        error_factor: `[hidden_size, hidden_size]`, a square root of the covariance of the map's errors.
    """

    matrix: Tensor
    offset: Tensor
    error_factor: Tensor

    def restore_rows(self, rows: Tensor) -> Tensor:
        return (normalize_rows(rows) @ self.matrix + self.offset) * rows.float().norm(dim=-1, keepdim=True)


@dataclass(frozen=True, repr=False, eq=False)
class Inverter:
    """A first row is an attention sink, so it has a map of its own.

    The search calibrates on `apply`, as on a defense: it stands for the error that `restore_rows` leaves.
    """

    first: AffineInverse
    later: AffineInverse

    def __deepcopy__(self, memo: dict) -> "Inverter":
        """A pipeline copies its defenses, and this one is large and immutable."""
        return self

    def restore_rows(self, layout: RaggedLayout, activation: Tensor) -> Tensor:
        """Map the `[row_count, hidden_size]` `activation` to an estimate of the undefended one."""
        restored = self.later.restore_rows(activation)
        restored[layout.starts] = self.first.restore_rows(activation[layout.starts])
        return restored

    def apply(self, rows: Tensor, context: DefenseContext) -> Tensor:
        """Frames of one row are first rows. In any others, the search uses only the later rows."""
        inverse = self.first if rows.shape[1] == 1 else self.later
        return rows + context.secret.normal_like(rows) @ inverse.error_factor * rows.norm(dim=-1, keepdim=True)


def get_inverter(knowledge: Knowledge) -> Inverter | None:
    """Return None if no declared defense needs one, or if `keeps_rows_in_order` is false."""
    if "inverter" not in knowledge.cache:
        stages = DefensePipeline(knowledge.defenses).get_stages("activation")
        is_needed = any(stage.module is not None for stage in stages) and keeps_rows_in_order(stages)
        with fork_seeded_rng("inverter"):
            knowledge.cache["inverter"] = _train_inverter(knowledge) if is_needed else None
    return knowledge.cache["inverter"]


def keeps_rows_in_order(stages: list[DefenseStage]) -> bool:
    """Return whether a map of single rows can undo `stages`: they have no key, and neither add nor mix rows."""
    return not any(stage.has_secret_key or stage.properties.mixing_pool_size for stage in stages)


def _train_inverter(knowledge: Knowledge) -> Inverter | None:
    pipeline, generator = knowledge.build_pipeline(), create_attacker_generator()

    def defend_rows(token_ids: Tensor, rows: Tensor) -> Tensor:
        context = DefenseContext.from_mask(torch.ones_like(token_ids), generator, token_ids)
        return pipeline.compute_server_view("activation", rows.float(), context)

    token_ids, clean = get_public_sequences(knowledge)
    if torch.equal(defended := defend_rows(token_ids, clean), clean.float()):
        return None
    table = get_first_rows(knowledge)
    first_ids = torch.randint(len(table), (FIRST_ROWS_PER_DIMENSION * table.shape[1], 1)).to(table.device)
    first = _fit_inverse(table[first_ids[:, 0]], defend_rows(first_ids, table[first_ids])[:, 0])
    return Inverter(first, _fit_inverse(clean[:, 1:].flatten(0, 1), defended[:, 1:].flatten(0, 1)))


def _fit_inverse(clean: Tensor, defended: Tensor) -> AffineInverse:
    """Fit the inverse on `[row_count, hidden_size]` pairs of rows."""
    targets, inputs = (convert_to_float64(normalize_rows(rows)) for rows in (clean, defended))
    target_mean, input_mean = targets.mean(0), inputs.mean(0)
    targets, inputs = targets - target_mean, inputs - input_mean
    identity = torch.eye(inputs.shape[1]).to(inputs)
    moment, forward = compute_second_moment(targets), fit_near_identity(targets, inputs)
    scale = torch.linalg.eigvalsh(moment).median().clamp_min(1e-30)
    noise = compute_second_moment(inputs - targets @ forward) + 1e-3 * scale * identity
    # Generalized least squares, with a weak prior for the directions that the defense removes.
    weighted = torch.linalg.solve(noise, forward.T)
    precision = forward @ weighted + MIN_GAIN * torch.linalg.inv(moment + 1e-3 * scale * identity)
    matrix = torch.linalg.solve(precision, weighted.T).T
    eigenvalues, eigenvectors = torch.linalg.eigh(compute_second_moment(inputs @ matrix - targets))
    tensors = matrix, target_mean - input_mean @ matrix, (eigenvectors * eigenvalues.clamp_min(0).sqrt()).T
    return AffineInverse(*(tensor.to(defended) for tensor in tensors))
