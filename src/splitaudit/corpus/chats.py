"""Parse chats as ShareGPT and the APIs of OpenAI, Anthropic, Gemini and Bedrock store them."""

import re
from collections.abc import Iterator
from typing import Any

from splitaudit.corpus.fields import (
    RecordError,
    encode_json,
    is_missing,
    is_prose,
    iter_leaves,
    normalize_fields,
    parse_literal,
)
from splitaudit.corpus.text import STANDARD_ROLES, Message, ToolCall

_ROLE_ALIASES = {
    **{role: role for role in STANDARD_ROLES},
    **dict.fromkeys(("human", "customer", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "agent", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("function", "function_response", "observation", "ipython", "tool_response"), "tool"),
    "developer": "system",
}
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts", "message", "refusal")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_CALL_KEYS = ("tool_calls", "function_call")
_MESSAGE_KEYS = frozenset((*_CONTENT_KEYS, *_REASONING_KEYS, *_CALL_KEYS))

# A content part has a `type`, or one key that names its type. Both are compared without underscores.
_TEXT_TYPES = {"text", "inputtext", "outputtext", "summarytext", "reasoningtext", "refusal"}
_REASONING_TYPES = {"thinking", "reasoning", "reasoningcontent"}
_CALL_TYPES = {"tooluse", "servertooluse", "mcptooluse", "toolcall", "functioncall"}
_RESULT_TYPES = {"toolresult", "mcptoolresult", "functioncalloutput", "functionresponse"}
_MEDIA_TYPES = {"image", "imageurl", "inputimage", "audio", "audiourl", "inputaudio", "video", "videourl"}
_OPAQUE_TYPES = {"redactedthinking", "cachepoint"}
_FILE_TYPES = {"document", "file", "inputfile", "inlinedata", "filedata"}
_PART_TYPES = _TEXT_TYPES | _REASONING_TYPES | _CALL_TYPES | _RESULT_TYPES | _MEDIA_TYPES | _OPAQUE_TYPES | _FILE_TYPES

_SERIALIZED_START = re.compile(r"""\s*(\[\s*)?\{\s*["']\w+["']\s*:""")
_SERIALIZED_ROLE = re.compile(r"""[{,]\s*["'](?:role|from)["']\s*:""")


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    keys = {str(key).casefold() for key in value}
    return not keys.isdisjoint(_ROLE_KEYS) and not keys.isdisjoint(_MESSAGE_KEYS)


def find_turns(value: Any) -> list[Any] | None:
    """Return the list of message objects that a field holds, or None if the field is not a chat.

    Raises:
        RecordError: `value` is a string that starts like a chat and cannot be parsed.
    """
    if isinstance(value, str):
        if not (start := _SERIALIZED_START.match(value)) or not _SERIALIZED_ROLE.search(value):
            return None
        if (value := parse_literal(value)) is None and start[1]:
            raise RecordError("has a chat that is neither JSON nor a Python literal. Write it with json.dumps.")
    if isinstance(value, list):
        return value if any(map(is_message, value)) else None
    if not is_message(value):
        return find_turns(value["messages"]) if isinstance(value, dict) and value.keys() == {"messages"} else None
    if all(isinstance(item, list) for item in value.values()) and len({*map(len, value.values())}) == 1:
        # The `datasets` library stores a sequence of objects as an object of lists.
        return [dict(zip(value, items, strict=True)) for items in zip(*value.values(), strict=True)]
    # A single object with `from` and `text` may as well be an email.
    return [value] if any(str(value.get(key)).lower() in _ROLE_ALIASES for key in _ROLE_KEYS) else None


def parse_chat(turns: list[Any]) -> list[Message]:
    """Convert message objects to messages. A tool result inside a message becomes a message of its own.

    Raises:
        RecordError: An item is not a message, or a content part may hold text that cannot be read.
    """
    return [message for turn in turns for message in _parse_turn(turn)]


def parse_system_prompt(value: Any) -> str:
    """Return the text of a string, a list of content parts, or an object with `parts`."""
    turn = value if isinstance(value, dict) and "parts" in value else {"content": value}
    return "\n".join(message.content for message in _parse_turn(turn | {"role": "system"})).strip()


def _parse_turn(turn: Any) -> Iterator[Message]:
    fields = normalize_fields(turn.items()) if isinstance(turn, dict) else {}
    role = next((fields.pop(key) for key in _ROLE_KEYS if isinstance(fields.get(key), str)), None)
    if role is None and _get_part_type(fields) in _REASONING_TYPES | _CALL_TYPES | _RESULT_TYPES:
        # OpenAI's Responses API puts these items between the messages.
        role, fields = "assistant", {"content": [fields]}
    if role is None or _MESSAGE_KEYS.isdisjoint(fields):
        raise RecordError('has a list that is no chat. Write [{"role": "user", "content": "..."}, ...].')
    builder = _MessageBuilder(_ROLE_ALIASES.get(role.strip().lower(), role.strip() or "user"))
    name, call_id = fields.pop("name", None) or "", fields.pop("tool_call_id", None) or ""
    for key, value in fields.items():
        if is_missing(value):
            continue
        if key in _CONTENT_KEYS:
            builder.add_content(value)
        elif key in _REASONING_KEYS:
            builder.add_reasoning(value)
        elif key in _CALL_KEYS:
            builder.add_calls(value)
        else:
            builder.add_prose(value)
    yield from builder.results
    content, reasoning = "\n".join(builder.texts), "\n".join(builder.reasoning)
    if builder.role == "tool":
        message = Message("tool", content, reasoning, tuple(builder.calls), str(call_id), str(name))
    else:
        # Chat templates drop a participant's name.
        message = Message(builder.role, f"{name}: {content}" if name else content, reasoning, tuple(builder.calls))
    if message.content or reasoning or builder.calls or not builder.results:
        yield message


def _get_part_type(part: dict[str, Any]) -> str | None:
    candidates = [part["type"]] if part.get("type") else [key for key, value in part.items() if value is not None]
    return next((name for key in candidates if (name := str(key).replace("_", "").lower()) in _PART_TYPES), None)


def _get_first(fields: dict[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if not is_missing(fields.get(key))), "")


class _MessageBuilder:
    """Collects the parts of one message."""

    def __init__(self, role: str) -> None:
        self.role = role
        self.texts: list[str] = []
        self.reasoning: list[str] = []
        self.calls: list[ToolCall] = []
        self.results: list[Message] = []

    def add_content(self, content: Any) -> None:
        if isinstance(content, str):
            self.texts.append(content)
            return
        parts = content if isinstance(content, list) else [content]
        if self.role == "tool" and not all(map(_is_result_part, parts)):
            self.texts.append(encode_json(content))
            return
        for part in parts:
            if isinstance(part, dict):
                self._add_part(normalize_fields(part.items()))
            elif not is_missing(part):
                self.texts.append(part if isinstance(part, str) else encode_json(part))

    def add_reasoning(self, value: Any) -> None:
        if isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if key not in ("type", "id", "status", "signature", "encrypted_content", "redactedContent"):
                    self.add_reasoning(item)
        elif isinstance(value, str) and value not in self.reasoning[-1:]:
            self.reasoning.append(value)

    def add_calls(self, value: Any) -> None:
        calls = (parse_literal(value) or value) if isinstance(value, str) else value
        for call in calls if isinstance(calls, list) else [calls]:
            if not isinstance(call, dict):
                self.texts.extend(str(leaf) for leaf in iter_leaves(call) if leaf != "[]")
                continue
            fields = normalize_fields(call.items())
            if isinstance(fields.get("function"), dict):
                fields |= normalize_fields(fields.pop("function").items())
            key = next((key for key in ("arguments", "input", "args", "parameters") if fields.get(key)), None)
            name = str(_get_first(fields, "name", "toolname"))
            call_id = str(_get_first(fields, "call_id", "id", "tooluseid"))
            # A call of an unknown shape is kept whole.
            arguments = fields.pop(key) if key else {} if name else call
            is_object = not isinstance(arguments, str)
            self.calls.append(
                ToolCall(name, encode_json(arguments) if is_object else str(arguments), is_object, call_id)
            )
            if key or name:
                self.add_prose(fields)

    def add_prose(self, value: Any) -> None:
        """Keep the running text under a key that no API defines."""
        self.texts.extend(filter(is_prose, iter_leaves(value)))

    def _add_part(self, part: dict[str, Any]) -> None:
        part_type = _get_part_type(part)
        for key in [key for key in part if key.replace("_", "") == part_type and isinstance(part[key], dict)]:
            part |= normalize_fields(part.pop(key).items())
        if part_type in _TEXT_TYPES:
            for key in ("text", "value", "content", "refusal"):
                self.texts.extend(map(str, iter_leaves(part.pop(key, None))))
            self.add_prose(part)
        elif part_type in _REASONING_TYPES:
            self.add_reasoning(part)
        elif part_type in _CALL_TYPES:
            self.add_calls(part)
        elif part_type in _RESULT_TYPES:
            keys = ("content", "output", "response", "result")
            result = {"role": "tool", "tool_call_id": _get_first(part, "tool_use_id", "call_id", "tooluseid")}
            for key in [key for key in keys if not is_missing(part.get(key))] or ["content"]:
                self.results.extend(_parse_turn(result | {"content": part.pop(key, ""), "name": part.get("name")}))
            self.add_prose(part)
        elif part_type in _FILE_TYPES:
            self._add_file(part, part_type)
        elif part_type is not None:
            self.add_prose(part)
        elif any(iter_leaves(part)):
            raise RecordError("has a content part of an unknown type. Convert it to a part of the type 'text'.")

    def _add_file(self, part: dict[str, Any], part_type: str) -> None:
        source = part.get("source")
        if isinstance(source, dict) and source.get("type") in ("text", "content"):
            self.texts.extend(str(part[key]) for key in ("title", "context") if part.get(key))
            self.add_content(_get_first(source, "data", "content"))
        elif not str(_get_first(part, "mime_type", "mimetype")).startswith(("image/", "audio/", "video/")):
            raise RecordError(
                f"has a content part of the type {part_type!r}, whose text cannot be read. "
                "Replace it with a part of the type 'text'."
            )


def _is_result_part(value: Any) -> bool:
    """Tell a content part from a tool's own JSON output, which may have keys of the same names."""
    if not isinstance(value, dict):
        return False
    keys = {key for key, item in value.items() if item is not None} - {"type", "cache_control", "annotations"}
    part_type = _get_part_type(value)
    is_attachment = part_type in _MEDIA_TYPES | _FILE_TYPES and keys <= {"source", "image_url", "image", "detail"}
    return is_attachment or (part_type in _TEXT_TYPES and keys <= {"text"})
