"""Turns a row's prompt into token IDs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from common.chat.answers import continued, with_reasoning
from common.chat.shield import shield_of
from common.chat.template import Message, RenderError, Schema, Template
from common.data.examples import Example
from common.errors import InputError
from common.tokenizer.tokenizer import Tokenizer


def prompt_ids(tokenizer: Tokenizer, row: Example) -> list[int]:
    with naming(row):
        if isinstance(row.prompt, str):
            # A template writes its own BOS. A plain string gets the tokenizer's, unless it spells one already.
            ids, start = tokenizer.encode(row.prompt.encode().decode()), tokenizer.start_ids
            ids = ids if ids[: len(start)] == start else start + ids
        else:
            ids = shield_of(tokenizer).encode(
                prompt_text(tokenizer.template, prepared(tokenizer, row.prompt), row.tools)
            )
    if not ids:
        raise InputError(f"{row.place}: this prompt renders to no tokens; check the chat template")
    return ids


def prepared(tokenizer: Tokenizer, messages: Sequence[Message]) -> list[Message]:
    """A row's messages as the template gets them. Only the assistant can write a special token."""
    return [
        with_reasoning(tokenizer.template, message)
        if message["role"] == "assistant"
        else message | {"content": shield_of(tokenizer).hide(message["content"], only_special=True)}
        for message in messages
    ]


def begins_answer(messages: Sequence[Message]) -> bool:
    return len(messages) > 1 and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")


def prompt_text(template: Template, messages: Sequence[Message], tools: Sequence[Schema]) -> str:
    if not begins_answer(messages):
        return template.render(messages, tools)
    return template.render(messages[:-1], tools) + continued(template, messages, tools, {"content": ""})[0]


@contextmanager
def naming(row: Example) -> Iterator[None]:
    """JSON can spell half of a surrogate pair, which is no text."""
    try:
        yield
    except (RenderError, UnicodeError) as error:
        raise InputError(f"{row.place}: cannot render this row: {error}") from None
