"""Draw distinct documents from a corpus in seeded order, and partition them into training and held-out sets."""

import math
import random
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice, zip_longest
from typing import Literal

import numpy as np
from transformers import PreTrainedTokenizerBase as Tokenizer

from splitaudit.common.errors import InputError
from splitaudit.corpus.documents import DatasetSplit, DatasetStatistics, Document
from splitaudit.corpus.reading import Text, get_column_values
from splitaudit.corpus.scanning import CorpusScan
from splitaudit.corpus.spans import decode_token_pieces, find_spans
from splitaudit.corpus.tokenization import tokenize_text

# For each declared secret, this many documents that contain it are drawn first.
DOCUMENTS_PER_SECRET = 4
# Under `--length`, at most this many documents are tokenized to find those that keep a secret.
MAX_SECRET_CANDIDATES = 1024
# The tests on whole documents need about this many, so a sample may exceed its token budget by this factor.
MIN_DOCUMENT_COUNT = 20
MAX_BUDGET_FACTOR = 4
# The length of a packed block, without `--length`.
DEFAULT_BLOCK_LENGTH = 32


@dataclass(frozen=True)
class SampleSize:
    """A sample ends at `count` items, or earlier once it has `token_budget` tokens."""

    count: int
    token_budget: float = math.inf

    def is_reached(self, count: int, token_count: int) -> bool:
        factor = 1 if count >= MIN_DOCUMENT_COUNT else MAX_BUDGET_FACTOR
        return count >= self.count or token_count >= factor * self.token_budget


@dataclass
class SequenceFormat:
    """How a record becomes sequences. `length` and `short` are the options of those names."""

    window_length: int
    length: int | None = None
    short: Literal["keep", "skip", "pack"] = "keep"
    # In inference, the tokens generated for each prompt. None in training.
    answer_tokens: int | None = None
    # An audit skips a document with no token to score. Training uses it.
    skips_templates: bool = True

    def __post_init__(self) -> None:
        if self.short == "pack" and not self.length:
            self.length = DEFAULT_BLOCK_LENGTH


@dataclass(frozen=True)
class _DrawnDocument:
    windows: list[Document]
    truncated_tokens: int = 0
    truncated_secrets: Counter[str] = field(default_factory=Counter)


