"""Scan a whole corpus: where each declared secret occurs, and which system prompts are shared."""

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from splitaudit.corpus.column_secrets import ColumnMatcher, build_values_pattern
from splitaudit.corpus.spans import Span, find_pattern, find_secrets
from splitaudit.corpus.text import Text

# A system prompt is boilerplate when at least this many documents, and this fraction of all, contain it.
MIN_SHARED_COUNT = 3
MIN_SHARED_FRACTION = 0.05

Finder = Callable[[str], Iterable[Span]]


@dataclass(frozen=True)
class CorpusScan:
    # By secret name, `[document_count]`: the number of occurrences in each document.
    secret_counts: dict[str, np.ndarray]
    # Includes tool definitions. One that contains a declared secret is not in this set, so that the secret is scored.
    shared_system_prompts: frozenset[str]
    _texts: Sequence[Text] = field(repr=False)
    _secrets: Mapping[str, str] = field(repr=False)
    _finders: Mapping[str, Finder] = field(repr=False)

    def find_secrets(self, name: str, string: str) -> list[Span]:
        return find_secrets(self._finders[name], string)

    def build_secret_patterns(self, document_indices: Iterable[int], lists_values: bool = False) -> dict[str, str]:
        """Return, by secret name, a regular expression that matches every occurrence in these documents.

        Args:
            lists_values: Match only the values that occur, also for a secret that was declared by a pattern.
        """
        indices = [*document_indices]
        return {
            name: build_values_pattern(self._collect_values(name, indices)) if lists_values or spec[0] == "@" else spec
            for name, spec in self._secrets.items()
        }

    def _collect_values(self, name: str, document_indices: list[int]) -> set[str]:
        values: set[str] = set()

        def record_matches(string: str) -> list[Span]:
            spans = [*self._finders[name](string)]
            values.update(string[start:end] for start, end in spans)
            return spans

        for index in document_indices:
            if self.secret_counts[name][index]:
                _count_secrets(record_matches, self._texts[index])
        return values


def scan_corpus(texts: Sequence[Text], secrets: Mapping[str, str]) -> CorpusScan:
    """Count the secrets in every part of every text.

    Args:
        secrets: By name, a regular expression or `@COLUMN`.

    Raises:
        InputError: A column does not exist, or its numbers have lost digits.
    """
    finders: dict[str, Finder] = {
        name: ColumnMatcher(texts, spec[1:]).find_values if spec.startswith("@") else partial(find_pattern, spec)
        for name, spec in secrets.items()
    }
    secret_counts = {name: np.zeros(len(texts), dtype=np.int32) for name in secrets}
    # Every document may have its own system prompt, so the prompts are counted by hash.
    prompt_hashes, prompt_documents = array("q"), array("q")
    for index, text in enumerate(texts):
        for name, find in finders.items():
            secret_counts[name][index] = _count_secrets(find, text)
        for prompt in text.get_system_prompts():
            prompt_hashes.append(hash(prompt))
            prompt_documents.append(index)
    hashes, first_indices, counts = np.unique(np.array(prompt_hashes), return_index=True, return_counts=True)
    is_shared = counts >= max(MIN_SHARED_COUNT, MIN_SHARED_FRACTION * len(texts))
    shared_prompts = frozenset(
        prompt
        for prompt_hash, first_index in zip(hashes[is_shared], first_indices[is_shared], strict=True)
        for prompt in texts[prompt_documents[first_index]].get_system_prompts()
        if hash(prompt) == prompt_hash and not any(find_secrets(find, prompt) for find in finders.values())
    )
    return CorpusScan(secret_counts, shared_prompts, texts, dict(secrets), finders)


def _count_secrets(find: Finder, text: Text) -> int:
    count = sum(len(find_secrets(find, part)) for part in text.iter_parts())
    # Without a chat template, a secret may continue from the prompt into the answer.
    return max(count, len(find_secrets(find, text.prompt + text.body))) if text.prompt else count
