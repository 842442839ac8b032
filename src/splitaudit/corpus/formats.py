"""Choose the reader for a file, a directory or a hub dataset."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from pathlib import Path

from splitaudit.common.errors import InputError
from splitaudit.common.extras import require_extra
from splitaudit.corpus.chats import find_turns
from splitaudit.corpus.column_names import TEXT_NAMES
from splitaudit.corpus.fields import parse_literal
from splitaudit.corpus.json_records import read_json_records
from splitaudit.corpus.lines import MAX_CHARACTERS, Record, check_size, open_text, read_lines
from splitaudit.corpus.tables import HEAD_LINES, is_table, read_table_records

HUB_PREFIX = "hub:"
HUB_RECORDS = 100_000
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", ".log", ".eml", ".html", "")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
RECORD_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet")
UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".gz", ".zip", ".pdf", ".docx", ".xml", ".yaml", ".yml", ".toml")
# Files with these stems describe a directory.
METADATA_STEMS = ("readme", "license", "dataset_info", "dataset_infos")
# The format is inferred from this many characters.
HEAD_CHARACTERS = 2**16

_OBJECT_START = re.compile(r"""[\s\[]*\{\s*(?:"[^"\n]*"|'[^'\n]*')\s*:""")
_STRING_LIST_START = re.compile(r'\s*\[\s*"(?:[^"\\\n]|\\.)*+"\s*(?:,\s*"|\]\s*\Z)')
_MARKUP_START = re.compile(r"\s*<\?xml(?![\s\S]*<html)|(?:---\n)?- +(?:text|messages|role|prompt): .*\n(?:  |- )\w+:")


class RecordReader:
    """Reads records of any format. The arguments are those of `read_texts`, in lower case."""

    def __init__(self, column: str | None, extra_columns: Collection[str] | None) -> None:
        self._column, self._extra_columns = column, extra_columns
        self.skipped_file_count = 0

    def read_records(self, path: Path) -> Iterator[Record]:
        """Yield every record under `path`.

        Raises:
            InputError: `path` is missing, unreadable, too large or malformed.
        """
        try:
            if str(path).startswith(HUB_PREFIX):
                yield from _read_hub_records(path.as_posix())
            elif path.is_dir():
                yield from self._read_directory(path)
            elif path.is_file():
                yield from self._read_file(path, _read_line_records)
            else:
                raise InputError(f"There is no data file {path}. Give text, JSON, CSV, TSV, Parquet or a directory.")
        except OSError as error:
            raise InputError(f"Cannot read {error.filename or path}: {error.strerror}. Make it readable.") from None

    def _read_file(self, path: Path, read_prose: Callable[[Path], Iterator[Record]]) -> Iterator[Record]:
        check_size(path, path.stat().st_size)
        suffix = path.suffix.lower()
        with path.open("rb") as binary_file:
            # Parquet's magic number is followed by a Thrift field header.
            is_parquet = binary_file.read(5) == b"PAR1\x15"
        if is_parquet or suffix == ".parquet":
            from splitaudit.corpus.parquet_records import read_parquet_records

            return read_parquet_records(path, self._column, self._extra_columns)
        head = "" if suffix in UNSUPPORTED_SUFFIXES else _read_head(path)
        if suffix in UNSUPPORTED_SUFFIXES or _MARKUP_START.match(head):
            raise InputError(f"{path} has an unsupported format. Save it as text, JSON Lines, CSV, TSV or Parquet.")
        if suffix in JSON_SUFFIXES or _OBJECT_START.match(head) or _STRING_LIST_START.match(head):
            return read_json_records(path)
        if suffix in TABLE_SUFFIXES or is_table([line + "\n" for line in head.split("\n")[:HEAD_LINES]], self._column):
            return read_table_records(path, self._column)
        return read_prose(path)

    def _read_directory(self, directory: Path) -> Iterator[Record]:
        """Each text file is one document. Files of records are the shards of one table."""
        paths = []
        for path in _list_files(directory):
            is_hidden = any(part.startswith(".") for part in path.relative_to(directory).parts)
            if is_hidden or path.stem.lower() in METADATA_STEMS:
                self.skipped_file_count += 1
            elif path.is_file():
                paths.append(path)
            else:
                raise InputError(
                    f"{path} is a broken link or a special file. Repair it, or move it out of {directory}."
                )
        has_records = any(path.suffix.lower() in RECORD_SUFFIXES for path in paths)
        for path in paths:
            if path.suffix.lower() not in (RECORD_SUFFIXES if has_records else TEXT_SUFFIXES):
                raise InputError(
                    f"{path} is not a {'table like the other files' if has_records else 'text file'}. "
                    "Give a directory of text files alone or of tables alone, or one file."
                )
        check_size(directory, sum(path.stat().st_size for path in paths))
        for path in paths:
            yield from self._read_file(path, _read_whole_file)


def _list_files(directory: Path) -> list[Path]:
    """List everything but directories, recursively. Links are followed, and each directory is visited once."""

    def raise_error(error: OSError) -> None:
        raise error

    paths, visited = [], set()
    for parent, directory_names, file_names in os.walk(directory, onerror=raise_error, followlinks=True):
        if (resolved := Path(parent).resolve()) in visited:
            directory_names.clear()
            continue
        visited.add(resolved)
        # A directory that has both a visible and a hidden name is read under the visible one.
        directory_names.sort(key=lambda name: (name.startswith("."), name))
        paths += [Path(parent, name) for name in file_names]
    return sorted(paths)


def _read_head(path: Path) -> str:
    with open_text(path) as file:
        return file.read(HEAD_CHARACTERS)


def _read_whole_file(path: Path) -> Iterator[Record]:
    check_size(path, path.stat().st_size, 4 * MAX_CHARACTERS)
    yield str(path), "".join(read_lines(path)).strip()


def _read_line_records(path: Path) -> Iterator[Record]:
    path_name = str(path)
    for line_number, line in enumerate(map(str.strip, read_lines(path)), 1):
        if not line:
            continue
        location = f"Line {line_number} of {path_name}"
        if line[0] in '{["' and _is_record(line.rstrip(",")):
            raise InputError(f"{location} is a JSON record among lines of text. Save the whole file as JSON Lines.")
        yield location, line


def _is_record(line: str) -> bool:
    """Return whether `line` is a chat, an object with a text field, or that field's line in an indented object."""
    source = f"{{{line}}}" if line.startswith('"') else line
    value = parse_literal(source) if _OBJECT_START.match(source) else None
    if isinstance(value, dict):
        return not TEXT_NAMES.isdisjoint(key.casefold() for key in value)
    return isinstance(value, list) and find_turns(value) is not None


def _read_hub_records(spec: str) -> Iterator[Record]:
    """`spec` is `hub:NAME`, `hub:NAME:SPLIT` or `hub:NAME:CONFIG:SPLIT`."""
    require_extra("datasets", "A hub dataset")
    from datasets import load_dataset

    name, *rest = spec.removeprefix(HUB_PREFIX).split(":")
    try:
        records = load_dataset(name, *rest[:-1][:1], split=rest[-1] if rest else "train", streaming=True)
        yield from ((f"Row {number} of {spec}", row) for number, row in enumerate(islice(records, HUB_RECORDS), 1))
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        # The library's message may quote the data.
        raise InputError(
            f"Cannot read {spec} ({type(error).__name__}). Check the connection, and write hub:NAME[:CONFIG][:SPLIT]."
        ) from None
