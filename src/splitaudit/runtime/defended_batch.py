"""A batch after the defenses of text and tokens, and its relation to the user's original text."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase as Tokenizer

from splitaudit.capture.format import Step
from splitaudit.common.wire import IGNORED_LABEL
from splitaudit.corpus.documents import Document
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.runtime.batch import Batch


@dataclass(frozen=True)
class DefendedBatch:
    """The model is given `sent`, and is trained on its labels, as a gradient reveals them.

    Attributes:
        positions: `[batch_size, original_length]`, the column of `sent` aligned with each original token, or -1.
            None unless a defense of text ran: each token then keeps its column.
        restorable_targets: `[batch_size, length]`, the labels of `sent` before any defense of tokens, if the client
            can restore the user's text from them. They then count for the held-out loss.
    """

    original: Batch
    sent: Batch
    positions: Tensor | None = None
    restorable_targets: Tensor | None = None

    @classmethod
    def from_batch(cls, batch: Batch, defenses: DefensePipeline, secret: SecureGenerator, side: str) -> "DefendedBatch":
        """Apply the defenses of text, and then those of tokens. `batch` is padded on `side`."""
        sent, positions = _defend_text(batch, defenses, secret, side) if defenses.get_stages("text") else (batch, None)
        restorable_targets = sent.targets if defenses.restores_text else None
        if defenses.get_stages("tokens"):
            token_ids = defenses.apply_to_tokens(sent.input_ids, sent.mask & ~sent.template_mask, secret)
            sent = replace(sent, input_ids=token_ids, labels=token_ids.where(sent.labels != IGNORED_LABEL, sent.labels))
        return cls(batch, sent, positions, restorable_targets)

    def get_scored_rows(self) -> tuple[Tensor, Tensor]:
        """Return the column of `sent` that predicts each label of the held-out loss, and the labels.

        A token that was deleted is predicted from the last row before it, so that every original label has a loss.

        Returns:
            Two `[batch_size, length]` tensors.
        """
        if self.positions is None or self.restorable_targets is not None:
            targets = self.original.targets if self.restorable_targets is None else self.restorable_targets
            return torch.arange(targets.shape[1], device=targets.device).expand_as(targets), targets
        columns = (pad(self.positions[:, 1:], (0, 1), value=-1) - 1).maximum(self.positions).cummax(1).values
        return columns.clamp_min(0), self.original.targets

    def append_answers(self, token_ids: Tensor, mask: Tensor) -> "DefendedBatch":
        """Like `Batch.append_answers`. The tokens are those before any defense."""
        positions = self.positions
        if positions is not None:
            columns = self.sent.mask.shape[1] + torch.arange(mask.shape[1], device=mask.device)
            positions = torch.cat([positions, columns.where(mask, -1)], 1)
        batches = (batch.append_answers(token_ids, mask) for batch in (self.original, self.sent))
        return DefendedBatch(next(batches), next(batches), positions)

    def build_truth(self, source_indices: Tensor) -> Step:
        """Return the original tokens, in the order of the `[batch_size, row_count]` rows that the server received."""
        original, sent = self.original, self.sent
        token_ids, template, truth = original.input_ids, original.template, dict(original.tags)
        if self.positions is not None:
            is_aligned = self.positions >= 0
            indices = is_aligned.nonzero()[:, 0], self.positions[is_aligned]
            token_ids = sent.input_ids.index_put(indices, original.input_ids[is_aligned])
            # An inserted row is no part of the text.
            template = sent.mask.index_put(indices, original.template_mask[is_aligned])
            columns = (
                original.input_ids.where(original.mask, -1),
                self.positions,
                original.template_mask,
                original.label_mask,
            )
            truth["original_text"] = torch.stack([column.long() for column in columns], -1)
        is_real, indices_in_sent = source_indices >= 0, source_indices.clamp_min(0)
        token_ids = token_ids.gather(1, indices_in_sent)
        labels = token_ids.where(is_real & sent.label_mask.gather(1, indices_in_sent), IGNORED_LABEL)
        if template is not None:
            truth["template_rows"] = template.gather(1, indices_in_sent)
        return truth | {"input_ids": token_ids, "labels": labels, "real_rows": is_real, "row_positions": source_indices}


def align_tokens(original_ids: list[int], sent_ids: list[int]) -> list[int]:
    """Return the index in `sent_ids` of each original token, or -1. The tokens of a changed run pair up in order."""
    indices = [-1] * len(original_ids)
    for _, start, stop, sent_start, sent_stop in SequenceMatcher(None, original_ids, sent_ids, False).get_opcodes():
        count = min(stop - start, sent_stop - sent_start)
        indices[start : start + count] = range(sent_start, sent_start + count)
    return indices


def iter_text_runs(document: Document, tokenizer: Tokenizer) -> Iterator[tuple[bool, str]]:
    """Yield the strings of `document`, each with whether it is public. The defenses of text get the others."""
    rows = _build_token_rows(Batch.from_documents([document], torch.device("cpu")), tokenizer)[0].tolist()
    return ((bool(flags[0]), text) for flags, _, text in _iter_runs(rows, tokenizer))


def _build_token_rows(batch: Batch, tokenizer: Tokenizer) -> Tensor:
    """Return `[batch_size, length, 5]`: each token's id, whether it is public, and three flags of `Batch`."""
    is_public = batch.template_mask | torch.isin(batch.input_ids, batch.input_ids.new_tensor(tokenizer.all_special_ids))
    flags = torch.stack([is_public, batch.template_mask, batch.labels != IGNORED_LABEL, batch.label_mask], -1)
    return torch.cat([batch.input_ids[..., None], flags], -1)


