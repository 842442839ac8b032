"""Assemble the fields of one record into documents: plain text, a prompt with an answer, or chats."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from splitaudit.corpus.chats import find_turns, parse_chat, parse_system_prompt
from splitaudit.corpus.column_names import (
    ALTERNATIVE_NAMES,
    ANSWER_NAMES,
    BODY_NAMES,
    PROMPT_NAMES,
    SYSTEM_NAMES,
    TEXT_NAMES,
    TOOL_NAMES,
    describe_column,
    describe_columns,
    is_common_name,
)
from splitaudit.corpus.fields import (
    RecordError,
    RepeatedValues,
    encode_json,
    is_missing,
    is_prose,
    iter_leaves,
    normalize_fields,
    parse_literal,
)
from splitaudit.corpus.text import Message, Text

SEPARATOR = "\n\n"
# A column with no conventional name can be a record's only text if it averages this many characters of words.
MIN_MEAN_LENGTH = 25

Fields = dict[str, Any]


def convert_to_fields(record: Any) -> Fields:
    """Return a record's fields. A bare string or chat has the name "".

    Raises:
        RecordError: `record` is a number or a boolean.
    """
    if record is None or isinstance(record, str | list):
        return {"": record}
    if not isinstance(record, dict):
        raise RecordError('is not an object. Write one on each line, such as {"text": "..."}.')
    pairs: list[tuple[Any, Any]] = []
    for key, value in record.items():
        if isinstance(value, str) and value.startswith(("[", "{")):
            value = _parse_cell(str(key).strip().casefold(), value)
        # API logs and batch files nest the request.
        is_request = isinstance(value, dict) and len(value) > 1 and isinstance(value.get("messages"), list)
        pairs += value.items() if is_request else [(key, value)]
    return normalize_fields(pairs)


def _parse_cell(name: str, cell: str) -> Any:
    """Parse a request, a history or a system prompt's parts that a table stores as a string."""
    is_system = name in SYSTEM_NAMES and re.search(r"""["']text["']:""", cell)
    is_request = name != "text" and cell[0] == "{" and re.search(r"""["']messages["']: ?\[""", cell)
    parsed = parse_literal(cell) if is_system or is_request or name == "history" else None
    return cell if parsed is None else parsed


