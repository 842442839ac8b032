"""Names, numbers and identifiers, as ranges of tokens."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING

from tokenizers.decoders import DecodeStream

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

NAME_RULE = "A name is a run of capitalized words inside a sentence."

_NUMBER = re.compile(r"(?<!\w)[+-]?\d++(?:[.,]\d++)*+(?!\w)%?")
_ASCII_WORD = re.compile(r"(?<!\w)[A-Za-z][A-Za-z0-9_]*+(?!\w)")
_WORD = re.compile(r"\w+(?:['’-]\w+)*")
_SENTENCE_END = re.compile(r"[.!?\n]")
_ESCAPE = re.compile(r"""\\u[dD][89abAB][0-9a-fA-F]{2}\\u[0-9a-fA-F]{4}|\\u[0-9a-fA-F]{4}|\\["'\\/bfnrt]""")
# Tool arguments may be JSON in a JSON string, which a chat template encodes once more.
MAX_ESCAPE_DEPTH = 3

Span = tuple[int, int]


def find_names(text: str) -> Iterator[Span]:
    """Return the character range of each name in `text`, as `NAME_RULE` defines it."""
    name_spans: list[Span] = []
    previous_end = None
    for word in _WORD.finditer(text):
        gap = text[previous_end : word.start()]
        starts_sentence = previous_end is None or _SENTENCE_END.search(gap)
        if word[0][0].isupper() and not starts_sentence and not re.search(r"[\d_]", word[0]):
            if name_spans and name_spans[-1][1] == previous_end and gap == " ":
                name_spans[-1] = (name_spans[-1][0], word.end())
            else:
                name_spans.append(word.span())
        previous_end = word.end()
    return iter(name_spans)


def find_numbers(text: str) -> Iterator[Span]:
    return (match.span() for match in _NUMBER.finditer(text))


def find_identifiers(text: str) -> Iterator[Span]:
    return (word.span() for word in _ASCII_WORD.finditer(text) if not word[0].isalpha())


SPAN_FINDERS: dict[str, Callable[[str], Iterator[Span]]] = {
    "names": find_names,
    "numbers": find_numbers,
    "identifiers": find_identifiers,
}


def decode_token_pieces(tokens: Sequence[int], tokenizer: "Tokenizer") -> list[str]:
    """Return the text that each token completes, which is empty if the token ends inside a character."""
    stream = DecodeStream(skip_special_tokens=False)
    backend = tokenizer.backend_tokenizer
    return [stream.step(backend, token) or "" for token in tokens]


def find_pattern(pattern: str, text: str) -> Iterator[Span]:
    return (match.span() for match in re.finditer(pattern, text) if match.end() > match.start())


def find_secrets(find: Callable[[str], Iterable[Span]], text: str, depth: int = MAX_ESCAPE_DEPTH) -> list[Span]:
    """Return the disjoint ranges of `text` that `find` matches, either as written or with JSON escapes decoded."""
    spans = [*find(text)]
    if not depth or "\\" not in text:
        return spans
    # For each escape: its index in the decoded text, and how many characters decoding has removed after it.
    escape_indices: list[int] = []
    removed_counts = [0]

    def decode_escape(match: re.Match[str]) -> str:
        character = "'" if match[0] == "\\'" else json.loads(f'"{match[0]}"')
        escape_indices.append(match.start() - removed_counts[-1])
        removed_counts.append(removed_counts[-1] + len(match[0]) - len(character))
        return character

    decoded = _ESCAPE.sub(decode_escape, text)
    if not escape_indices:
        return spans
    for span in find_secrets(find, decoded, depth - 1):
        start, end = (index + removed_counts[bisect_left(escape_indices, index)] for index in span)
        spans.append((start, end))
    disjoint: list[Span] = []
    for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
        if not disjoint or start >= disjoint[-1][1]:
            disjoint.append((start, end))
    return disjoint


def find_spans(pieces: Sequence[str], secrets: Mapping[str, str] = {}) -> dict[str, list[range]]:
    """Return, by kind of span, the token indices of each span.

    Args:
        pieces: The text of each token. A line break instead of a template token keeps two messages apart.
        secrets: Regular expressions by secret name.
    """
    text = "".join(pieces)
    piece_ends = list(accumulate(map(len, pieces)))

    def get_token_range(start: int, end: int) -> range:
        first = bisect_right(piece_ends, start)
        while first and not pieces[first - 1]:
            first -= 1
        return range(first, bisect_left(piece_ends, end) + 1)

    spans = {kind: [*find(text)] for kind, find in SPAN_FINDERS.items()}
    spans |= {name: find_secrets(partial(find_pattern, pattern), text) for name, pattern in secrets.items()}
    return {kind: [get_token_range(*span) for span in kind_spans] for kind, kind_spans in spans.items()}
