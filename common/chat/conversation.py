"""The context of each turn of an episode, derived from the model's own template."""

import re
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from functools import lru_cache
from typing import Self

from common.chat.answers import MARK
from common.chat.overlap import shared
from common.chat.parts import content_of, parts_of
from common.chat.prefixes import probes
from common.chat.prompts import begins_answer, prepared, prompt_text
from common.chat.shield import shield_of
from common.chat.template import Message, RenderError, Schema, tool_call
from common.config import History
from common.tokenizer.tokenizer import Tokenizer


class Conversation:
    """`context` is what the next turn is sampled from. Its methods raise `RenderError`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        messages: Sequence[Message],
        tools: Sequence[Schema],
        history: History,
        appended: Message | None = None,
    ) -> None:
        """`appended` is an environment's content, which continues the last message."""
        self._tokenizer, self._shield, self._tools, self._history = tokenizer, shield_of(tokenizer), tools, history
        messages = prepared(tokenizer, messages)
        if appended:
            parts = [*parts_of(messages[-1]), *parts_of(self._shield.hide_all(appended))]
            messages = [*messages[:-1], messages[-1] | content_of(parts)]
        self._text = ""  # that the context spells
        self._known: list[tuple[int, int]] = []  # where earlier parts end in both, for a rewrite to keep
        self.context: Sequence[int] = []
        self._follow(prompt_text(tokenizer.template, messages, tools))
        self._begun: str = messages.pop()["content"] if begins_answer(messages) else ""  # of the next answer
        self._start(messages)

    @classmethod
    def of_untrusted(
        cls,
        tokenizer: Tokenizer,
        messages: Sequence[Message],
        tools: Sequence[Schema],
        history: History,
        prompt: int = 0,
    ) -> Self:
        """No text of these becomes a control token, whatever its role, and the template may drop no message.

        The first `prompt` messages are taken as a row's are, and so may name added tokens that are not special.
        """
        rest, tools = shield_of(tokenizer).hide_all([messages[prompt:], tools])
        messages = [*messages[:prompt], *rest]
        conversation = cls(tokenizer, messages, tools, history)
        _require(
            [message for message in prepared(tokenizer, messages[:prompt]) + rest if message["role"] != "assistant"],
            conversation._text,
        )
        return conversation

    def fork(self) -> Self:
        """A copy that can go on in another way."""
        other = copy(self)
        other._messages, other._stand_ins = list(self._messages), list(self._stand_ins)
        other._known, other._kinds = list(self._known), set(self._kinds)
        return other

    def extend(self, ids: Sequence[int], message: Message, replies: Sequence[Message]) -> None:
        """Adds the assistant's turn, which `message` describes, and what was said back."""
        replies = [self._shield.hide_all(reply) for reply in replies]
        if self._begun:
            message, self._begun = message | {"content": self._begun + message.get("content", "")}, ""
        # A template may write a tool's reply only after a call, and a malformed call is not in the message.
        implied = [tool_call(r.get("name", "unknown"), {}, n) for n, r in enumerate(replies) if r["role"] == "tool"]
        so_far, stand_in = [*self.context, *ids], _stand_in({"tool_calls": implied} | message, "answer")
        self._messages += [message, *replies]
        self._stand_ins += [stand_in, *replies]
        if self._history == "template":
            if self._known:
                self._text, self.context = self._text + self._tokenizer.decode_continuation(ids), so_far
                self._known.append((len(self._text), len(so_far)))
            with suppress(RenderError):  # the model can write what its template refuses; the buffer takes anything
                text = self._tokenizer.template.render(self._messages, self._tools)
                _require(replies, text)
                self._follow(text)
                return
            self._known = []
        self.context = so_far + self._seam(ids[-1], len(replies))
        if self._history == "buffer" and not counts_turns(self._tokenizer):
            self._forget(replies)

    def restart(self, messages: Sequence[Message]) -> None:
        """Replaces the history. The messages are the environment's text, whatever their roles."""
        self._begun = ""
        self._start([self._shield.hide_all(message) for message in messages])
        self._follow(self._tokenizer.template.render(self._messages, self._tools))

    def _start(self, messages: list[Message]) -> None:
        self._messages, self._stand_ins = messages, list(messages)
        self._kinds: set[frozenset[str]] = set()  # of the turns so far, by the roles that replied
        self._spare = 0  # the last turn's messages, if there was a turn of its kind before

    def _forget(self, replies: Sequence[Message]) -> None:
        """Keeps the first turn of each kind and the last one, so that a seam costs the same however late it comes."""
        size, kind = 1 + len(replies), frozenset(reply["role"] for reply in replies)
        del self._stand_ins[-size - self._spare : -size]
        self._spare = size if kind in self._kinds else 0
        self._kinds.add(kind)

    def _follow(self, text: str) -> None:
        """Takes the rendering of everything. What the template has left unchanged keeps its IDs."""
        while self._known and not text.startswith(self._text[: self._known[-1][0]]):
            self._known.pop()
        characters, tokens = self._known[-1] if self._known else (0, 0)
        ids = list(self.context[:tokens])
        self._text, self.context = text, ids + self._shield.encode(text[characters:], ids[-1] if ids else None)
        self._known.append((len(text), len(self.context)))

    def _seam(self, last: int, replies: int) -> list[int]:
        """All that the template puts between the last token of an answer and the first of the next."""
        tokenizer, index = self._tokenizer, len(self._stand_ins) - replies - 1
        answer = _stand_in(self._stand_ins[index], MARK)
        plain = {"role": "assistant", "content": MARK}
        calls = answer.get("tool_calls", [])
        # Some templates take one call only, and some write none.
        variants = [answer, answer | {"tool_calls": calls[:1]}, answer | plain] if calls else [plain]
        for variant in variants:
            try:
                alone, tail = self._tail(index, variant, False), self._tail(index, variant, True)
            except RenderError:
                if variant is variants[-1]:
                    raise
            else:
                self._stand_ins[index] = _stand_in(variant, "answer")
                break

        _require(self._stand_ins[index + 1 :], tail)
        # `own` is what the model itself writes after the mark, such as the brackets that close a call.
        stops = [alone.index(text) for text in map(tokenizer.piece, tokenizer.stop_ids) if text and text in alone]
        is_call, has_ended = variant["content"] != MARK, last in tokenizer.stop_ids
        if stops:
            own = alone[: min(stops)] if is_call or has_ended else ""
        else:
            own = alone.removesuffix(self._tail(index, plain, False)) if is_call else ""
        rest = tail[shared(own, tail) :]
        [first] = tokenizer.encode(rest)[:1] or [-1]
        # The sampled end token stands for the template's, even if that is another, as in gpt-oss's history.
        if first in tokenizer.added and ((has_ended and stops) or first == last):
            return self._shield.encode(rest)[1:]
        return self._shield.encode(rest, last)

    def _tail(self, index: int, answer: Message, with_replies: bool) -> str:
        """The model's own text is never shown to the template, which might rewrite or refuse it."""
        messages = [*self._stand_ins[:index], answer, *(self._stand_ins[index + 1 :] if with_replies else [])]
        _, found, tail = self._tokenizer.template.render(messages, self._tools, with_replies).rpartition(MARK)
        if not found:
            raise RenderError("it drops the assistant's message")
        return tail


