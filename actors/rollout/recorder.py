"""Records one episode: it calls the engine for each turn, and extends the sampled IDs with what was said back."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from actors.engines import Sample
from common.chat.conversation import Conversation
from common.chat.template import Message
from common.config import History
from common.data.examples import Example
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import Prefix, Turn

Sampler = Callable[[Sequence[int], int, int], Awaitable[Sample]]  # the context, the turn's number, the room left


@dataclass(frozen=True)
class Exchange:
    """What came of one turn, from which a conversation in any template can go on."""

    message: Message  # the turn itself
    replies: Sequence[Message]
    history: Sequence[Message] | None = None  # replaces all that came before the replies

    def continues(self, conversation: Conversation, ids: Sequence[int]) -> None:
        if self.history:
            conversation.restart([*self.history, *self.replies])
        else:
            conversation.extend(ids, self.message, self.replies)


@dataclass
class Recorder:
    example: Example
    tokenizer: Tokenizer
    context: Sequence[int]  # what the next turn is sampled from
    sample: Sampler
    history: History
    max_length: int
    turns: list[Turn] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)  # what followed the prompt, as rewards see it
    exchanges: list[Exchange] = field(default_factory=list)
    appended: str = ""  # to the prompt
    finish_reason: str = "stop"
    prefilled: int = 0
    _conversation: Conversation | None = None  # one turn needs none

    @property
    def sampled(self) -> list[int]:
        return [token for turn in self.turns for token in turn.ids]

    async def generate(self) -> Turn:
        """Samples the next turn, and appends it."""
        sample = await self.sample(self.context, len(self.turns), self.max_length - len(self.context))
        self.prefilled += sample.prefilled
        self.turns.append(sample.as_turn(Prefix.of(self.context, self.turns[-1].context if self.turns else ())))
        self.messages.append({"role": "assistant", "content": self.tokenizer.text(sample.token_ids)})
        if self.finish_reason != "length":  # an episode is cut if any of its turns is
            self.finish_reason = sample.finish_reason or "stop"
        return self.turns[-1]

    def append_to_prompt(self, text: str) -> bool:
        """Before the first turn. It changes nothing, and returns False, if no room for an answer would be left."""
        conversation = self._open(text)
        if has_room := len(conversation.context) < self.max_length:
            self._conversation, self.context, self.appended = conversation, conversation.context, text
        return has_room

    def reply(self, exchange: Exchange) -> bool:
        """Answers the last turn. Returns whether there is room for another, and may raise `RenderError`."""
        self._conversation = self._conversation or self._open("")
        self.exchanges.append(exchange)
        exchange.continues(self._conversation, self.turns[-1].ids)
        self.context = self._conversation.context
        if len(self.context) >= self.max_length:
            self.finish_reason = "length"
            return False
        self.messages += exchange.replies or (exchange.history or [])[-1:]
        return True

    def _open(self, appended: str) -> Conversation:
        assert not isinstance(self.example.prompt, str)
        return Conversation(self.tokenizer, self.example.prompt, self.example.tools, self.history, appended)