def _iter_runs(rows: list[list[int]], tokenizer: Tokenizer) -> Iterator[tuple[list[int], list[int], str]]:
    """Yield the flags, the ids and the text of each run of tokens with equal flags."""
    for flags, run in groupby(rows, lambda row: row[1:]):
        token_ids = [row[0] for row in run]
        yield flags, token_ids, tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)


def _defend_text(batch: Batch, defenses: DefensePipeline, secret: SecureGenerator, side: str) -> tuple[Batch, Tensor]:
    """Return the batch to send, and `DefendedBatch.positions`."""
    assert defenses.tokenizer
    rows = _build_token_rows(batch, defenses.tokenizer)
    sequences, alignments = zip(
        *(_defend_sequence(row[mask].tolist(), defenses, secret) for row, mask in zip(rows, batch.mask, strict=True)),
        strict=True,
    )
    padded = pad_sequence([rows.new_tensor(sequence) for sequence in sequences], True, -1, side)
    token_ids, mask = padded[..., 0].clamp_min(0), padded[..., 0] >= 0
    _, template, has_label, label_mask = (padded[..., 1:] > 0).unbind(-1)
    positions = torch.full_like(batch.input_ids, -1)
    positions[batch.mask] = rows.new_tensor([index for alignment in alignments for index in alignment])
    positions = (positions + mask.long().argmax(1, keepdim=True)).where(positions >= 0, -1)
    labels = token_ids.where(has_label, IGNORED_LABEL)
    return Batch(token_ids, mask, labels, batch.tags, template, label_mask), positions


def _defend_sequence(
    rows: list[list[int]], defenses: DefensePipeline, secret: SecureGenerator
) -> tuple[list[list[int]], list[int]]:
    """Pass each run of private tokens through the defenses as one string.

    Args:
        rows: One sequence of `_build_token_rows`, without padding.

    Returns:
        The rows to send, and the index among them of each original token, or -1.
    """
    tokenizer = defenses.tokenizer
    assert tokenizer
    sent_rows: list[list[int]] = []
    alignment: list[int] = []
    for flags, token_ids, text in _iter_runs(rows, tokenizer):
        sent_ids = token_ids
        if not flags[0] and (defended_text := defenses.apply_to_text(text, secret)) != text:
            sent_ids = tokenizer(defended_text, add_special_tokens=False, verbose=False).input_ids
        alignment += [index + len(sent_rows) * (index >= 0) for index in align_tokens(token_ids, sent_ids)]
        sent_rows += [[token_id, *flags] for token_id in sent_ids]
    # A frame needs a row.
    return sent_rows or [[tokenizer.eos_token_id or 0, *rows[0][1:]]], alignment
