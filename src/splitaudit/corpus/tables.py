"""Stream the rows of CSV and TSV files, and find their delimiter and header."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from splitaudit.common.errors import InputError
from splitaudit.corpus.column_names import BODY_NAMES, is_common_name
from splitaudit.corpus.fields import normalize_fields
from splitaudit.corpus.lines import MAX_CHARACTERS, Record, read_lines

# The delimiter and the header are inferred from this many lines.
HEAD_LINES = 200

_VALUE = re.compile(r"[\d\W]+|.*(?:\w@\w|://|\d{3}|[.!]$).*")


def read_table_records(path: Path, column: str | None) -> Iterator[Record]:
    """Yield each row under the header as a dict. `column` is the lower-case name that `--column` gives.

    Raises:
        InputError: The header is missing, or a row is malformed.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    head_lines = [*islice(read_lines(path), HEAD_LINES)]
    delimiters = "\t,;|" if path.suffix.lower() in (".tsv", ".tab") else ",;\t|"
    try:
        delimiter = max(delimiters, key=lambda candidate: _find_header(_split_lines(head_lines, candidate), column)[0])
    except csv.Error:
        raise InputError(f"{path} has a field of over {MAX_CHARACTERS:,} characters. Close its quote.") from None
    rows = _read_rows(path, delimiter, _infer_tab_quoting(path) if delimiter == "\t" else csv.QUOTE_MINIMAL)
    rows = ((line_number, cells) for line_number, row in rows if (cells := _trim_cells(row)) and not _is_fence(cells))
    if not (head := [*islice(rows, HEAD_LINES)]):
        return
    head_rows = [cells for _, cells in head]
    header_index = _find_header(head_rows, column)[1]
    header = head_rows[header_index]
    if not _is_header(head_rows, header_index, column):
        raise InputError(
            f"{path} seems to be a table with no header. Add one, or name the text's column with --column. "
            "If it is not a table, save it as JSON Lines."
        )
    for line_number, cells in chain(head[header_index + 1 :], rows):
        location = f"Line {line_number} of {path}"
        if len(cells) > len(header):
            raise InputError(
                f"{location} has more fields than the header. Put quotes around a text with {delimiter!r}."
            )
        if cells != header:
            yield location, normalize_fields(zip_longest(header, cells, fillvalue=""))


def is_table(lines: list[str], column: str | None) -> bool:
    """Return whether the first `lines` of a file with no table suffix are evidently delimited rows."""
    if column and lines and lines[0].strip().casefold() == column:
        return True
    for delimiter in ",;\t|":
        rows = [cells for cells in csv.reader(lines, delimiter=delimiter) if any(map(str.strip, cells))]
        if len(rows) < 2:
            continue
        header_index = _find_header(rows, column)[1]
        header, body = rows[header_index], rows[header_index + 1 :]
        # The last row may be cut off by the end of `lines`.
        regular_count = sum(len(cells) == len(header) for cells in body[:-1]) + 1
        if len(_trim_cells(header)) < 2 or not body or len(body[0]) < 2 or header_index > min(len(body), 5):
            continue
        if delimiter == "|" and not header[0].strip():
            # A Markdown table is part of a document.
            continue
        name_count = sum(is_common_name(name := cell.strip().casefold()) or name == column for cell in header)
        has_names = not any(map(_is_value, header))
        if has_names and name_count >= 2 and 2 * regular_count > len(body):
            return True
        if regular_count < len(body):
            continue
        # In prose, a space follows a comma, and the text before the first comma has several words.
        is_compact = not any(cells[1].startswith(" ") for cells in (header, *body) if len(cells) > 1)
        has_keys = all(cells[0].strip() and (delimiter == "\t" or " " not in cells[0]) for cells in rows)
        if is_compact and ((has_names and name_count) or (len(body) >= 2 and (has_names or has_keys))):
            return True
    return False


def _split_lines(lines: list[str], delimiter: str) -> list[list[str]]:
    return [cells for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True) if _trim_cells(cells)]


