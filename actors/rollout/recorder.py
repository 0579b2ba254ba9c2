"""Records one episode: it calls the engine for each turn, and extends the sampled IDs with what was said back."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field

from actors.engines import Sample
from common.chat.conversation import Conversation
from common.chat.template import Message, Schema
from common.config import History
from common.data.examples import Example
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import Prefix, Turn

# The context, the turn's number, the most tokens, and further strings to stop at.
Sampler = Callable[[Sequence[int], int, int, Sequence[str]], Awaitable[Sample]]


@dataclass(frozen=True, eq=False)
class Exchange:
    """How a turn's context came about, so that a conversation in any template can do the same."""

    parent: "Exchange | None" = None  # that of the turn which it follows
    message: Message = field(default_factory=dict)  # that turn itself
    replies: Sequence[Message] = ()
    history: Sequence[Message] | None = None  # replaces all that came before the replies
    tools: Sequence[Schema] = ()  # of an agent's history

    def continues(self, conversation: Conversation, ids: Sequence[int]) -> Conversation:
        """From the parent's conversation, which stays as it is, and the IDs of its turn."""
        conversation = conversation.fork()
        if self.history:
            conversation.restart([*self.history, *self.replies])
        else:
            conversation.extend(ids, self.message, self.replies)
        return conversation


@dataclass
class Recorder:
    example: Example
    tokenizer: Tokenizer
    context: Sequence[int]  # what the next turn is sampled from
    sample: Sampler
    history: History
    max_length: int
    sampling: Mapping[str, float | None] = field(default_factory=dict)  # the settings that `sample` has
    turns: list[Turn] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)  # what followed the prompt, as rewards see it
    exchanges: list[Exchange] = field(default_factory=list)  # one for each turn
    appended: Message | None = None  # to the prompt
    finish_reason: str = "stop"
    prefilled: int = 0
    begun: int = 0  # turns, of which an agent may have several under way
    last_context: Sequence[int] = ()  # that of the last message
    _next: Exchange = field(default_factory=Exchange)
    _conversation: Conversation | None = None  # one turn needs none

    @property
    def sampled(self) -> list[int]:
        return [token for turn in self.turns for token in turn.ids]

    async def generate(self) -> Turn:
        """Samples the next turn, and appends it."""
        return (await self.take_turn(Prefix.of(self.context, self.last_context), self._next))[0]

    async def take_turn(
        self, context: Sequence[int], exchange: Exchange, most: int | None = None, stop: Sequence[str] = ()
    ) -> tuple[Turn, str]:
        """The same from any context, for an episode that branches. It also says why the turn ended."""
        self.begun, room = self.begun + 1, self.max_length - len(context)
        sample = await self.sample(context, self.begun - 1, min(room, most or room), stop)
        self.prefilled, self.last_context = self.prefilled + sample.prefilled, context
        self.turns.append(sample.as_turn(context))
        self.exchanges.append(exchange)
        self.messages += exchange.replies or (exchange.history or [])[-1:] if self.messages else []
        self.messages.append({"role": "assistant", "content": self.tokenizer.text(sample.token_ids)})
        if self.finish_reason == "stop":  # an episode is cut if any of its turns is
            self.finish_reason = sample.finish_reason or "stop"
        return self.turns[-1], sample.finish_reason or "stop"

    def append_to_prompt(self, content: Message) -> bool:
        """Before the first turn. It changes nothing, and returns False, if no room for an answer would be left."""
        conversation = self._open(content)
        if has_room := len(conversation.context) < self.max_length:
            self._conversation, self.context, self.appended = conversation, conversation.context, content
        return has_room

    def reply(self, message: Message, replies: Sequence[Message], history: Sequence[Message] | None = None) -> bool:
        """Answers the last turn. Returns whether there is room for another, and may raise `RenderError`."""
        self._next = Exchange(self.exchanges[-1], message, replies, history)
        self._conversation = self._next.continues(self._conversation or self._open(None), self.turns[-1].ids)
        self.context = self._conversation.context
        if len(self.context) >= self.max_length:
            self.finish_reason = "length"
        return len(self.context) < self.max_length

    def _open(self, appended: Message | None) -> Conversation:
        assert not isinstance(self.example.prompt, str)
        return Conversation(self.tokenizer, self.example.prompt, self.example.tools, self.history, appended)


def stop_watch(tokenizer: Tokenizer, stops: Sequence[str]) -> Callable[[Sequence[int]], bool] | None:
    """Tells an engine whether a sample has just completed one of the strings."""
    # A token has at least one byte. The margin covers a first token that decodes differently out of context.
    size = max((len(stop.encode(errors="replace")) for stop in stops), default=0) + 4

    def has_stop(ids: Sequence[int]) -> bool:
        tail = tokenizer.text(ids[-size:])
        return any(stop in tail for stop in stops)

    return has_stop if stops else None
