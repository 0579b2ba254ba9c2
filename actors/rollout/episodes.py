"""The ways to play an episode. Each is an async function from an example and a recorder to a result."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from actors.rewards.worker import Score
from actors.rollout.recorder import Recorder
from actors.tools.environment import Step
from actors.tools.pool import Session, ToolPool
from actors.tools.worker import Failure
from common.chat.parsing import Parsed, Parser
from common.chat.parts import content_of, parts_of, without_images
from common.chat.template import Message, RenderError, tool_call, tool_reply
from common.config import EpisodeConfig
from common.data.examples import Example
from common.images import ImageFile
from common.tokenizer.tokenizer import Tokenizer

CUT = "\n[cut: the rest was too long]"
LEFT_OUT = "[an image was left out]"


@dataclass
class Result:
    """What came of an episode, besides the turns that its recorder has."""

    score: Score = field(default_factory=Score)  # the environment's, or the agent's
    copies: dict[str, bytes] = field(default_factory=dict)  # for rewards, by keyword: an environment, an agent's result
    calls: int = 0
    tool_errors: list[str] = field(default_factory=list)
    cut_replies: int = 0
    turn_rewards: dict[int, float] = field(default_factory=dict)  # the environment's, by the turn's index
    has_given_up: bool = False  # an agent that failed at a limit, and so returned no reward
    breaks: list[str | None] = field(default_factory=list)  # for each of an agent's turns, why it was not spliced
    notices: list[tuple[str, str]] = field(default_factory=list)  # a topic, and what the user is told once about it

    def earn(self, reward: float | Failure | None) -> None:
        if isinstance(reward, Failure):
            self.score = Score(error=self.score.error or reward.detail)
        elif reward is not None and not self.score.error:
            self.score = Score((self.score.value or 0) + reward)


Rollout = Callable[[Example, Recorder], Awaitable[Result]]


async def one_turn(example: Example, recorder: Recorder) -> Result:
    await recorder.generate()
    return Result()


@dataclass(frozen=True)
class ToolLoop:
    """Several turns. The tools answer one that calls them, and the environment, if there is one, any other."""

    config: EpisodeConfig
    parser: Parser
    tools: ToolPool
    copies_environment: bool = False

    async def __call__(self, example: Example, recorder: Recorder) -> Result:
        result, session = Result(), Session(self.tools)
        if self.tools.toolkit.environments:
            await _reset(example, recorder, session, result)
        while await self._play_turn(example, recorder, session, result):
            pass
        reward, copy = await session.close(self.copies_environment)
        if self.tools.toolkit.environments:
            result.copies = {"environments": copy} if copy else {}
            result.earn(reward)
        return result

    async def _play_turn(self, example: Example, recorder: Recorder, session: Session, result: Result) -> bool:
        """Returns whether another follows."""
        turn = await recorder.generate()
        if result.score.error:
            return False
        parsed = self.parser.parse(turn.ids, turn.context, example.tools)
        step = await self._respond(parsed, recorder.messages[-1], session, result)
        if step.reward:
            result.turn_rewards[len(recorder.turns) - 1] = step.reward
        if not (step.reply or step.history):
            return False
        if len(recorder.turns) == self.config.max_turns:
            recorder.finish_reason = "max_turns" if recorder.finish_reason == "stop" else recorder.finish_reason
            return False
        replies = [self._bounded(r, recorder.tokenizer, result) for r in step.reply or [] if isinstance(r, dict)]
        try:
            return recorder.reply(parsed.message, replies, step.history)
        except RenderError as error:
            result.earn(Failure("", f"the chat template refuses the reply: {error}"))
            return False

    async def _respond(self, parsed: Parsed, said: Message, session: Session, result: Result) -> Step:
        if calls := [tool_call("unknown", {}, 0)] if parsed.error else parsed.message.get("tool_calls"):
            if not parsed.error:
                said["tool_calls"] = calls
            replies = []
            for call in calls:  # in order, as they may share state
                answer: Message | Failure
                if parsed.error:
                    answer = Failure(parsed.error, "a malformed call")
                else:
                    answer = await session.ask("call", call["function"]["name"], call["function"]["arguments"])
                result.calls += 1
                if isinstance(answer, Failure):
                    result.tool_errors.append(answer.detail)
                    answer = {"content": str({"error": answer.message})}
                replies.append(tool_reply(call, "") | answer)
            return Step() if session.is_lost else Step(replies)
        if not self.tools.toolkit.environments:
            return Step()
        step = await session.ask("step", said["content"])
        result.earn(step if isinstance(step, Failure) else step.reward)
        return Step() if isinstance(step, Failure) else step

    def _bounded(self, reply: Message, tokenizer: Tokenizer, result: Result) -> Message:
        """The limit is on its text. Its images all stay."""
        left, parts, is_cut = self.config.max_reply_tokens, list[str | ImageFile](), False
        for part in parts_of(reply := _shown(reply, tokenizer, result)):
            if isinstance(part, ImageFile):
                parts.append(part)
            elif not is_cut:
                text = part[: 100 * left].encode(errors="replace").decode()  # hardly any token is as long as that
                spans = tokenizer.spans(text)
                is_cut = len(spans) > left or len(text) < len(part)
                parts.append((text[: spans[left][1][0]] if len(spans) > left else text) + (CUT if is_cut else ""))
                left -= len(spans)
        result.cut_replies += is_cut
        return reply | content_of(parts)


def _shown(message: Message, tokenizer: Tokenizer, result: Result) -> Message:
    """As the model can take it."""
    if "images" not in message or tokenizer.frozen.takes_images:
        return message
    result.notices.append(
        ("images", "a reply has an image, which is left out. To show it, set model.image_processor: {}")
    )
    texts = (part if isinstance(part, str) else LEFT_OUT for part in parts_of(message))
    return without_images(message) | content_of(texts, "\n")


async def _reset(example: Example, recorder: Recorder, session: Session, result: Result) -> None:
    """If the environment fails here, the episode is one unscored turn, so that its group is still whole."""
    # As in TRL, the column that chose the environment is not passed to it.
    row = {name: value for name, value in example.columns.items() if name != "environment" or not example.environment}
    opening = await session.ask("open", example.environment, row | {"prompt": example.prompt})
    try:
        if isinstance(opening, Failure):
            result.earn(opening)
        elif opening and not recorder.append_to_prompt(_shown(opening, recorder.tokenizer, result)):
            result.earn(Failure("", "the text from reset leaves no room for an answer; raise episode.max_tokens"))
    except RenderError as error:
        result.earn(Failure("", f"the chat template refuses what reset returned: {error}"))
