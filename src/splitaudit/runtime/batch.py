"""The padded token sequences of one step."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from splitaudit.capture.format import Step
from splitaudit.common.wire import IGNORED_LABEL
from splitaudit.corpus.documents import Document


@dataclass(frozen=True)
class Batch:
    """Padded sequences. `input_ids`, `mask`, `labels` and the optional masks are `[batch_size, length]`."""

    input_ids: Tensor
    mask: Tensor
    labels: Tensor
    # Truth with one number a sequence, by its key in a capture.
    tags: Step = field(default_factory=dict)
    template: Tensor | None = None
    # In inference, the rows of the recorded answers. The truth then labels these, and not the rows of the loss.
    answer_mask: Tensor | None = None

    @classmethod
    def from_documents(cls, documents: Sequence[Document], device: torch.device, side: str = "right") -> "Batch":
        """Pad `documents` on `side`, which is "right" for training and "left" for generation."""
        rows = [torch.tensor(document.tokens) for document in documents]
        ids = pad_sequence(rows, batch_first=True, padding_value=IGNORED_LABEL, padding_side=side).to(device)
        mask = ids != IGNORED_LABEL

        def build_suffix_mask(starts: list[int | None]) -> Tensor:
            return mask & (mask.cumsum(1) > torch.tensor(starts, device=device)[:, None])

        tag_values = {
            "properties": [document.attribute_label for document in documents],
            "document_ids": [document.document_id for document in documents],
        }
        if any(document.window_index for document in documents):
            tag_values["window_indices"] = [document.window_index for document in documents]
        tags = {key: torch.tensor(values) for key, values in tag_values.items() if None not in values}
        template = None
        if any(document.template for document in documents):
            template_masks = [
                torch.tensor([index in item.template for index in range(len(item.tokens))]) for item in documents
            ]
            template = pad_sequence(template_masks, batch_first=True, padding_side=side).to(device)
        labels = ids.where(build_suffix_mask([document.prompt_length for document in documents]), IGNORED_LABEL)
        answer_starts = [document.answer_start for document in documents]
        answer_mask = None if None in answer_starts else build_suffix_mask(answer_starts)
        return cls(ids.clamp_min(0), mask, labels, tags, template, answer_mask)

    @property
    def targets(self) -> Tensor:
        """`[batch_size, length]`, the label that each row predicts."""
        return pad(self.labels[:, 1:], (0, 1), value=IGNORED_LABEL)

    @property
    def template_mask(self) -> Tensor:
        return torch.zeros_like(self.mask) if self.template is None else self.template

    @property
    def label_mask(self) -> Tensor:
        """`[batch_size, length]`, the rows that the truth labels."""
        return self.labels != IGNORED_LABEL if self.answer_mask is None else self.answer_mask

    def append_answers(self, token_ids: Tensor, mask: Tensor) -> "Batch":
        """Return these prompts followed by generated `[batch_size, answer_length]` tokens, which alone have labels."""
        width = self.mask.shape[1]
        return Batch(
            torch.cat([self.input_ids, token_ids], 1),
            torch.cat([self.mask, mask], 1),
            pad(token_ids.where(mask, IGNORED_LABEL), (width, 0), value=IGNORED_LABEL),
            self.tags,
            None if self.template is None else pad(self.template, (0, mask.shape[1])),
        )