class Layout:
    """Decides which columns hold text.

    Args:
        sample: The first records of the data.
        column: The lower-case name that `--column` gives.
        label_columns: Columns that describe the text, and are not added to it.
    """

    def __init__(self, sample: Iterable[Fields], column: str | None, label_columns: Collection[str]) -> None:
        self._column, self._label_columns = column, label_columns
        values_by_name = defaultdict(list)
        self._names: set[str] = set()
        for fields in sample:
            self._names.update(fields)
            for name, value in fields.items():
                if isinstance(value, str) and value:
                    values_by_name[name].append(value)
        self._prose_columns = {name for name, values in values_by_name.items() if any(map(is_prose, values))}
        long_columns = {
            name
            for name, values in values_by_name.items()
            if sum(len(value) for value in values if " " in value or not value.isascii())
            >= MIN_MEAN_LENGTH * len(values)
        }
        self._main_columns = long_columns & self._prose_columns or long_columns

    def build_texts(self, fields: Fields) -> list[Text]:
        """Return at least one document, which is empty if the record is.

        Raises:
            RecordError: No field is the text, or a field that holds text cannot be read.
        """
        selected = self._select_fields(fields)
        chats = _parse_chats(selected)
        others = {name: value for name, value in selected.items() if name not in chats}
        metadata = {name: value for name, value in fields.items() if name not in chats}
        system_values = [others.pop(name) for name in [*others] if name in SYSTEM_NAMES and name != self._column]
        system = SEPARATOR.join(filter(None, map(parse_system_prompt, system_values)))
        if not chats:
            return self._build_plain_texts(others, system, metadata)
        rendered = _get_string(others, "text") if "text" in others else ""
        others.pop("text", None)
        texts = self._build_chats(chats, others, system, metadata)
        if not rendered.strip():
            return texts
        # Beside a chat, `text` is usually the same chat with a template applied.
        remaining = [text for text in texts if not all(part.strip() in rendered for part in text.iter_parts())]
        return [Text(rendered, fields=metadata, column="text"), *remaining]

    def _select_fields(self, fields: Fields) -> Fields:
        if self._column is None:
            return fields
        if self._column in fields:
            is_chat = find_turns(fields[self._column]) is not None
            names = {self._column, *(SYSTEM_NAMES | TOOL_NAMES if is_chat else ())}
            return {name: value for name, value in fields.items() if name in names}
        if [*fields] == [""] or not fields:
            return fields
        raise RecordError(
            f"has no field {self._column!r}. Name the text's field with --column: {describe_columns(fields)}."
        )

    def _build_plain_texts(self, fields: Fields, system: str, metadata: Fields) -> list[Text]:
        is_dialog = (
            "text" not in fields
            and len(fields) > 1
            and (BODY_NAMES.isdisjoint(fields) or not PROMPT_NAMES.isdisjoint(fields))
        )
        answer_names = [name for name in fields if name in ANSWER_NAMES or name in ALTERNATIVE_NAMES]
        if is_dialog and answer_names:
            prompt, answers, names = self._split_dialog(fields)
            if not names.difference(answer_names) and ALTERNATIVE_NAMES.isdisjoint(fields) and not system:
                raise _build_ambiguity_error(metadata)
            # TRL joins these two as they are.
            is_verbatim = "prompt" in fields and "completion" in fields
            pairs = [(prompt, answer) if is_verbatim else _join_prompt(prompt, answer) for answer in answers or [""]]
        else:
            if not (main_names := self._find_main_names(fields)) and any(iter_leaves(fields)):
                raise _build_ambiguity_error(metadata)
            parts = {name: _get_string(fields, name) for name in main_names}
            parts = self._add_other_text(parts, fields)
            pairs, names = [("", _join_parts(parts.values()))], {*parts}
            system = "" if system in pairs[0][1] else system
        ordered_names = [name for name in fields if name in names]
        is_shown = all(name == self._column or is_common_name(name) for name in ordered_names)
        column = " + ".join(ordered_names) if is_shown and ordered_names else None
        prefix = system + SEPARATOR if system else ""
        return [Text(body, prefix + prompt, (), metadata, column, system) for prompt, body in pairs]

    def _find_main_names(self, fields: Fields) -> list[str]:
        if len(fields) == 1 and (self._column or "" in fields or self._names - SYSTEM_NAMES == {*fields}):
            return [*fields]
        if "text" in fields:
            return ["text"]
        return (
            [name for name in fields if name in BODY_NAMES]
            or [name for name in fields if name in self._main_columns]
            or [name for name in fields if name in ("prompt", "instruction", "question")]
            or [name for name in fields if len(fields) == 1 and (name in TEXT_NAMES or is_prose(fields[name]))]
        )

    def _add_other_text(self, parts: dict[str, str], fields: Fields, included: str = "") -> dict[str, str]:
        """Extend `parts` with the text of the other fields, in column order, unless `parts` or `included` has it."""
        if len(parts) == len(fields):
            return parts
        included = _join_parts([included, *parts.values()])
        extended = {}
        for name, value in fields.items():
            if name in parts:
                extended[name] = parts[name]
            elif name not in self._label_columns:
                is_text = name in TEXT_NAMES or name in self._prose_columns
                other_text = "\n".join(str(leaf) for leaf in iter_leaves(value) if is_text or is_prose(leaf))
                if other_text.strip() not in included:
                    extended[name] = other_text
        return extended

    def _split_dialog(self, fields: Fields, included: str = "") -> tuple[str, list[str], set[str]]:
        """Return the prompt, the answer of each document, and the names of the columns that they come from."""
        answer = _join_parts(_flatten_value(value) for name, value in fields.items() if name in ANSWER_NAMES)
        alternatives = [_flatten_value(value) for name, value in fields.items() if name in ALTERNATIVE_NAMES]
        answers = [*filter(str.strip, alternatives)]
        if answer and answer not in answers:
            answers.insert(0, answer)
        answer_names = fields.keys() & (ANSWER_NAMES | ALTERNATIVE_NAMES)
        others = {name: fields[name] for name in sorted(fields, key="instruction".__ne__) if name not in answer_names}
        parts = {
            name: _flatten_value(value)
            for name, value in others.items()
            if name in self._main_columns - {*self._label_columns}
            or (name in PROMPT_NAMES and (name in TEXT_NAMES or "assistant" in fields))
        }
        parts = {name: part for name, part in parts.items() if not part or part.strip() not in included}
        parts = self._add_other_text(parts, others, _join_parts([included, *answers]))
        return _join_parts(parts.values()), answers, {*parts, *answer_names}

    def _build_chats(
        self, chats: dict[str, list[Message]], fields: Fields, system: str, metadata: Fields
    ) -> list[Text]:
        tools = [tool for name in [*fields] if name in TOOL_NAMES for tool in _parse_tools(fields.pop(name))]
        context, endings = _split_chats(chats)
        included = "\n".join(turn.content for chat in chats.values() for turn in chat if turn.role != "assistant")
        prompt, answers, _ = self._split_dialog(fields, included)
        last_contents = {chat[-1].content for chat in chats.values()}
        endings += [[Message("assistant", answer)] for answer in answers if answer not in last_contents]
        texts = []
        for ending in endings or [[]]:
            # An alternative is either a continuation of the context, or a whole chat that repeats it.
            messages = ending if ending[: len(context)] == context else context + ending
            if prompt:
                messages = _insert_prompt(prompt, messages, is_last=chats.keys() == {"history"})
            if system and not any(message.role == "system" and system in message.content for message in messages):
                messages = [Message("system", system), *messages]
            texts.append(Text("", "", tuple(messages), metadata, tools=encode_json(tools) if tools else ""))
        return texts


