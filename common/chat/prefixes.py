"""Whether a chat template leaves the IDs of earlier turns as they were when a turn is added."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Literal

from common.chat.overlap import shared
from common.chat.template import Message, RenderError, Schema, Template, tool_call, tool_reply

TURNS = 3
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
TOKENS_SHOWN = 6
TOOL: Schema = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Looks a word up.",
        "parameters": {
            "type": "object",
            "properties": {"word": {"type": "string", "description": "The word."}},
            "required": ["word"],
        },
    },
}


@dataclass(frozen=True)
class Verdict:
    status: Literal["holds", "rewritten", "dropped", "unsupported"]
    detail: str = ""
    position: int | None = None  # of the first token that differs, in a rewrite

    def __bool__(self) -> bool:
        return self.status == "holds"

    def __str__(self) -> str:
        return f"{self.status}: {self.detail}" if self.detail else self.status


@dataclass(frozen=True)
class PrefixReport:
    """True only if all four hold."""

    tool: Verdict
    user: Verdict
    reasoning: Verdict
    system: Verdict

    def __bool__(self) -> bool:
        return all(verdict for _, verdict in self.items())

    def __str__(self) -> str:
        return "\n".join(f"{name:<10} {verdict}" for name, verdict in self.items())

    def items(self) -> list[tuple[str, Verdict]]:
        return [(field.name, getattr(self, field.name)) for field in fields(self)]


@dataclass(frozen=True)
class Probe:
    opening: list[Message]
    turns: list[tuple[Message, Message]]  # what the assistant says, and the reply
    tools: Sequence[Schema] = ()


def verify(template: Template) -> PrefixReport:
    return PrefixReport(**{name: _judge(template, probe) for name, probe in probes(template).items()})


def probes(template: Template) -> dict[str, Probe]:
    """All are conversations that any template should take: a user speaks first, and roles alternate."""
    question = {"role": "user", "content": "Question 0"}
    numbers = range(1, TURNS + 1)
    plain = [
        ({"role": "assistant", "content": f"Answer {n}"}, question | {"content": f"Question {n}"}) for n in numbers
    ]
    calls = {n: tool_call("look_up", {"word": f"Word {n}"}, n) for n in numbers}
    tools = [
        ({"role": "assistant", "content": "", "tool_calls": [c]}, tool_reply(c, f"Result {n}"))
        for n, c in calls.items()
    ]
    key = reasoning_key(template)
    thought = [
        (answer | ({key: f"Thought {n}"} if key else {"content": f"<think>Thought {n}</think>Answer {n}"}), reply)
        for n, (answer, reply) in enumerate(plain, 1)
    ]
    return {
        "tool": Probe([question], tools, [TOOL]),
        "user": Probe([question], plain),
        "reasoning": Probe([question], thought),
        "system": Probe([{"role": "system", "content": "Instruction 0"}, question], plain),
    }


def reasoning_key(template: Template) -> str | None:
    """The field of a message from which this template reads reasoning."""
    for key in REASONING_KEYS:
        messages = [
            {"role": "user", "content": "Question"},
            {"role": "assistant", "content": "Answer", key: "Thought 0"},
        ]
        try:
            if "Thought 0" in template.render(messages, to_be_answered=False):
                return key
        except RenderError:
            continue
    return None


def _judge(template: Template, probe: Probe) -> Verdict:
    messages = list(probe.opening)
    stages = []  # what was added last, and the text so far
    try:
        stages.append((probe.opening, template.render(messages, probe.tools)))
        for answer, reply in probe.turns:
            stages.append(([answer], template.render([*messages, answer], probe.tools, to_be_answered=False)))
            messages += [answer, reply]
            stages.append(([reply], template.render(messages, probe.tools)))
    except RenderError as error:
        return Verdict("unsupported", f"the template raises: {str(error)[:200]}")
    for added, text in stages:
        for what, wanted in (part for message in added for part in _parts(message)):
            if wanted not in text:
                return Verdict("dropped", f"{what} is not in the rendering")
    tokenizer = template.tokenizer
    encoded = [(added[0]["role"], tokenizer.encode(text, add_special_tokens=False)) for added, text in stages]
    for (_, before), (role, after) in pairwise(encoded):
        if after[: len(before)] != before:
            at = shared(before, after)
            old, new = (
                f"{ids[at]} ({tokenizer.decode(ids[at : at + TOKENS_SHOWN])!r})" if at < len(ids) else "nothing"
                for ids in (before, after)
            )
            return Verdict("rewritten", f"once the {role} has spoken, token {at} turns from {old} into {new}", at)
    return Verdict("holds")


def _parts(message: Message) -> Iterator[tuple[str, str]]:
    for call in message.get("tool_calls", []):
        yield "a tool call", call["function"]["arguments"]["word"]
    thought, _, content = message["content"].removeprefix("<think>").rpartition("</think>")
    yield f"the {message['role']}'s message", content
    yield "the assistant's reasoning", thought + "".join(message.get(key, "") for key in REASONING_KEYS)
