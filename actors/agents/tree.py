"""The turns that an agent has had, as a tree. It finds the one that a history, sent back as text, continues."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from actors.rollout.recorder import Exchange
from common.chat.answers import CLOSER, OPENER
from common.chat.conversation import Conversation
from common.chat.template import Message, Schema


class Gist(NamedTuple):
    """What a message says, without what clients change in passing: white space, spelling, and IDs."""

    role: str
    content: str
    tool_calls: list[dict[str, Any]]
    reasoning: str

    @classmethod
    def of(cls, message: Message) -> Self:
        content, reasoning = message["content"], message.get("reasoning_content", "")
        if message["role"] == "assistant" and CLOSER in content:
            thought, _, content = content.partition(CLOSER)
            reasoning = reasoning or thought.strip().removeprefix(OPENER)
        calls = [call["function"] for call in message.get("tool_calls", ())]
        return cls(message["role"], content.strip(), calls, reasoning.strip())

    def difference(self, known: "Gist") -> str | None:
        """The first field in which it is not the known message. It may leave reasoning out."""
        if self == known:
            return None
        fields = zip(self._fields, self, known, strict=True)
        return next((name for name, own, other in fields if own != other and (own or name != "reasoning")), None)


@dataclass(eq=False)
class Node:
    """A turn. It has no answer while it is being sampled."""

    parent: "Node | None"
    messages: list[Message]  # as the agent knows them: all since the parent's answer, and last its own answer
    gists: list[Gist]
    tools: Sequence[Schema]
    exchange: Exchange
    conversation: Conversation  # up to its own answer
    cause: str | None  # why it begins a branch
    answer: Message | None = None  # as the template takes it
    ids: Sequence[int] = ()
    is_cut: bool = False
    children: list["Node"] = field(default_factory=list)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def history(self) -> list[Message]:
        path = [self]
        while parent := path[-1].parent:
            path.append(parent)
        return [message for node in reversed(path) for message in node.messages]


class Place(NamedTuple):
    parent: Node | None  # the latest sampled turn that the history has
    start: int  # the first message after it
    cause: str | None  # why another turn from there is a new branch


class Tree:
    def __init__(self) -> None:
        self.roots: list[Node] = []

    def __iter__(self) -> Iterator[Node]:
        """The turns that have an answer, depth first, so that each branch is in one piece."""
        pending = self.roots[::-1]
        while pending:
            if (node := pending.pop()).answer:
                yield node
            pending += node.children[::-1]

    def locate(self, messages: Sequence[Message], gists: Sequence[Gist], tools: Sequence[Schema]) -> Place:
        """Among equal answers it prefers the one with the same call IDs, then one that nothing has continued."""
        best: tuple[tuple[int, bool, bool], Node | None] = (0, False, False), None
        pending = [(root, 0) for root in self.roots if root.tools == tools]
        while pending:
            node, start = pending.pop()
            end = start + len(node.gists)
            if node.answer and end <= len(gists) and _agreement(gists[start:end], node.gists) == len(node.gists):
                rank = end, _call_ids(messages[end - 1]) == _call_ids(node.answer), not node.children
                best = max(best, (rank, node), key=lambda entry: entry[0])
                pending += [(child, end) for child in node.children]
        (start, *_), parent = best
        return Place(parent, start, _cause(parent.children if parent else self.roots, gists, start, tools))

    def add(self, node: Node) -> None:
        (node.parent.children if node.parent else self.roots).append(node)


def _agreement(sent: Sequence[Gist], known: Sequence[Gist]) -> int:
    pairs = enumerate(zip(sent, known, strict=False))
    return next((index for index, (own, other) in pairs if own.difference(other)), min(len(sent), len(known)))


def _call_ids(message: Message) -> list[str]:
    return [call["id"] for call in message.get("tool_calls", ())]


def _cause(others: Sequence[Node], gists: Sequence[Gist], start: int, tools: Sequence[Schema]) -> str | None:
    """Where the history leaves that of the turn which it follows furthest, of the others from the same place."""
    if not others:
        return None
    sent = gists[start:]
    other = max(reversed(others), key=lambda node: (_agreement(sent, node.gists), node.tools == tools))
    if (at := _agreement(sent, other.gists)) and other.tools != tools:
        return "the list of tools changed"
    if at in (len(sent), len(other.gists)):
        return f"the history up to message {start + at} was sent before, as in a retry"
    known = other.gists[at]
    return f"message {start + at + 1} ({known.role}) came back with a change in its {sent[at].difference(known)}"