def _build_ambiguity_error(fields: Fields) -> RecordError:
    return RecordError(
        f"has no field that is plainly the text. Name the one that holds it with --column: {describe_columns(fields)}."
    )


def _parse_chats(fields: Fields) -> dict[str, list[Message]]:
    chats = {}
    for name, value in fields.items():
        if isinstance(value, RepeatedValues):
            continue
        turns = find_turns(value)
        if turns is None and isinstance(value, list) and value:
            if name == "history" and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
                roles = ("user", "assistant")
                turns = [{"role": role, "content": pair[index]} for pair in value for index, role in enumerate(roles)]
            elif name in BODY_NAMES or len(fields) == 1:
                turns = value
        if turns:
            chats[name] = parse_chat(turns)
    return chats


def _split_chats(chats: dict[str, list[Message]]) -> tuple[list[Message], list[list[Message]]]:
    """Return the messages that all documents of a record start with, and the messages that end each."""
    endings = [chat for name, chat in chats.items() if name in ALTERNATIVE_NAMES or name in ANSWER_NAMES]
    context = [message for name, chat in chats.items() if name in PROMPT_NAMES or name == "history" for message in chat]
    named = ALTERNATIVE_NAMES | ANSWER_NAMES | PROMPT_NAMES | {"history"}
    others = [chat for name, chat in chats.items() if name not in named and chat not in endings]
    if len(others) != 1:
        return context, endings + others
    return others[0] if others[0][: len(context)] == context else context + others[0], endings


def _insert_prompt(prompt: str, messages: list[Message], is_last: bool) -> list[Message]:
    """Add `prompt` before the final answer if `is_last`, and otherwise at the start of the first user message."""
    if is_last:
        index = len(messages) - len(messages) % 2
    else:
        index = next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))
    if index < len(messages) and messages[index].role == "user":
        merged = messages[index]._replace(content=prompt + SEPARATOR + messages[index].content)
        return [*messages[:index], merged, *messages[index + 1 :]]
    return [*messages[:index], Message("user", prompt), *messages[index:]]


def _parse_tools(value: Any) -> list[Any]:
    if isinstance(value, str) and (parsed := parse_literal(value)) is not None:
        value = parsed
    return [] if is_missing(value) else value if isinstance(value, list) else [value]


def _join_parts(parts: Iterable[str]) -> str:
    return SEPARATOR.join(filter(None, parts))


def _join_prompt(prompt: str, answer: str) -> tuple[str, str]:
    if not answer or not prompt:
        return "", prompt or answer
    return prompt if prompt[-1].isspace() or answer[0].isspace() else prompt + SEPARATOR, answer


def _flatten_value(value: Any) -> str:
    return value if isinstance(value, str) else "\n".join(map(str, iter_leaves(value)))


def _get_string(fields: Fields, name: str) -> str:
    value = fields[name]
    if isinstance(value, RepeatedValues):
        raise RecordError(f"has two columns with the name of {describe_column(name)} that holds the text. Rename one.")
    if is_missing(value):
        return ""
    if not isinstance(value, str):
        raise RecordError(f"has a value of type {type(value).__name__} in {describe_column(name)}. Give a string.")
    return value
