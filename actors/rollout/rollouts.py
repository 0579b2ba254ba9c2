"""Plays one episode of several turns: sample, route the calls or ask the environment, append what came back."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from actors.engines import Sample
from actors.rewards.worker import Score
from actors.tools.environment import Step
from actors.tools.pool import Session, ToolPool
from actors.tools.worker import Failure
from common.chat.conversation import Conversation
from common.chat.parsing import Parsed, Parser
from common.chat.template import Message, RenderError, tool_call, tool_reply
from common.config import EpisodeConfig
from common.data.examples import Example
from common.tokenizer.tokenizer import Tokenizer
from common.turns import Turn

CUT = "\n[cut: the rest was too long]"

Sampler = Callable[[Sequence[int], int, int], Awaitable[Sample]]  # the context, the turn's number, the room left


@dataclass(frozen=True)
class Exchange:
    """What came of one turn, from which a conversation in any template can go on."""

    message: Message
    replies: Sequence[Message]
    history: Sequence[Message] | None

    def continues(self, conversation: Conversation, ids: Sequence[int]) -> None:
        if self.history:
            conversation.restart([*self.history, *self.replies])
        else:
            conversation.extend(ids, self.message, self.replies)


@dataclass
class Played:
    turns: list[Turn] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)  # what followed the prompt, as rewards see it
    appended: str = ""  # to the prompt, by the environment
    exchanges: list[Exchange] = field(default_factory=list)
    finish_reason: str = "stop"
    calls: int = 0
    tool_errors: list[str] = field(default_factory=list)
    cut_replies: int = 0
    score: Score = field(default_factory=Score)  # the environment's
    environment: bytes | None = None  # a copy, for rewards that ask for it

    def add(self, context: Sequence[int], sample: Sample, text: str) -> None:
        self.turns.append(Turn(context, sample.token_ids, sample.logprobs, sample.versions))
        self.messages.append({"role": "assistant", "content": text})
        self.finish_reason = sample.finish_reason or "stop"

    def earn(self, reward: float | Failure | None) -> None:
        if isinstance(reward, Failure):
            self.score = Score(error=self.score.error or reward.detail)
        elif reward is not None and not self.score.error:
            self.score = Score((self.score.value or 0) + reward)

    @property
    def sampled(self) -> list[int]:
        return [token for turn in self.turns for token in turn.ids]


@dataclass(frozen=True)
class Dialogue:
    config: EpisodeConfig
    tokenizer: Tokenizer
    parser: Parser
    tools: ToolPool
    max_length: int
    copies_environment: bool = False

    async def play(self, row: Example, sample: Sampler) -> Played:
        played, session = Played(), Session(self.tools)
        conversation = await self._open(row, session, played)
        for number in range(self.config.max_turns):
            context = conversation.context
            answer = await sample(context, number, self.max_length - len(context))
            played.add(context, answer, self.tokenizer.text(answer.token_ids))
            if played.score.error:
                break
            parsed = self.parser.parse(answer.token_ids, context, row.tools)
            step = await self._respond(parsed, session, played)
            if not (step.reply or step.history):
                break
            if number + 1 == self.config.max_turns:
                played.finish_reason = "max_turns" if played.finish_reason == "stop" else played.finish_reason
                break
            replies = [self._bounded(reply, played) for reply in step.reply or [] if isinstance(reply, dict)]
            played.exchanges.append(Exchange(parsed.message, replies, step.history))
            try:
                played.exchanges[-1].continues(conversation, answer.token_ids)
            except RenderError as error:
                played.earn(Failure("", f"the chat template refuses the reply: {error}"))
                break
            if len(conversation.context) >= self.max_length:
                played.finish_reason = "length"
                break
            played.messages += replies or (step.history or [])[-1:]
        closed = await session.ask("close", self.copies_environment)
        if self.tools.toolkit.environments:
            reward, played.environment = (closed, None) if isinstance(closed, Failure) else closed
            played.earn(reward)
        return played

    async def _open(self, row: Example, session: Session, played: Played) -> Conversation:
        """If the environment fails here, the episode is one unscored turn, so that its group is still whole."""
        assert not isinstance(row.prompt, str)
        tokenizer, prompt = self.tokenizer, row.prompt
        text = None
        if self.tools.toolkit.environments:
            # As in TRL, the column that chose the environment is not passed to it.
            columns = {
                name: value for name, value in row.columns.items() if name != "environment" or not row.environment
            }
            text = await session.ask("open", row.environment, columns | {"prompt": prompt})
        if isinstance(text, Failure):
            played.earn(text)
        elif text:
            conversation = Conversation(tokenizer, prompt, row.tools, self.config.history, text)
            if len(conversation.context) < self.max_length:
                played.appended = text
                return conversation
            played.earn(Failure("", "the text from reset leaves no room for an answer; raise episode.max_tokens"))
        return Conversation(tokenizer, prompt, row.tools, self.config.history)

    async def _respond(self, parsed: Parsed, session: Session, played: Played) -> Step:
        if calls := [tool_call("unknown", {}, 0)] if parsed.error else parsed.message.get("tool_calls"):
            if not parsed.error:
                played.messages[-1]["tool_calls"] = calls
            replies = []
            for call in calls:  # in order, as they may share state
                result: str | Failure
                if parsed.error:
                    result = Failure(parsed.error, "a malformed call")
                else:
                    result = await session.ask("call", call["function"]["name"], call["function"]["arguments"])
                played.calls += 1
                if isinstance(result, Failure):
                    played.tool_errors.append(result.detail)
                    result = str({"error": result.message})
                replies.append(tool_reply(call, result))
            return Step() if session.is_lost else Step(replies)
        if not self.tools.toolkit.environments:
            return Step()
        step = await session.ask("step", played.messages[-1]["content"])
        played.earn(step if isinstance(step, Failure) else step.reward)
        return Step() if isinstance(step, Failure) else step

    def _bounded(self, reply: Message, played: Played) -> Message:
        limit, content = self.config.max_reply_tokens, reply.get("content", "")
        text = content[: 100 * limit].encode(errors="replace").decode()  # hardly any token is as long as that
        spans = self.tokenizer.spans(text)
        if len(spans) <= limit and len(text) == len(content):
            return reply | {"content": text}
        played.cut_replies += 1
        return reply | {"content": (text[: spans[limit][1][0]] if len(spans) > limit else text) + CUT}
