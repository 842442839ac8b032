"""Read the data that `--data` names into a sequence of documents."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from splitaudit.common.errors import InputError
from splitaudit.corpus.column_names import describe_columns
from splitaudit.corpus.fields import RecordError, is_missing
from splitaudit.corpus.formats import RecordReader
from splitaudit.corpus.layouts import Fields, Layout, convert_to_fields
from splitaudit.corpus.lines import MAX_CHARACTERS, Record
from splitaudit.corpus.storage import TextStore
from splitaudit.corpus.text import Text

__all__ = ["Text", "get_column_values", "iter_column", "read_texts"]

# The columns are classified on the first records, up to either limit.
SAMPLE_RECORDS = 1000
SAMPLE_CHARACTERS = 2**24


def read_texts(path: Path, column: str | None = None, extra_columns: Collection[str] | None = None) -> TextStore:
    """Read every document, including the empty ones so that they can be counted.

    Args:
        column: The only column to read as text.
        extra_columns: The columns that `--secret` and `--property` name. They are not added to the text, and
            of a Parquet file only they and the text are read. None keeps every column that they could name.

    Raises:
        InputError: The data cannot be read, or has no text.
    """
    column = column.strip().casefold() if column else None
    label_columns = None if extra_columns is None else {name.strip().casefold() for name in extra_columns}
    reader = RecordReader(column, label_columns)
    texts = TextStore(_build_texts(reader.read_records(path), column, label_columns or ()))
    texts.skipped_file_count = reader.skipped_file_count
    if not any(texts):
        skipped = " Hidden files, READMEs and licenses are not read." * bool(reader.skipped_file_count)
        raise InputError(f"{path} holds no text.{skipped} Give a file with one document on each line.")
    return texts


def iter_column(texts: Sequence[Text], column: str, option: str) -> Iterator[tuple[Text, Any]]:
    """Yield each text with its value in `column`, which the user named in `option`.

    Raises:
        InputError: No text has that column.
    """
    key = column.strip().casefold()
    if not any(key in text.fields for text in texts):
        names = {name for text in texts[:SAMPLE_RECORDS] for name in text.fields if name}
        raise InputError(f"The data has no column {column!r} for {option}. Its columns: {describe_columns(names)}.")
    return ((text, text.fields.get(key)) for text in texts)


def get_column_values(texts: Sequence[Text], column: str, option: str) -> list[str]:
    """Return each text's value in `column` as a string, which is empty if the value is missing."""
    return ["" if is_missing(value) else str(value).strip() for _, value in iter_column(texts, column, option)]


def _build_texts(records: Iterable[Record], column: str | None, label_columns: Collection[str]) -> Iterator[Text]:
    records, location = iter(records), ""
    try:
        sample: list[tuple[str, Fields]] = []
        character_count = 0
        for location, record in records:
            sample.append((location, convert_to_fields(record)))
            character_count += len(str(record))
            if len(sample) == SAMPLE_RECORDS or character_count > SAMPLE_CHARACTERS:
                break
        if column and sample and all([*fields] == [""] for _, fields in sample):
            location = sample[0][0]
            raise RecordError("has no columns. Leave out --column, or name the file *.csv if it is a table.")
        layout = Layout((fields for _, fields in sample), column, label_columns)
        for record_index, (location, record) in enumerate(chain(sample, records)):  # noqa: B007
            texts = layout.build_texts(convert_to_fields(record))
            for text in texts:
                if max(map(len, text.iter_parts()), default=0) > MAX_CHARACTERS:
                    raise RecordError(f"is over {MAX_CHARACTERS:,} characters long. Split it into documents.")
                yield replace(text, record_index=record_index) if len(texts) > 1 else text
    except RecordError as error:
        raise InputError(f"{location} {error}") from None
    except RecursionError:
        raise InputError(f"{location} is nested too deeply. Flatten it.") from None