@dataclass
class Partitioner:
    """`property_column` is the column that `--property` names."""

    texts: Sequence[Text]
    tokenizer: Tokenizer
    scan: CorpusScan
    sequence_format: SequenceFormat
    seed: int
    property_column: str | None = None

    def draw_partition(self, held_out: SampleSize, training: SampleSize, held_out_fraction: float) -> DatasetSplit:
        """Draw both sets, from opposite ends of the seeded order, so that each is unchanged when the other grows.

        Args:
            held_out: Counted in documents.
            training: Counted in sequences, so a document counts once for each of its windows.
            held_out_fraction: The largest fraction of the corpus that is held out.

        Raises:
            InputError: No document is usable.
        """
        sequence_format = self.sequence_format
        statistics = DatasetStatistics(
            available=len(self.texts),
            length=sequence_format.length,
            empty=len(self.texts) - len(self._draw_order),
            skipped_files=getattr(self.texts, "skipped_file_count", 0),
            packed=sequence_format.short == "pack",
            column=self.texts[self._draw_order[0]].column,
        )
        pending = deque(self._draw_order)
        seen: set[tuple[int, ...]] = set()
        needs_labels = training.count > 0
        front = self._draw_usable_documents(pending, pending.popleft, seen, statistics, needs_labels)
        back = self._draw_usable_documents(pending, pending.pop, seen, statistics, needs_labels)
        drawn = _take_sample(front, held_out, counts_windows=False)
        if not drawn:
            raise self._make_no_evidence_error(statistics)
        requested_count = len(drawn)
        drawn += islice(front, math.ceil(requested_count / held_out_fraction) - requested_count)
        is_exhausted = not pending and not statistics.packed
        statistics.held_out = max(1, min(requested_count, int(held_out_fraction * len(drawn))))
        is_exhausted |= statistics.held_out < requested_count or not held_out.is_reached(*_count_sample(drawn))
        evaluated = drawn[: statistics.held_out]
        surplus = drawn[statistics.held_out :]
        trained = _take_sample(chain(back, front, reversed(surplus)), training, counts_windows=True)
        self._update_statistics([*evaluated, *trained], statistics)
        # A single document has to serve as both.
        trained = trained or evaluated[: training.count]
        statistics.training = len(trained)
        text_indices = sorted(set(self._draw_order).difference(pending))
        return DatasetSplit(_list_windows(trained), _list_windows(evaluated), statistics, text_indices, is_exhausted)

    def prepare_windows(self, text_index: int) -> list[Document]:
        """Return the sequences in which one text is sent. Packed blocks are taken to start with the text."""
        document = self._tokenize_record(text_index)
        if self.sequence_format.short == "pack" and self.sequence_format.length:
            return document.split_windows(self.sequence_format.length)
        return self._prepare_document(document).windows

    @cached_property
    def _draw_order(self) -> list[int]:
        """The indices of the non-empty texts, shuffled by record. Some with each declared secret come first."""
        record_ids = np.array(
            [self._get_record_id(text, index) if text else -1 for index, text in enumerate(self.texts)]
        )
        indices = np.flatnonzero(record_ids >= 0)
        unique_ids, record_indices = np.unique(record_ids[indices], return_inverse=True)
        permutation = random.Random(self.seed).sample(range(len(unique_ids)), len(unique_ids))
        ranks = np.argsort(permutation)[record_indices]
        shuffled = indices[ranks.argsort(kind="stable")].tolist()
        by_secret = (
            islice(self._find_secret_documents(name, shuffled), DOCUMENTS_PER_SECRET)
            for name in self.scan.secret_counts
        )
        promoted = (index for index in chain(*zip_longest(*by_secret)) if index is not None)
        promoted_records = (np.flatnonzero(record_ids == record_ids[index]).tolist() for index in promoted)
        return list(dict.fromkeys(chain(*promoted_records, shuffled)))

    def _get_record_id(self, text: Text, index: int) -> int:
        """The texts of one record share an id, which differs from every text's index."""
        return index if text.record_index is None else len(self.texts) + text.record_index

    def _find_secret_documents(self, name: str, indices: list[int]) -> Iterator[int]:
        counts = self.scan.secret_counts[name]
        for index in islice((index for index in indices if counts[index]), MAX_SECRET_CANDIDATES):
            if self._prepare_document(self._tokenize_record(index)).truncated_secrets[name] < counts[index]:
                yield index

    @cached_property
    def _class_indices(self) -> list[int] | None:
        if not self.property_column:
            return None
        values = [value.casefold() for value in get_column_values(self.texts, self.property_column, "--property")]
        classes = sorted({values[index] for index, text in enumerate(self.texts) if text})
        if len(classes) < 2:
            raise InputError(
                f"The column {self.property_column!r} has one value throughout. Give --property one that varies."
            )
        class_indices = {value: index for index, value in enumerate(classes)}
        return [class_indices.get(value, -1) for value in values]

    def _draw_usable_documents(
        self,
        pending: deque[int],
        pop_index: Callable[[], int],
        seen: set[tuple[int, ...]],
        statistics: DatasetStatistics,
        needs_labels: bool,
    ) -> Iterator[_DrawnDocument]:
        """Yield documents until `pending` is empty, and count those that are skipped in `statistics`."""
        sequence_format = self.sequence_format

        def read_records() -> Iterator[Document]:
            while pending:
                yield self._tokenize_record(pop_index())

        min_length = sequence_format.length if sequence_format.short == "skip" else None
        documents = read_records()
        if sequence_format.length and statistics.packed:
            documents = _pack_blocks(documents, sequence_format.length)
        for original in documents:
            drawn = self._prepare_document(original)
            token_count = len(original.tokens) - drawn.truncated_tokens
            template_count = sum(len(window.template) for window in drawn.windows)
            if sequence_format.skips_templates and 0 < token_count == template_count:
                statistics.only_template += 1
            elif original.tokens in seen:
                statistics.repeats += 1
            elif not token_count or (needs_labels and not any(window.label_count for window in drawn.windows)):
                statistics.unlabelled += 1
            elif min_length and len(self._list_counted_indices(original)) < min_length:
                statistics.too_short += 1
            else:
                seen.add(original.tokens)
                yield drawn

    def _tokenize_record(self, index: int) -> Document:
        sequence_format = self.sequence_format
        text = self.texts[index]
        if sequence_format.short == "pack" and (self.property_column or text.prompt or text.messages):
            raise InputError("Packed blocks keep no prompts, chats or --property. Leave out --short pack.")
        tokenized = tokenize_text(
            text,
            self.tokenizer,
            for_inference=sequence_format.answer_tokens is not None and sequence_format.short != "pack",
            shared_system_prompts=self.scan.shared_system_prompts,
        )
        return Document(
            tokenized.token_ids,
            tokenized.prompt_length,
            attribute_label=self._class_indices[index] if self._class_indices else None,
            template=tokenized.template_indices,
            document_id=self._get_record_id(text, index),
            text_index=index,
            # With no answer tokens, the whole document is the prompt.
            answer_start=tokenized.answer_start if sequence_format.answer_tokens else None,
        )

    def _list_counted_indices(self, document: Document) -> Sequence[int]:
        """The tokens that count toward `length`. A chat template that was added to plain text does not."""
        indices = range(len(document.tokens))
        if document.template and not self.texts[document.text_index].messages:
            return [index for index in indices if index not in document.template]
        return indices

    def _prepare_document(self, original: Document) -> _DrawnDocument:
        """Truncate to `length`, mark the answer, and split into windows."""
        sequence_format = self.sequence_format
        document = original
        removed_indices: set[int] = set()
        if sequence_format.length:
            removed_indices.update(self._list_counted_indices(original)[sequence_format.length :])
        truncated_secrets: Counter[str] = Counter()
        if removed_indices:
            remaining_indices = [index for index in range(len(original.tokens)) if index not in removed_indices]
            document = original.select_tokens(remaining_indices)
            if patterns := self.scan.build_secret_patterns([original.text_index]):
                pieces = enumerate(decode_token_pieces(original.tokens, self.tokenizer))
                scored_pieces = ["\n" if index in original.template else piece for index, piece in pieces]
                spans = find_spans(scored_pieces, patterns)
                for name in patterns:
                    truncated_secrets.update(name for span in spans[name] if not removed_indices.isdisjoint(span))
        if sequence_format.answer_tokens is not None:
            answer_start = len(document.tokens) if document.answer_start is None else document.answer_start
            generates_answer = sequence_format.answer_tokens > 0 and answer_start == len(document.tokens)
            document = replace(document, answer_start=answer_start, generates_answer=generates_answer)
        windows = document.split_windows(sequence_format.window_length)
        return _DrawnDocument(windows, len(removed_indices), truncated_secrets)

    def _update_statistics(self, sample: list[_DrawnDocument], statistics: DatasetStatistics) -> None:
        statistics.tokens = _count_sample(sample)[1]
        statistics.cut_short = sum(drawn.truncated_tokens > 0 for drawn in sample)
        statistics.truncated_tokens = sum(drawn.truncated_tokens for drawn in sample)
        if statistics.cut_short:
            names = self.scan.secret_counts
            statistics.truncated_secrets = {
                name: sum(drawn.truncated_secrets[name] for drawn in sample) for name in names
            }
        statistics.windowed = sum(len(drawn.windows) > 1 for drawn in sample)
        statistics.window_length = self.sequence_format.window_length if statistics.windowed else None

    def _make_no_evidence_error(self, statistics: DatasetStatistics) -> InputError:
        length = self.sequence_format.length
        if statistics.too_short or statistics.packed:
            return InputError(f"No evidence: no document has {length} tokens. Lower --length, or leave out --short.")
        missing = "outside the chat template and the shared system prompt" if statistics.only_template else "to predict"
        if length:
            return InputError(
                f"No evidence: no document has a token {missing} within its first {length}. "
                "Leave out --length, or give longer documents."
            )
        return InputError(f"No evidence: no document has a token {missing}. Give longer documents.")


def _take_sample(documents: Iterator[_DrawnDocument], size: SampleSize, counts_windows: bool) -> list[_DrawnDocument]:
    sample: list[_DrawnDocument] = []
    count = 0
    token_count = 0
    while not size.is_reached(count, token_count) and (drawn := next(documents, None)):
        sample.append(drawn)
        count += len(drawn.windows) if counts_windows else 1
        token_count += sum(len(window.tokens) for window in drawn.windows)
    return sample


def _count_sample(sample: list[_DrawnDocument]) -> tuple[int, int]:
    """Return the numbers of documents and of tokens."""
    return len(sample), sum(len(window.tokens) for window in _list_windows(sample))


def _list_windows(sample: Iterable[_DrawnDocument]) -> list[Document]:
    return [window for drawn in sample for window in drawn.windows]


def _pack_blocks(documents: Iterator[Document], length: int) -> Iterator[Document]:
    tokens = ((token, document) for document in documents for token in document.tokens)
    while len(block := [*islice(tokens, length)]) == length:
        yield Document(tuple(token for token, _ in block), document_id=block[0][1].document_id)
