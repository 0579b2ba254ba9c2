"""Answers an agent's calls of the model on one recorder, and splices each history onto the IDs that were sampled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from actors.agents.protocols import Ask, Refusal, Reply, spelt
from actors.agents.tree import Gist, Node, Place, Tree
from actors.rollout.recorder import Exchange, Recorder
from common.chat.conversation import Conversation
from common.chat.parsing import Parser
from common.chat.parts import images_of
from common.chat.prefixes import REASONING_KEYS
from common.chat.prompts import begins_answer
from common.chat.template import Message, Schema, tool_call
from common.trajectory import Prefix

LONGEST_TOKEN = 100  # in characters, on average over any text
REWRITTEN = "the chat template wrote earlier tokens in another way (episode.history: template)"


@dataclass
class Dialogue:
    recorder: Recorder
    parser: Parser
    max_turns: int
    tree: Tree = field(default_factory=Tree)
    notices: dict[str, str] = field(default_factory=dict)  # for the user, by topic
    calls: int = 0  # of tools
    limit: str | None = None  # the finish reason for which the last call was refused
    _is_cut: bool = False  # a turn, by the run's limit
    _ends_cut: bool = False  # the agent's own limit, which may be that of a yes-or-no question, counts only at the end

    async def answer(self, ask: Ask) -> list[Reply]:
        self._note_options(ask)
        return [await self._turn(ask, still_wanted) for still_wanted in range(ask.n, 0, -1)]

    def count_tokens(self, ask: Ask) -> int:
        return len(self._prepare(ask).conversation.context)

    def finish(self) -> list[str | None]:
        """Puts the recorder's turns in the order of the branches. Returns why each was not spliced, if it was not."""
        recorder, nodes = self.recorder, list(self.tree)
        turns, first = dict(zip(recorder.exchanges, recorder.turns, strict=True)), nodes[0]
        recorder.exchanges, recorder.turns = [n.exchange for n in nodes], [turns[n.exchange] for n in nodes]
        recorder.example = replace(recorder.example, prompt=list(first.exchange.history or []), tools=first.tools)
        recorder.finish_reason = "length" if self._is_cut or self._ends_cut else self.limit or "stop"
        return [None, *(node.cause for node in nodes[1:])]

    async def _turn(self, ask: Ask, still_wanted: int) -> Reply:
        recorder = self.recorder
        if recorder.begun + still_wanted > self.max_turns:
            message = f"this episode has had its {self.max_turns} turns"
            raise self._at_limit("max_turns", Refusal(message, "max_turns_exceeded"))
        node = self._prepare(ask)
        if len(context := node.conversation.context) >= recorder.max_length:
            raise self._too_long(len(context))
        self.tree.add(node)
        self.limit = None  # it may have shortened its history
        turn, finish_reason = await recorder.take_turn(context, node.exchange, ask.max_tokens, ask.stop)
        parsed = self.parser.parse(turn.ids, context, ask.tools).message

        # Numbered through the episode, as clients take equal IDs for one call.
        functions = enumerate((call["function"] for call in parsed.get("tool_calls", [])), self.calls)
        calls = [tool_call(function["name"], function["arguments"], number) for number, function in functions]
        if calls:
            self.calls, recorder.messages[-1]["tool_calls"] = self.calls + len(calls), calls
        content, reasoning = parsed["content"] or "", next(filter(None, map(parsed.get, REASONING_KEYS)), "")
        stop = min((text for text in ask.stop if text in content), key=content.find, default=None)
        if stop:  # rewards judge what the agent got
            content, seen = content.partition(stop)[0], recorder.messages[-1]
            seen["content"] = seen["content"].rpartition(stop)[0] or content
        self._ends_cut = node.is_cut = finish_reason == "length"
        self._is_cut |= node.is_cut and len(turn.ids) != ask.max_tokens

        node.ids, node.answer = turn.ids, parsed | {"content": content} | ({"tool_calls": calls} if calls else {})
        begun = node.messages.pop()["content"] if begins_answer(node.messages) else ""  # it comes back as one message
        said = node.answer | {"content": begun + content, "reasoning_content": reasoning}
        node.gists[len(node.messages) :] = [Gist.of(said)]
        node.messages.append(said)
        ending = "tool_calls" if calls else "stop_sequence" if stop else finish_reason
        return Reply(node.id, content, reasoning, calls, ending, stop, len(context), len(turn.ids))

    def _prepare(self, ask: Ask) -> Node:
        messages = _with_tool_names(self._whole_history(ask))
        gists = list(map(Gist.of, messages))
        place = self.tree.locate(messages, gists, ask.tools)
        if (size := len(spelt([messages[place.start :], ask.tools])) // LONGEST_TOKEN) > self.recorder.max_length:
            raise self._too_long(size)  # without the wait for it to be encoded
        fault = ""
        for (parent, start, cause), exchange in _ways(place, messages, gists, ask.tools):
            try:
                conversation = self._follow(parent, exchange)
            except Exception as error:  # whatever an agent sends must cost no more than its own request
                fault = fault or f"{error!s:.200}"
                continue
            if fault:
                self.notices["template"] = (
                    f"the chat template refuses some of the agent's histories ({fault}), so the model gets those as "
                    "plain messages of the user and the assistant"
                )
            if parent and not cause and self.recorder.history == "template":
                so_far = [*parent.conversation.context, *parent.ids]
                cause = None if conversation.context[: len(so_far)] == so_far else REWRITTEN
            conversation.context = Prefix.of(conversation.context, parent.conversation.context if parent else ())
            return Node(parent, messages[start:], gists[start:], ask.tools, exchange, conversation, cause)
        raise Refusal(f"the chat template cannot render these messages: {fault}")

    def _follow(self, parent: Node | None, exchange: Exchange) -> Conversation:
        if parent:
            return exchange.continues(parent.conversation, parent.ids)
        recorder, history = self.recorder, exchange.history or []
        return Conversation.of_untrusted(
            recorder.tokenizer, history, exchange.tools, recorder.history, self._prompt_size(history)
        )

    def _prompt_size(self, history: Sequence[Message]) -> int:
        return 0

    def _whole_history(self, ask: Ask) -> list[Message]:
        if not ask.previous_response_id:
            return ask.messages
        if not (node := next((node for node in self.tree if node.id == ask.previous_response_id), None)):
            raise Refusal("previous_response_id names no response that is known here", "previous_response_not_found")
        earlier = node.history
        if ask.messages[0]["role"] != "system":
            return earlier + ask.messages
        return [ask.messages[0], *earlier[earlier[0]["role"] == "system" :], *ask.messages[1:]]

    def _note_options(self, ask: Ask) -> None:
        """It may ask for fewer tokens, and for stop strings, as neither changes the probability of any token."""
        options, most = ask.options, self.recorder.sampling.get("max_tokens")
        if isinstance(most, int) and (ask.max_tokens or 0) > most:
            options = options | {"max_tokens": ask.max_tokens}
        for name, value in options.items():
            if value != (own := self.recorder.sampling.get(name)):
                instead = "ignored" if own is None else f"ignored in favour of the run's {own}"
                self.notices[name] = f"the agent asks for {name} {value!r:.80}, which is {instead}"
        if ask.tools and not self.parser.reads_calls:
            self.notices["tools"] = (
                "the agent offers tools, but the chat template writes no calls that can be read back, so none will be "
                "made. Set model.chat_template or model.response_template"
            )

    def _too_long(self, tokens: int) -> Refusal:
        """Clients know this fault by its wording."""
        message = f"prompt is too long: {tokens} tokens > {self.recorder.max_length - 1} maximum"
        return self._at_limit("length", Refusal(message, "context_length_exceeded"))

    def _at_limit(self, reason: str, refusal: Refusal) -> Refusal:
        self.limit = reason
        setting = "episode.max_turns" if reason == "max_turns" else "episode.max_tokens, or the model's context"
        self.notices[reason] = f"a call of the model was refused: {refusal} ({setting})"
        return refusal


def _ways(
    place: Place, messages: list[Message], gists: Sequence[Gist], tools: Sequence[Schema]
) -> Iterator[tuple[Place, Exchange]]:
    """To give the template this history, the most faithful first."""
    parent, start, cause = place
    replies = messages[start:]
    if parent and (replies or parent.is_cut) and begins_answer(messages):
        cause = cause or f"message {len(messages)} (assistant) begins the answer"
    elif parent and parent.answer:
        has_reasoning = bool(gists[start - 1].reasoning)
        answer = {key: value for key, value in parent.answer.items() if has_reasoning or key not in REASONING_KEYS}
        yield place, Exchange(parent.exchange, answer, replies)
        yield place, Exchange(parent.exchange, answer, _plain(replies))
        cause = cause or f"the chat template refuses to go on after message {start}"
    anew = Place(None, 0, cause)
    yield anew, Exchange(history=messages, tools=tools)
    plain = _plain(messages if messages[0]["role"] != "assistant" else [{"role": "user", "content": ""}, *messages])
    yield anew, Exchange(history=plain, tools=tools)
    yield anew, Exchange(history=_plain([{"role": "user", "content": spelt(tools)}, *plain]))


def _plain(messages: Sequence[Message]) -> list[Message]:
    """With only the two roles that every template takes, in turns."""

    def text(message: Message) -> str:
        calls = [spelt(call["function"]) for call in message.get("tool_calls", [])]
        return "\n".join(filter(None, [message["content"], *calls]))

    def merged(role: str, run: list[Message]) -> Message:
        images = {"images": images_of(run)} if images_of(run) else {}
        return {"role": role, "content": "\n\n".join(map(text, run))} | images

    runs = groupby(messages, lambda message: "assistant" if message["role"] == "assistant" else "user")
    return [merged(role, list(run)) for role, run in runs]


def _with_tool_names(messages: Sequence[Message]) -> list[Message]:
    """Some templates write a result under its tool's name, which no protocol sends."""
    names, named = dict[str, str](), []
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        is_result = message["role"] == "tool"
        named.append(message | {"name": names.get(message["tool_call_id"], "unknown")} if is_result else message)
    return named
