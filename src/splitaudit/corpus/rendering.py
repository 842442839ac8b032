"""Apply a chat template without losing any of the user's text, and locate that text in the result.

A chat is rendered twice. With a placeholder for each string, the result shows which strings the template keeps,
in which order, and what it writes between them. The strings are then located in the real result.
"""

import json
import re
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase as Tokenizer

from splitaudit.common.errors import InputError, get_first_line
from splitaudit.corpus.fields import encode_json
from splitaudit.corpus.text import STANDARD_ROLES, Message, Text

# Digits pass through every filter of a template, and can stand for a number as well as for a string.
_PLACEHOLDER_PREFIX = "73190465820913"
_PLACEHOLDER = re.compile(_PLACEHOLDER_PREFIX + r"(\d{9})")


@dataclass(frozen=True)
class RenderedChat:
    string: str
    # The character ranges that are scored, in ascending order.
    scored_spans: list[tuple[int, int]]
    # The index of the first character of the final assistant message, if a prompt precedes it.
    answer_start: int | None


class _Inlining(NamedTuple):
    """Which parts are written into the content of a message, because the template would drop or reject them."""

    roles: bool
    tools: bool
    reasoning: bool


class _Part(NamedTuple):
    value: str | int | float
    # Parts with one key belong to one JSON object, whose punctuation is scored with them.
    key: tuple[int, str]
    is_scored: bool


# Maps a part to what the template receives for it.
_Substitute = Callable[[_Part], Any]


def render_chat(text: Text, tokenizer: Tokenizer, shared_system_prompts: Container[str]) -> RenderedChat:
    """Render `text.messages` in the most native form in which the template keeps every part.

    Raises:
        InputError: The template rejects the chat, or drops a part, in every form.
    """
    cause = ""
    for inlining in _iter_inlinings(text):
        parts: list[_Part] = []

        def create_placeholder(part: _Part, parts: list[_Part] = parts) -> Any:
            parts.append(part)
            placeholder = f"{_PLACEHOLDER_PREFIX}{len(parts) - 1:09}"
            return placeholder if isinstance(part.value, str) else int(placeholder)

        try:
            skeleton = _apply_template(text, tokenizer, inlining, shared_system_prompts, create_placeholder)
            pieces = _PLACEHOLDER.split(skeleton)
            indices = [int(index) for index in pieces[1::2]]
            if dropped_indices := set(range(len(parts))).difference(indices):
                cause = f"drops the {parts[min(dropped_indices)].key[1]} of a chat"
                continue
            string = _apply_template(text, tokenizer, inlining, shared_system_prompts, lambda part: part.value)
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            # A message that is not a literal of the template may quote the data.
            is_literal = get_first_line(error) in str(tokenizer.chat_template)
            cause = f"rejects a chat ({get_first_line(error) if is_literal else type(error).__name__})"
            continue
        ordered_parts, separators = [parts[index] for index in indices], pieces[::2]
        if (spans := _locate_parts(string, ordered_parts, separators)) is None:
            # The template rewrites a part, for example by removing <think> blocks. Insert the parts verbatim.
            values = [*(str(part.value) for part in ordered_parts), ""]
            string = "".join(separator + value for separator, value in zip(separators, values, strict=True))
            spans = _locate_parts(string, ordered_parts, separators) or []
        return _build_result(text, string, ordered_parts, spans)
    raise InputError(f"The model's chat template {cause}. Correct the chat's roles, or give it as plain text.")


def _iter_inlinings(text: Text) -> Iterator[_Inlining]:
    has_tools = bool(text.tools) or any(message.tool_calls for message in text.messages)
    has_reasoning = any(message.reasoning for message in text.messages)
    for roles, tools, reasoning in product((False, True), {False, has_tools}, {False, has_reasoning}):
        # Merged messages cannot keep their own tool calls or reasoning.
        if not roles or (tools, reasoning) == (has_tools, has_reasoning):
            yield _Inlining(roles, tools, reasoning)


def _apply_template(
    text: Text, tokenizer: Tokenizer, inlining: _Inlining, shared: Container[str], substitute: _Substitute
) -> str:
    turns = [_build_turn(message, index, inlining, shared, substitute) for index, message in enumerate(text.messages)]
    tools = None
    if text.tools:
        part = _Part("", (-1, "tool definitions"), text.tools not in shared)
        tools = _substitute_leaves(json.loads(text.tools), part, substitute, is_schema=True)
    if tools and inlining.tools:
        if turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": ""})
        turns[0]["content"], tools = _join_lines(turns[0]["content"], encode_json(tools)), None
    if inlining.roles:
        turns = _merge_roles(turns)
    needs_answer = turns[-1]["role"] in ("user", "tool")
    return tokenizer.apply_chat_template(turns, tools=tools, tokenize=False, add_generation_prompt=needs_answer)


