"""A corpus in memory, as compressed blocks of documents."""

import json
import operator
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import pyarrow

from splitaudit.corpus.text import Message, Text, ToolCall

# A random access decompresses one block, so blocks are small.
BLOCK_BYTES = 2**16

_encode_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str).encode


class TextStore(Sequence[Text]):
    """An immutable sequence that builds each `Text` on access."""

    def __init__(self, texts: Iterable[Text]) -> None:
        # The number of files under a data directory that were not read: hidden files, READMEs and licenses.
        self.skipped_file_count = 0
        # Each block is its compressed rows and their uncompressed size.
        self._blocks: list[tuple[bytes, int]] = []
        self._block_starts = [0]
        rows: list[bytes] = []
        size = 0
        for text in texts:
            rows.append(_serialize_text(text))
            size += len(rows[-1])
            if size >= BLOCK_BYTES:
                self._append_block(rows)
                rows, size = [], 0
        if rows:
            self._append_block(rows)

    def __len__(self) -> int:
        return self._block_starts[-1]

    @overload
    def __getitem__(self, index: int) -> Text: ...

    @overload
    def __getitem__(self, index: slice) -> list[Text]: ...

    def __getitem__(self, index: int | slice) -> Text | list[Text]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        index = range(len(self))[index]
        block_index = bisect_right(self._block_starts, index) - 1
        return _deserialize_text(json.loads(self._read_block(block_index)[index - self._block_starts[block_index]]))

    def __iter__(self) -> Iterator[Text]:
        for block_index in range(len(self._blocks)):
            yield from map(_deserialize_text, json.loads(b"[%b]" % b",".join(self._read_block(block_index))))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and all(map(operator.eq, self, other))

    def _append_block(self, rows: list[bytes]) -> None:
        data = b"\n".join(rows)
        # `asbytes=True` shrinks a worst-case allocation in place, which fragments the heap.
        self._blocks.append((pyarrow.compress(data, codec="zstd").to_pybytes(), len(data)))
        self._block_starts.append(len(self) + len(rows))

    def _read_block(self, block_index: int) -> list[bytes]:
        return pyarrow.decompress(*self._blocks[block_index], codec="zstd", asbytes=True).split(b"\n")


def _serialize_text(text: Text) -> bytes:
    row = [text.body, text.prompt, text.messages, text.fields, text.column, text.system, text.tools, text.record_index]
    # JSON input can spell half of a surrogate pair, which no tokenizer accepts.
    return _encode_json(row).encode(errors="replace")


def _deserialize_text(row: list[Any]) -> Text:
    row[2] = tuple(
        Message(role, content, reasoning, tuple(ToolCall(*call) for call in calls), *identifiers)
        for role, content, reasoning, calls, *identifiers in row[2]
    )
    return Text(*row)
