"""One document as the user wrote it, before tokenization."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class ToolCall(NamedTuple):
    name: str
    # The arguments as the record stores them: a string, or the JSON encoding of an object if `is_object`.
    arguments: str
    is_object: bool = False
    call_id: str = ""


class Message(NamedTuple):
    role: str
    content: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    # For a tool result: the call that it answers.
    call_id: str = ""
    tool_name: str = ""


STANDARD_ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class Text:
    """A document. `prompt` precedes `body`, and the training loss ignores it. A chat has `messages` instead."""

    body: str
    prompt: str = ""
    messages: tuple[Message, ...] = ()
    # The record's fields other than chats, by lower-case name.
    fields: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    # The columns that hold the text, if their names may be shown.
    column: str | None = field(default=None, compare=False)
    # For a document that is not a chat: the prefix of `prompt` that is a system prompt.
    system: str = ""
    # For a chat: its tool definitions, as a JSON list.
    tools: str = ""
    # Set if one record, such as a preference pair, has several documents. Those are not independent.
    record_index: int | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if self.messages:
            object.__setattr__(self, "messages", tuple(Message(*message) for message in self.messages))

    def __bool__(self) -> bool:
        return any(part.strip() for part in self.iter_parts())

    def iter_parts(self) -> Iterator[str]:
        """Yield every string that the user wrote."""
        yield from filter(None, (self.tools, self.prompt, self.body))
        for message in self.messages:
            if message.role not in STANDARD_ROLES:
                yield message.role
            yield from filter(None, (message.reasoning, message.content))
            for call in message.tool_calls:
                yield from (call.name, call.arguments)

    def get_system_prompts(self) -> set[str]:
        """Return the parts that many documents may share: system prompts and tool definitions."""
        system_messages = (message.content.strip() for message in self.messages if message.role == "system")
        return {self.system, self.tools, *system_messages} - {""}
