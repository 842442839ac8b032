"""Stream the rows of a Parquet file, reading only the columns that are needed."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from pyarrow import parquet, types

from splitaudit.common.errors import InputError
from splitaudit.corpus.column_names import SYSTEM_NAMES, TEXT_NAMES, TOOL_NAMES
from splitaudit.corpus.fields import normalize_fields
from splitaudit.corpus.lines import Record, check_size

BATCH_ROWS = 256
# Without a buffer size, pyarrow reads a whole column chunk at once.
BUFFER_BYTES = 2**20


def read_parquet_records(path: Path, column: str | None, extra_columns: Collection[str] | None) -> Iterator[Record]:
    """Yield each row as a dict. The arguments are those of `read_texts`, in lower case.

    Raises:
        InputError: The file is damaged, or the needed columns are over the size limit.
    """
    try:
        with parquet.ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False) as file:
            schema = file.schema_arrow
            names = [*dict.fromkeys(field.name for field in schema if _is_needed(field, column, extra_columns))]
            check_size(path, _measure_columns(file.metadata, names))
            # The unread columns are listed in error messages.
            unread_fields = [(name, None) for name in schema.names if name not in names]
            row_number = 0
            for batch in file.iter_batches(BATCH_ROWS, columns=names or schema.names[:1], use_threads=False):
                for values in zip(*map(_convert_array, batch.columns), strict=True):
                    row_number += 1
                    pairs = zip(batch.schema.names, values, strict=True)
                    yield f"Row {row_number} of {path}", normalize_fields([*pairs, *unread_fields])
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError, OverflowError) as error:
        # pyarrow's message may quote the data.
        raise InputError(f"{path} is not Parquet, or is damaged ({type(error).__name__}). Write it again.") from None


def _is_needed(field: pyarrow.Field, column: str | None, extra_columns: Collection[str] | None) -> bool:
    name = field.name.strip().casefold()
    if name == column or name in SYSTEM_NAMES or name in TOOL_NAMES or name in (extra_columns or ()):
        return True
    has_strings = _has_strings(field.type)
    if extra_columns is None:
        is_binary = types.is_binary(field.type) or types.is_large_binary(field.type)
        if has_strings or not (is_binary or _is_float_list(field.type)):
            return True
    return column is None and (has_strings or name in TEXT_NAMES)


def _has_strings(data_type: pyarrow.DataType) -> bool:
    if types.is_dictionary(data_type):
        return _has_strings(data_type.value_type)
    if isinstance(data_type, pyarrow.BaseExtensionType):
        return _has_strings(data_type.storage_type)
    if types.is_string(data_type) or types.is_large_string(data_type) or types.is_string_view(data_type):
        return True
    return any(_has_strings(data_type.field(index).type) for index in range(data_type.num_fields))


def _is_float_list(data_type: pyarrow.DataType) -> bool:
    return data_type.num_fields == 1 and types.is_floating(data_type.field(0).type)


def _measure_columns(metadata: parquet.FileMetaData, names: list[str]) -> int:
    """Return the uncompressed size in bytes. A nested column has one chunk for each leaf."""
    prefixes = tuple(f"{name}." for name in names)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (group.column(index) for group in groups for index in range(group.num_columns))
    return sum(chunk.total_uncompressed_size for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes))


def _convert_array(array: pyarrow.Array) -> list[Any]:
    values = array.to_pylist()
    if types.is_float32(array.type):
        # Widening to a Python float would add digits that were never stored. Integers are exact below 2**24.
        return [
            value and (np.format_float_scientific if abs(value) >= 2**24 else str)(np.float32(value))
            for value in values
        ]
    if types.is_binary(array.type) or types.is_large_binary(array.type):
        # Some writers store strings without the UTF-8 annotation.
        return array.cast(pyarrow.large_string()).to_pylist()
    return values