def _build_turn(
    message: Message, index: int, inlining: _Inlining, shared: Container[str], substitute: _Substitute
) -> dict[str, Any]:
    def substitute_string(value: str, name: str, is_scored: bool = True) -> str:
        return substitute(_Part(value.strip(), (index, name), is_scored)) if value.strip() else ""

    role = message.role if message.role in STANDARD_ROLES else substitute_string(message.role, "role")
    is_shared = role == "system" and message.content.strip() in shared
    name = f"{role} message" if role in STANDARD_ROLES else "content"
    turn: dict[str, Any] = {"role": role, "content": substitute_string(message.content, name, not is_shared)}
    if reasoning := substitute_string(message.reasoning, "reasoning"):
        if inlining.reasoning:
            turn["content"] = _join_lines(reasoning, turn["content"])
        else:
            turn["reasoning_content"] = reasoning
    for call_index, call in enumerate(message.tool_calls):
        name = f"tool call {call_index + 1}"
        function = {"name": substitute_string(call.name, f"name of {name}")}
        if call.is_object:
            part = _Part("", (index, name), True)
            function["arguments"] = _substitute_leaves(json.loads(call.arguments), part, substitute)
        else:
            function["arguments"] = substitute_string(call.arguments, name)
        if inlining.tools:
            arguments = encode_json(function["arguments"]) if call.is_object else function["arguments"]
            turn["content"] = _join_lines(turn["content"], f"{function['name']}({arguments})")
        else:
            turn.setdefault("tool_calls", []).append({"id": call.call_id, "type": "function", "function": function})
    if role == "tool":
        turn |= {"tool_call_id": message.call_id, "name": message.tool_name or None}
    return turn


def _substitute_leaves(value: Any, part: _Part, substitute: _Substitute, is_schema: bool = False) -> Any:
    """Substitute the strings and numbers of a JSON value. Templates look up a schema's keys and types."""
    if isinstance(value, dict):
        return {
            key if is_schema else _substitute_leaves(key, part, substitute): item
            if is_schema and key == "type" and isinstance(item, str)
            else _substitute_leaves(item, part, substitute, is_schema)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_substitute_leaves(item, part, substitute, is_schema) for item in value]
    return value if value is None or value == "" or isinstance(value, bool) else substitute(part._replace(value=value))


def _merge_roles(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Reduce the turns to alternating user and assistant messages, which every chat template accepts."""
    merged: list[tuple[str, list[str]]] = [("user", [])]
    for turn in turns:
        role = "assistant" if turn["role"] == "assistant" else "user"
        if role != merged[-1][0]:
            merged.append((role, []))
        merged[-1][1].append(
            turn["content"] if turn["role"] in STANDARD_ROLES else f"{turn['role']}: {turn['content']}"
        )
    return [{"role": role, "content": "\n\n".join(filter(None, contents))} for role, contents in merged]


def _join_lines(*lines: str) -> str:
    return "\n".join(filter(None, lines))


def _locate_parts(string: str, parts: list[_Part], separators: list[str]) -> list[tuple[int, int]] | None:
    """Return the character range of each part in `string`, or None if one is missing."""
    spans, end = [], 0
    for part, separator in zip(parts, separators, strict=False):
        value = str(part.value)
        # A template writes a string verbatim, as JSON, or within the `repr` of a dict.
        forms = sorted({value, encode_json(value)[1:-1], json.dumps(value)[1:-1], repr(value)[1:-1]}, key=len)[::-1]
        start = end + len(separator) if string.startswith(separator, end) else end
        if not any(string.startswith(form, start) for form in forms):
            # The template's own text depends on the content, so it differs from `separator`.
            limit = start + len(separator) + 2**12 + len(forms[0])
            starts = [index for form in forms if (index := string.find(form, start, limit)) >= 0]
            if not starts:
                return None
            start = min(starts)
        end = start + next(len(form) for form in forms if string.startswith(form, start))
        spans.append((start, end))
    return spans


def _build_result(text: Text, string: str, parts: list[_Part], spans: list[tuple[int, int]]) -> RenderedChat:
    scored_spans: list[tuple[int, int]] = []
    previous_key = None
    for part, (start, end) in zip(parts, spans, strict=True):
        if part.is_scored:
            scored_spans.append((scored_spans.pop()[0] if part.key == previous_key else start, end))
        previous_key = part.key
    last_index = len(text.messages) - 1
    answer_starts = (start for part, (start, _) in zip(parts, spans, strict=True) if part.key[0] == last_index)
    has_answer = last_index > 0 and text.messages[-1].role == "assistant"
    return RenderedChat(string, scored_spans, next(answer_starts, None) if has_answer else None)