@lru_cache(maxsize=2)
def counts_turns(tokenizer: Tokenizer) -> bool:
    """Whether the template writes the same turn differently each time, as one that numbers them does."""
    for probe in probes(tokenizer.template).values():
        with suppress(RenderError):
            three, four = (
                tokenizer.template.render([*probe.opening, *probe.turns[0] * n], probe.tools) for n in (3, 4)
            )
            if not three.endswith(four[len(three) :]):
                return True
    return False


def _require(replies: Sequence[Message], text: str) -> None:
    """By a word of each, as a template may trim or quote the rest."""
    text, at = text.lower(), 0
    for reply in replies:
        word = re.search("[0-9a-zA-Z]+", reply.get("content", ""))
        # From where the last one was, so that many replies take one pass. But a template may reorder them.
        if word and (at := text.find(word[0].lower(), at)) < 0 and (at := text.find(word[0].lower())) < 0:
            raise RenderError(f"it drops the message with the role {reply['role']}")


def _stand_in(message: Message, text: str) -> Message:
    """A message of the same kind, with calls to the same tools."""
    calls = [
        call | {"function": {"name": call.get("function", call).get("name"), "arguments": {"text": text}}}
        for call in message.get("tool_calls") or []
    ]
    return (
        {"role": "assistant", "content": "", "tool_calls": calls} if calls else {"role": "assistant", "content": text}
    )
