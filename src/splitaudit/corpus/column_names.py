"""The conventional column names, and which names a message may show."""

import re
from collections.abc import Collection


def _split_names(names: str) -> frozenset[str]:
    return frozenset(names.split())


CHAT_NAMES = _split_names("messages conversations conversation")
BODY_NAMES = _split_names("text content document body sentence") | CHAT_NAMES
SYSTEM_NAMES = _split_names("system system_prompt system_message system_instruction systeminstruction")
TOOL_NAMES = _split_names("tools functions")
PROMPT_NAMES = _split_names("prompt instruction instructions input inputs context question query problem user human")
ANSWER_NAMES = _split_names("completion output outputs response answer answers reply solution assistant")
# Each of these is the answer of a separate document.
ALTERNATIVE_NAMES = _split_names(
    "chosen rejected chosen_response rejected_response response_chosen response_rejected preferred_output "
    "non_preferred_output response_a response_b response_0 response_1 response_2 response_j response_k"
)
# These hold text however short the value is. `user` is usually an identifier, unless `assistant` is beside it.
TEXT_NAMES = (
    BODY_NAMES | PROMPT_NAMES | ANSWER_NAMES | ALTERNATIVE_NAMES
    | _split_names(
        "title subject summary description note notes comment comments message review feedback transcript "
        "reasoning reasoning_content thinking rationale explanation refusal history tool_calls function_call"
    )
) - {"user", "human"}  # fmt: skip

_COMMON_WORDS = (
    TEXT_NAMES | SYSTEM_NAMES | TOOL_NAMES
    | _split_names(
        "abstract account address age agent amount article author card case category chat city class code count "
        "country created customer data date department details dialog dialogue email file first group id index item "
        "key kind label labels language last meta metadata name number order owner patient phone priority rating "
        "record remark role score secret sender source split status tag tags target team ticket time timestamp "
        "topic type updated url user value"
    )
)  # fmt: skip


def is_common_name(name: str) -> bool:
    """Return whether the lower-case `name` consists of words that are usual in a header.

    Any other name may be a value from the data: a first row that is not a header, or a key of a JSON object.
    """
    return name in _COMMON_WORDS or (len(name) <= 30 and _COMMON_WORDS.issuperset(re.split("[ _-]", name)))


def describe_column(name: str) -> str:
    return f"the field {name!r}" if is_common_name(name) else "a field"


def describe_columns(names: Collection[str]) -> str:
    """List the common names among `names`, and count the others."""
    shown_names = sorted(filter(is_common_name, names))[:20]
    if hidden_count := len(names) - len(shown_names):
        shown_names.append(f"and {hidden_count} more" if shown_names else f"{hidden_count} in all")
        return ", ".join(shown_names) + " (an unusual name is not shown, as it may be data)"
    return ", ".join(shown_names) or "none"
