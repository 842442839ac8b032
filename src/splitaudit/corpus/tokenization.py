"""Tokenize one document, and mark the tokens that are a prompt or a chat template."""

from bisect import bisect_right
from collections.abc import Container
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase as Tokenizer

from splitaudit.common.errors import InputError
from splitaudit.corpus.rendering import render_chat
from splitaudit.corpus.text import Message, Text


@dataclass(frozen=True)
class TokenizedText:
    token_ids: tuple[int, ...]
    # The number of leading tokens that the training loss ignores.
    prompt_length: int = 0
    # The index of the first token of the answer that ends the document. None if the document has no such answer.
    answer_start: int | None = None
    # The indices of the tokens that are not scored: the chat template and a shared system prompt.
    template_indices: frozenset[int] = frozenset()


def tokenize_text(
    text: Text, tokenizer: Tokenizer, *, for_inference: bool = False, shared_system_prompts: Container[str] = ()
) -> TokenizedText:
    """Tokenize the whole of `text`.

    Args:
        for_inference: If the tokenizer has a chat template, send plain text as a user message.
        shared_system_prompts: System messages that count as part of the template.

    Raises:
        InputError: `text` is a chat, and the chat template is missing or rejects it.
    """
    if text.messages:
        return _tokenize_chat(text, tokenizer, shared_system_prompts)
    if for_inference and tokenizer.chat_template and not _has_template(text, tokenizer):
        prompt = text.prompt.removeprefix(text.system)
        turns = [("user", prompt), ("assistant", text.body)] if prompt.strip() else [("user", text.body)]
        messages = tuple(Message(role, content) for role, content in (("system", text.system), *turns) if content)
        return _tokenize_chat(Text("", messages=messages or (Message("user", ""),)), tokenizer, shared_system_prompts)
    token_ids, offsets = _encode_string(text.prompt + text.body, tokenizer)
    prompt_ids = _encode_string(text.prompt, tokenizer)[0] if text.prompt else []
    # The prompt's last token may merge with the answer's first. That token then belongs to the answer.
    pairs = enumerate(zip(prompt_ids, token_ids, strict=False))
    prompt_length = next((index for index, (left, right) in pairs if left != right), len(prompt_ids))
    template_indices: frozenset[int] = frozenset()
    if text.system and text.system in shared_system_prompts:
        shared_length = len(text.prompt) - len(text.prompt.removeprefix(text.system).lstrip())
        template_indices = frozenset(index for index, (_, end) in enumerate(offsets) if end <= shared_length)
    has_answer = text.prompt.removeprefix(text.system).strip() and 0 < prompt_length < len(token_ids)
    return TokenizedText(tuple(token_ids), prompt_length, prompt_length if has_answer else None, template_indices)


def _has_template(text: Text, tokenizer: Tokenizer) -> bool:
    """Return whether the text starts as the chat template does, so that applying it again would nest two chats."""
    string = (text.prompt or text.body).lstrip()
    if not string.startswith(("<", "[")):
        return False
    markers = [token for token in tokenizer.get_added_vocab() if string.startswith(token)]
    return any(marker == tokenizer.bos_token or marker in str(tokenizer.chat_template) for marker in markers)


def _encode_string(string: str, tokenizer: Tokenizer) -> tuple[list[int], list[tuple[int, int]]]:
    """Return the token ids, and the character range of each token."""
    encoding = tokenizer(string, return_offsets_mapping=True, verbose=False)
    # A text that has been through a chat template may bring the BOS that the tokenizer adds.
    start = int(encoding.input_ids[:2] == [tokenizer.bos_token_id] * 2)
    return encoding.input_ids[start:], encoding.offset_mapping[start:]


def _tokenize_chat(text: Text, tokenizer: Tokenizer, shared_system_prompts: Container[str]) -> TokenizedText:
    if not tokenizer.chat_template:
        raise InputError("The data holds chats, and the model has no chat template. Use a chat model, or plain text.")
    chat = render_chat(text, tokenizer, shared_system_prompts)
    encoding = tokenizer(chat.string, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    span_ends = [end for _, end in chat.scored_spans]
    template_indices, answer_start = [], None
    for index, (start, end) in enumerate(encoding.offset_mapping):
        span_index = bisect_right(span_ends, start)
        if span_index == len(span_ends) or chat.scored_spans[span_index][0] >= end:
            template_indices.append(index)
        if answer_start is None and chat.answer_start is not None and end > chat.answer_start:
            answer_start = index
    return TokenizedText(tuple(encoding.input_ids), 0, answer_start, frozenset(template_indices))
