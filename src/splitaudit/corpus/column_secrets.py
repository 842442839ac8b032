"""Find the values of a column in text, for `--secret NAME=@COLUMN`."""

import json
import re
import string
import unicodedata
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from splitaudit.common.errors import InputError
from splitaudit.corpus.fields import iter_leaves, parse_literal
from splitaudit.corpus.reading import iter_column
from splitaudit.corpus.spans import Span
from splitaudit.corpus.text import Text

# Values are indexed by this many leading characters.
PREFIX_LENGTH = 4
# A double holds every integer up to this one.
MAX_EXACT_INTEGER = 2**53
# A number in exponent notation with fewer significant digits than this was rounded for display.
MIN_SIGNIFICANT_DIGITS = 13

_MISSING_VALUES = {"", "nan", "NaN", "NAN", "None", "null", "NULL", "<NA>", "NaT", "NA", "N/A", "n/a", "#N/A", "\\N"}
_WORD_CHARACTERS = frozenset(string.ascii_letters + string.digits)
_FLOAT = re.compile(r"-?\d{1,40}(?:\.\d{1,40}(?:[eE][+-]?\d\d?)?|,\d{1,40}[eE]\+\d\d?|,0|[eE]\+\d\d?)", re.ASCII)
_GROUPED_INTEGER = re.compile(r"\d{1,3}(?:,\d{3})+")
_SPREADSHEET_STRING = re.compile(r"""="(.*)"|'(\d+)""")
_MIDNIGHT = re.compile(r"(\d{4}-\d\d-\d\d)[ T]00:00:00(?:\.0+)?(?:Z|\+00:00)?")
_LIST_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[-+.\w<>]++""")
_LEADING_ZEROS = re.compile("0+(?=[0-9])")


class ColumnMatcher:
    """Matches every value of one column, in time that does not depend on the number of values.

    It stores `hash` of each value, so it is valid only in the process that built it.

    Raises:
        InputError: The column does not exist, or its numbers have lost digits.
    """

    def __init__(self, texts: Sequence[Text], column: str) -> None:
        hashes = array("q")
        self._lengths_by_prefix: dict[str, tuple[int, ...]] = {}
        for index, (text, cell) in enumerate(iter_column(texts, column, "--secret")):
            for value in _iter_values(cell):
                spellings = _get_spellings(value)
                if _has_lost_digits(value, spellings, text):
                    raise InputError(
                        f"The column {column!r} of document {index + 1} has lost digits: it was saved as a rounded "
                        "floating-point number. Export the column as text, or give --secret a pattern."
                    )
                for spelling in spellings:
                    hashes.append(hash(spelling))
                    lengths = self._lengths_by_prefix.get(spelling[:PREFIX_LENGTH], ())
                    if len(spelling) not in lengths:
                        self._lengths_by_prefix[spelling[:PREFIX_LENGTH]] = (*lengths, len(spelling))
        self._hashes = array("q", np.unique(np.array(hashes, dtype=np.int64)).tobytes())
        self._prefix_lengths = {len(prefix) for prefix in self._lengths_by_prefix}
        initials = "".join(sorted({"0", *(prefix[0] for prefix in self._lengths_by_prefix)}))
        self._start_pattern = re.compile(f"[{re.escape(initials)}](?<![0-9A-Za-z]{{2}})")

    def find_values(self, text: str) -> Iterator[Span]:
        """Yield the leftmost, longest matches that do not start or end inside a word."""
        end = 0
        for match in self._start_pattern.finditer(text):
            start = match.start()
            if start < end:
                continue
            match_end = self._match_value(text, start)
            # A numeric column loses leading zeros.
            if not match_end and (zeros := _LEADING_ZEROS.match(text, start)):
                match_end = self._match_value(text, zeros.end())
            if match_end:
                yield start, (end := match_end)

    def _match_value(self, text: str, start: int) -> int:
        """Return the end of the longest value that starts at `start`, or 0."""
        longest_end = 0
        for prefix_length in self._prefix_lengths:
            for length in self._lengths_by_prefix.get(text[start : start + prefix_length], ()):
                end = start + length
                if not longest_end < end <= len(text):
                    continue
                if text[end - 1] in _WORD_CHARACTERS and text[end : end + 1] in _WORD_CHARACTERS:
                    continue
                value_hash = hash(text[start:end])
                index = bisect_left(self._hashes, value_hash)
                if index < len(self._hashes) and self._hashes[index] == value_hash:
                    longest_end = end
        return longest_end


def build_values_pattern(values: Iterable[str]) -> str:
    """Return a regular expression for `values`, also as JSON and a tokenizer's normalizer rewrite them."""
    spellings = set()
    for value in values:
        spellings |= {value, unicodedata.normalize("NFC", value), unicodedata.normalize("NFKC", value)}
        spellings |= {json.dumps(value)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1]}
    alternatives = "|".join(map(re.escape, sorted(spellings, key=lambda spelling: (-len(spelling), spelling))))
    boundary = "(?:(?<![0-9A-Za-z])|(?![0-9A-Za-z]))"
    return rf"(?:{boundary}|(?<=\\[nrt]))(?:{alternatives}){boundary}" if spellings else "(?!)"


