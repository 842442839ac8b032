"""How a gradient row depends on its label, on average. First rows and later ones each have a map."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from splitaudit.attacks.linear import compute_second_moment, compute_whitening_matrix
from splitaudit.attacks.loss_signs import estimate_loss_signs
from splitaudit.attacks.nearest import find_nearest_tokens
from splitaudit.models.candidate_forward import RaggedLayout


@dataclass(frozen=True)
class GradientMaps:
    """Each field has the map of first rows at index 0, and that of later rows at index 1.

    In the methods, `label_indices` is `[row_count]`: the index of each row's label in its sequence.
    """

    whitening: Tensor
    # Each label's part of a whitened row, as a direction and a norm.
    keys: Tensor
    sizes: Tensor

    def whiten_rows(self, rows: Tensor, label_indices: Tensor) -> Tensor:
        return (rows @ self.whitening[1]).index_put((label_indices == 1,), rows[label_indices == 1] @ self.whitening[0])

    def normalize_gradient(self, layout: RaggedLayout, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Remove the sign and the magnitude of each sequence's loss weight from a `[row_count, width]` gradient.

        Returns:
            The whitened rows, each at the index of its label, which is one after its own, and the
            `[row_count, 1]` signs that were removed.
        """
        gradient = gradient.float().roll(1, 0) * (layout.index_in_sequence > 0)[:, None]
        maxima = gradient.new_zeros(len(layout.lengths))
        maxima.scatter_reduce_(0, layout.sequence, gradient.abs().amax(1), "amax")
        whitened = self.whiten_rows(
            gradient / maxima.where(maxima > 0, 1)[layout.sequence, None], layout.index_in_sequence
        )
        key_tables = zip((layout.index_in_sequence == 1, layout.index_in_sequence > 1), self.keys, strict=True)
        signs = estimate_loss_signs(layout, whitened, key_tables)
        return whitened * signs, signs

    def get_label_directions(self, token_ids: Tensor, label_indices: Tensor) -> Tensor:
        return self.keys[(label_indices != 1).long()[:, None], token_ids].float()

    def get_label_vectors(self, token_ids: Tensor, label_indices: Tensor) -> Tensor:
        return (
            self.get_label_directions(token_ids, label_indices)
            * self.sizes[(label_indices != 1).long()[:, None], token_ids, None]
        )

    def find_candidates(self, whitened: Tensor, label_indices: Tensor, count: int) -> Tensor:
        candidate_ids = label_indices.new_empty(len(label_indices), min(count, self.keys.shape[1]))
        for keys, rows in zip(self.keys, (label_indices == 1, label_indices != 1), strict=True):
            if rows.any():
                candidate_ids[rows] = find_nearest_tokens(normalize(whitened[rows], eps=1e-30), keys, count)
        return candidate_ids


def fit_gradient_maps(parts: list[tuple[Tensor, Tensor, Tensor]], head: Tensor) -> GradientMaps:
    """Fit one map to each of `parts`: clean rows, the same rows after the defenses, and their errors at the head.

    Args:
        head: `[vocabulary_size, hidden_size]`, the output embeddings.
    """
    fitted = []
    for clean, rows, errors in parts:
        # Row norms differ a hundredfold. These weights make each row count equally.
        weight = 1 / clean.norm(dim=-1, keepdim=True).clamp_min(1e-30)
        weight = weight.clamp_max(2 * weight.median())
        rows = rows * (clean.square().sum() / (rows * clean).sum().clamp_min(1e-30))
        clean, rows, errors = clean * weight, rows * weight, errors * weight
        root = compute_whitening_matrix(compute_second_moment(errors))
        mapping = root @ (root.T @ (errors.T @ clean / len(clean)))
        whitening = compute_whitening_matrix(compute_second_moment(rows - errors @ mapping))
        label_vectors = (head.float().mean(0) - head.float()) @ (mapping @ whitening)
        fitted.append((whitening, normalize(label_vectors, eps=1e-30).to(head.dtype), label_vectors.norm(dim=-1)))
    return GradientMaps(*(torch.stack(part) for part in zip(*fitted, strict=True)))
