"""The ground truth of one sequence. Attacks must not import this module, and it must not import torch."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class GroundTruth:
    """The ground truth of one sequence. Each array but `order` is `[row_count]`, aligned with the sequence's frames."""

    tokens: np.ndarray
    # False for decoy rows.
    real_rows: np.ndarray
    # In inference, the labeled rows are the generated answer.
    label_mask: np.ndarray
    # `[real_row_count]`, the indices of the real rows, in the order of the text.
    order: np.ndarray
    document_id: int | None = None
    attribute_label: int | None = None
    # True for the rows that a chat template added. They are real rows, but public.
    template: np.ndarray | None = None
    # Above 0 if the sequence continues the document of the previous sequence.
    window_index: int = 0
    # Where a defense of text changed the tokens: the user's own, and the index in `order` of each one's row, or -1.
    original: "GroundTruth | None" = None
    original_indices: np.ndarray | None = None

    def get_user_tokens(self) -> np.ndarray:
        """Return the user's own tokens, in the order of the text."""
        return (self.original or self).restore_text_order().tokens

    def list_private_indices(self) -> np.ndarray:
        """Return the indices in `order` of the real rows that are no template, with those that a defense inserted."""
        if self.original is None or self.original_indices is None:
            return np.flatnonzero(self.restore_text_order().real_rows)
        return np.setdiff1d(np.flatnonzero(self.real_rows[self.order]), self.original_indices[self.original.template])

    def select_labeled_rows(self, is_labeled: bool) -> "GroundTruth":
        """Return the ground truth in which only the labeled rows are real, or only the others."""
        original = self.original and self.original.select_labeled_rows(is_labeled)
        return replace(self, real_rows=self.real_rows & (self.label_mask == is_labeled), original=original)

    def align_prediction(self, token_ids: np.ndarray) -> tuple["GroundTruth", np.ndarray]:
        """Pair the user's text with `[real_row_count]` predicted tokens. A token that has no row gets -1."""
        if self.original is None or self.original_indices is None:
            return self.restore_text_order(), token_ids
        return self.original.restore_text_order(), np.where(
            self.original_indices >= 0, token_ids[self.original_indices], -1
        )

    def select_rows(self, row_indices: np.ndarray) -> "GroundTruth":
        """Return the ground truth of the consecutive, ascending `row_indices`, with the rows renumbered from 0."""
        first_row = row_indices[0] if len(row_indices) else 0
        return replace(
            self,
            tokens=self.tokens[row_indices],
            real_rows=self.real_rows[row_indices],
            label_mask=self.label_mask[row_indices],
            order=self.order[np.isin(self.order, row_indices)] - first_row,
            template=None if self.template is None else self.template[row_indices],
        )

    def restore_text_order(self) -> "GroundTruth":
        """Return the rows in the order of the text, without decoys. `real_rows` is false for template rows."""
        real_rows = self.real_rows[self.order]
        if self.template is not None:
            real_rows &= ~self.template[self.order]
        return replace(
            self,
            tokens=self.tokens[self.order],
            real_rows=real_rows,
            label_mask=self.label_mask[self.order],
            order=np.arange(len(self.order)),
            template=None,
        )