def _iter_values(cell: Any) -> Iterator[str]:
    """Yield the values in a cell, which may be a list, or a list that was exported as a string."""
    for leaf in iter_leaves(cell):
        value = str(leaf).strip()
        items = _LIST_ITEM.findall(value) if value.startswith("[") and value.endswith("]") else None
        # NumPy writes no commas between items, so `parse_literal` would concatenate them.
        if items is not None and all(
            item[0] in "'\"-" or item[0].isdigit() or item in _MISSING_VALUES for item in items
        ):
            yield from _iter_values([parse_literal(item) if item[0] in "'\"" else item for item in items])
        elif value not in _MISSING_VALUES:
            yield value


def _parse_float(value: str) -> Decimal | None:
    return Decimal(value.replace(",", ".")) if _FLOAT.fullmatch(value) else None


def _get_spellings(value: str) -> set[str]:
    """Return the strings that `value` may have been before a dataframe or a spreadsheet exported it."""
    if (number := _parse_float(value)) is not None:
        positional = f"{number:f}"
        shortest = positional.rstrip("0").removesuffix(".") if "." in positional else positional
        decimal_count = len(shortest.partition(".")[2])
        return {value, shortest, f"{number:.{max(decimal_count, 2)}f}"}
    if _GROUPED_INTEGER.fullmatch(value):
        return {value, value.replace(",", "")}
    if match := _SPREADSHEET_STRING.fullmatch(value) or _MIDNIGHT.fullmatch(value):
        return {value, *filter(None, match.groups())}
    return {value}


def _has_lost_digits(value: str, spellings: set[str], text: Text) -> bool:
    """Return whether `value` is a rounded integer. Its own document settles the cases that the notation leaves open."""
    number = _parse_float(value)
    # Spreadsheets keep 15 digits of a number, and write zeros for the rest.
    is_padded = 15 < len(value) < 40 and value.isascii() and value.isdigit() and not value[15:].strip("0")
    has_exponent = number is not None and "e" in value.lower()
    if not is_padded and (number is None or abs(number) < (10**6 if has_exponent else 10**15)):
        return False
    document = "\n".join(text.iter_parts())
    if any(spelling in document for spelling in spellings):
        return False
    integer = abs(int(Decimal(value) if number is None else number))
    digit_count = len(str(integer))
    stored_count = 15 if number is None else len(number.as_tuple().digits)
    if number is not None and (integer > MAX_EXACT_INTEGER or stored_count < min(digit_count, MIN_SIGNIFICANT_DIGITS)):
        return True
    tolerance = max(10 ** max(digit_count - min(stored_count, 15), 0), 2)
    candidates = re.findall(rf"(?<![0-9])[0-9]{{{digit_count}}}(?![0-9])", document)
    return any(abs(int(candidate) - integer) < tolerance for candidate in candidates)
