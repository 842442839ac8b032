"""Stream the records of JSON Lines, a JSON list in any layout, or lines of Python literals."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from splitaudit.common.errors import InputError
from splitaudit.corpus.chats import is_message
from splitaudit.corpus.column_names import ANSWER_NAMES, BODY_NAMES, CHAT_NAMES, PROMPT_NAMES, SYSTEM_NAMES, TOOL_NAMES
from splitaudit.corpus.fields import is_prose, iter_leaves, parse_literal
from splitaudit.corpus.lines import MAX_CHARACTERS, Record, open_text

CHUNK_CHARACTERS = 2**20

_NEXT_TOKEN = re.compile(r"[^\s,\ufeff]")
_PYTHON_LIST = re.compile(r"\[[\[{\s]*'")
_decode_json = json.JSONDecoder().raw_decode


def read_json_records(path: Path) -> Iterator[Record]:
    """Yield each top-level value, or its items if it is a list of records.

    Raises:
        InputError: The file is not JSON, or a record is over `MAX_CHARACTERS` long.
    """
    with open_text(path) as file:
        stream = _JsonStream(file, path)
        is_first = True
        while character := stream.peek_character():
            location = stream.get_location()
            if character in "#/`":
                stream.skip_comment()
                continue
            if character == "[" and not stream.is_at_python_list():
                yield from _read_list(stream, location, may_be_table=is_first and path.suffix.lower() == ".json")
            else:
                value = stream.read_value()
                is_table = isinstance(value, list) and not any(map(is_message, value))
                records = value if is_table else _unwrap_table(value) if is_first and stream.is_at_end() else None
                if records is None:
                    yield location, value
                else:
                    yield from ((f"Item {number} of {path}", record) for number, record in enumerate(records, 1))
            is_first = False


def _read_list(stream: "_JsonStream", location: str, may_be_table: bool) -> Iterator[Record]:
    """Yield a list of messages as one chat, unless it is a whole `.json` file. Yield any other list's items."""
    start, items = stream.get_offset(), stream.read_items()
    head: list[Record] = []
    for item in items:
        head.append(item)
        if not is_message(head[0][1]) or stream.get_offset() - start > MAX_CHARACTERS:
            break
    else:
        if head and not (may_be_table and stream.is_at_end()):
            yield location, [value for _, value in head]
            return
    yield from chain(head, items)


def _unwrap_table(value: Any) -> list[Any] | None:
    """Return the records of an object that is a whole table, or None if the object is one record."""
    if not isinstance(value, dict) or not value:
        return None
    members = [*value.values()]
    # The orientations of `pandas.DataFrame.to_json`: split, columns and index.
    if isinstance(value.get("columns"), list) and isinstance(rows := value.get("data"), list):
        if all(isinstance(row, list) and len(row) == len(value["columns"]) for row in rows):
            return [dict(zip(map(str, value["columns"]), row, strict=True)) for row in rows]
        return None
    if all(isinstance(member, dict) for member in members):
        if all(key.isdigit() for key in members[0]) and all(member.keys() == members[0].keys() for member in members):
            return [{name: column[key] for name, column in value.items()} for key in members[0]]
        return members if all(key.isdigit() for key in value) else None
    lists = [
        member
        for name, member in value.items()
        if isinstance(member, list) and member and name.casefold() not in SYSTEM_NAMES | TOOL_NAMES
    ]
    names = {name.casefold() for name, member in value.items() if not isinstance(member, list)}
    if not lists or names & (BODY_NAMES | PROMPT_NAMES | ANSWER_NAMES) or any(map(is_message, chain(*lists))):
        return None
    if all(isinstance(item, dict) for item in chain(*lists)):
        # Prose beside the records, such as a description, is one more document.
        other_members = [member for member in members if not any(member is records for records in lists)]
        return [*chain(*lists), *filter(is_prose, iter_leaves(other_members))]
    if len(lists) == len(members) and len({*map(len, lists)}) == 1 and CHAT_NAMES.isdisjoint(value):
        return [dict(zip(value, row, strict=True)) for row in zip(*lists, strict=True)]
    return None


class _JsonStream:
    """Decodes one value at a time from a buffer that holds little more than that value."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, str(path)
        self._buffer = ""
        self._index = self._buffer_offset = 0
        self._line_number = 1

    def get_location(self) -> str:
        return f"Line {self._line_number} of {self._path}"

    def get_offset(self) -> int:
        return self._buffer_offset + self._index

    def peek_character(self) -> str:
        """Skip white space and commas. Return the next character, or "" at the end of the file."""
        while not (match := _NEXT_TOKEN.search(self._buffer, self._index)):
            self._advance_to(len(self._buffer))
            if not self._extend_buffer():
                return ""
        self._advance_to(match.start())
        return match[0]

    def skip_comment(self) -> None:
        """Skip the rest of the line, which is a comment or a Markdown fence."""
        while (line_end := self._buffer.find("\n", self._index)) < 0:
            self._advance_to(len(self._buffer))
            if not self._extend_buffer():
                return
        self._advance_to(line_end)

    def is_at_end(self) -> bool:
        return not self.peek_character()

    def is_at_python_list(self) -> bool:
        if len(self._buffer) - self._index < 16:
            self._extend_buffer()
        return bool(_PYTHON_LIST.match(self._buffer, self._index))

    def read_items(self) -> Iterator[Record]:
        location = self.get_location()
        self._advance_to(self._index + 1)
        item_number = 0
        while (character := self.peek_character()) != "]":
            if not character:
                raise InputError(f"{location} is not JSON: its list does not end. Export the file again.")
            item_number += 1
            yield f"{self.get_location()} (item {item_number})", self.read_value()
        self._advance_to(self._index + 1)

    def read_value(self) -> Any:
        while True:
            line_end = self._buffer.find("\n", self._index) if self._is_at_python_literal() else -1
            if line_end < 0:
                try:
                    value, end = _decode_json(self._buffer, self._index)
                    break
                except (ValueError, RecursionError):
                    if len(self._buffer) - self._index <= MAX_CHARACTERS and self._extend_buffer():
                        continue
                line_end = self._buffer.find("\n", self._index)
            end = len(self._buffer) if line_end < 0 else line_end
            is_within_limit = end - self._index <= MAX_CHARACTERS
            value = parse_literal(self._buffer[self._index : end].rstrip(", ")) if is_within_limit else None
            if not isinstance(value, dict | list):
                raise self._build_error()
            break
        self._advance_to(end)
        return value

    def _is_at_python_literal(self) -> bool:
        return self._buffer.startswith(("{'", "[{'"), self._index)

    def _build_error(self) -> InputError:
        if "\0" in self._buffer:
            return InputError(f"{self._path} holds a NUL. Remove it, or save the file as UTF-8.")
        is_long = len(self._buffer) - self._index > MAX_CHARACTERS
        cause = f", or starts a record of over {MAX_CHARACTERS:,} characters" * is_long
        return InputError(
            f"{self.get_location()} is not JSON{cause}. Write one object on each line, or one list of objects."
        )

    def _advance_to(self, index: int) -> None:
        self._line_number += self._buffer.count("\n", self._index, index)
        self._index = index

    def _extend_buffer(self) -> bool:
        """At least double the unread part, so that a long value is decoded in linear time. False at the end."""
        unread_count = len(self._buffer) - self._index
        chunk = self._file.read(max(CHUNK_CHARACTERS, min(unread_count, MAX_CHARACTERS + 1 - unread_count)))
        if chunk:
            self._buffer_offset += self._index
            self._buffer, self._index = self._buffer[self._index :] + chunk, 0
        return bool(chunk)