def _read_rows(path: Path, delimiter: str, quoting: Any) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(read_lines(path), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise InputError(f"Line {reader.line_num} of {path} has a stray quote ({error}). Write it twice.") from None


def _infer_tab_quoting(path: Path) -> int:
    """Spreadsheets quote the fields of a tab-separated file. Most programs do not, and their quotes are text."""
    try:
        quoted_row_count = sum(1 for _ in _read_rows(path, "\t", csv.QUOTE_MINIMAL))
    except InputError:
        return csv.QUOTE_NONE
    tab_counts = Counter(line.count("\t") if line.strip("\n") else None for line in read_lines(path))
    distinct_counts = tab_counts.keys() - {None}
    if quoted_row_count < tab_counts.total() and len(distinct_counts) == 1 and distinct_counts != {0}:
        raise InputError(f"A quote in {path} may be text, or may join lines into one field. Save it as CSV.")
    return csv.QUOTE_MINIMAL


def _find_header(rows: list[list[str]], column: str | None) -> tuple[tuple[bool, float], int]:
    """Return a score of how well the non-empty `rows` fit a table, and the header's index.

    Title rows above the header fill fewer cells.
    """
    widths = [len(_trim_cells(cells)) for cells in rows]
    width, count = max(Counter(widths).items(), key=lambda item: item[::-1], default=(0, 0))
    fit = count / len(widths) if width > 1 else 0.0
    filled_counts = [sum(bool(cell.strip()) for cell in cells) for cells in rows]
    first_full = next((index for index, size in enumerate(widths) if size >= width <= filled_counts[index] + 1), 0)
    # A later row that has a column's name is the header only if no row above could be. Otherwise it is data.
    header_index, header_width = None, 0
    for index, cells in enumerate(rows[: first_full + 4]):
        is_widest = widths[index] > max(widths[:index], default=0)
        has_only_names = all(is_common_name(name) or name == column for name in _get_names(cells))
        is_after_title = header_index is None and has_only_names and widths[index] > 1 and widths[index] >= width
        if widths[index] > header_width and (
            (is_widest and _has_text_name(cells, column))
            or (is_after_title and (_has_text_name(cells, column) or filled_counts[index] > 1))
        ):
            header_index, header_width = index, widths[index]
    if header_index is None and width == 1:
        names = [column] if column else ["text"]
        header_index = next((index for index, cells in enumerate(rows[:4]) if _get_names(cells) == names), None)
    return (header_index is not None, fit), first_full if header_index is None else header_index


def _is_header(rows: list[list[str]], index: int, column: str | None) -> bool:
    names = _get_names(rows[index])
    if column in names:
        return True
    value_count, name_count = sum(map(_is_value, rows[index])), sum(map(is_common_name, names))
    if _has_text_name(rows[index], None):
        # In a row such as `17,text,Hello there`, the name is a value that recurs below.
        cells_below = {(position, cell) for cells in rows[index + 1 :] for position, cell in enumerate(cells)}
        return not value_count or not any(
            cell.casefold() in BODY_NAMES and (position, cell) in cells_below
            for position, cell in enumerate(rows[index])
        )
    if name_count > max(value_count, 1):
        return True
    if value_count or (index and 2 * name_count < len(names)):
        return False
    # Unusual names are a header only if some column's cells all have another shape.
    return name_count == len(names) or any(
        all(_get_shape(cells[position]) != _get_shape(name) for cells in rows[index + 1 :] if position < len(cells))
        for position, name in enumerate(rows[index])
    )


def _get_shape(cell: str) -> tuple[bool, bool, bool]:
    return " " in cell or len(cell.encode()) > 40, any(map(str.isdigit, cell)), any(map(str.isalpha, cell))


def _is_value(cell: str) -> bool:
    return len(cell.split()) > 3 or len(cell.encode()) > 40 or bool(_VALUE.fullmatch(cell.strip()))


def _get_names(cells: list[str]) -> list[str]:
    return [name for cell in cells if (name := cell.strip().casefold())]


def _has_text_name(cells: list[str], column: str | None) -> bool:
    return any(name == column if column else name in BODY_NAMES for name in _get_names(cells))


def _is_fence(cells: list[str]) -> bool:
    return len(cells) == 1 and cells[0] in ("```", "```csv", "```tsv")


def _trim_cells(cells: list[str]) -> list[str]:
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return cells[:width]
