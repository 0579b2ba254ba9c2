"""Plays an episode by running the user's agent against the endpoint."""

import asyncio
import os
import secrets
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Self

import ray

from actors.agents.dialogue import Dialogue
from actors.agents.endpoint import Endpoint, Line
from actors.agents.protocols import Ask, message
from actors.agents.worker import Ending
from actors.rewards.worker import Score
from actors.rollout.episodes import Result
from actors.rollout.recorder import Recorder
from actors.rollout.tasks import GroupSettings
from actors.tools.pool import WorkerPool
from actors.tools.worker import Failure
from common.chat.parsing import Parser
from common.chat.parts import with_parts
from common.data.examples import Example
from common.images import ImageFile, converted
from common.trajectory import AGENT_ERROR

COMMANDS_AT_ONCE = 64
START_S = 5  # the longest that one command's start holds up the next


def _for_clients(example: Example) -> dict[str, object]:
    """Images are data URLs, and the prompt is as OpenAI's client takes it."""
    if isinstance(example.prompt, str) or not example.images:
        return example.columns | {"prompt": example.prompt}
    prompt = [with_parts(own, ImageFile.as_part) if "images" in own else own for own in example.prompt]
    return converted(example.columns, ImageFile.data_url) | {"prompt": prompt}


class AgentRollout:
    def __init__(self, settings: GroupSettings, parser: Parser, workers: WorkerPool) -> None:
        assert settings.agent
        self._settings, self._agent, self._parser, self._workers = settings, settings.agent, parser, workers
        most = self._agent.config.max_concurrency or (None if self._agent.code else COMMANDS_AT_ONCE)
        self._room = asyncio.Semaphore(most) if most else nullcontext()
        # Interpreters that all import their libraries at once would spend their time limit waiting for a core.
        self._starting = nullcontext() if self._agent.code else asyncio.Semaphore(len(os.sched_getaffinity(0)))
        self._lines: dict[str, Line] = {}  # by key
        self.endpoint = Endpoint(self._lines.get, self._agent.model, self._agent.config.max_body_mb)
        self._url = ""

    @classmethod
    async def serving(cls, settings: GroupSettings, parser: Parser, workers: WorkerPool) -> Self:
        rollout = cls(settings, parser, workers)
        port = await rollout.endpoint.start(host := rollout._agent.config.host)
        host = ray.util.get_node_ip_address() if host in ("0.0.0.0", "::") else host
        rollout._url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        return rollout

    async def __call__(self, example: Example, recorder: Recorder) -> Result:
        dialogue = Dialogue(recorder, self._parser, self._settings.episode.max_turns)
        async with self._room:
            ending = await self._act(_for_clients(example), dialogue)
        if is_empty := not recorder.turns:  # one token that does not train stands in, so that its group is still whole
            ending = replace(ending, failure=ending.failure or "it ended without an answer from the model")
            dialogue = Dialogue(recorder, self._parser, recorder.begun + 1, notices=dialogue.notices)
            await dialogue.answer(Ask(messages=[message("user", "")], max_tokens=1))
        result = Result(self._score(ending, dialogue.notices), {"results": ending.result} if ending.result else {})
        result.breaks, result.calls, result.notices = dialogue.finish(), dialogue.calls, list(dialogue.notices.items())
        # An agent that is refused a call will often raise. If that went unscored, no reward could teach brevity.
        if ending.failure and dialogue.limit and self._settings.rewards and not ending.has_hung:
            result.score, result.has_given_up = replace(result.score, error=None), True
        if is_empty:
            recorder.finish_reason = "stop"
        return result

    async def _act(self, row: dict[str, object], dialogue: Dialogue) -> Ending:
        workers, patience = self._workers, self._settings.episode.timeout_s
        async with self._starting:
            worker, key, line = await workers.join(), f"sk-{secrets.token_hex(24)}", Line(dialogue)
            self._lines[key] = line
            acting = asyncio.create_task(workers.ask(worker, "act", key, row, self._url, is_timed=False))
            acting.add_done_callback(lambda _: line.has_called.set())
            with suppress(TimeoutError):
                await asyncio.wait_for(line.has_called.wait(), min(START_S, patience))
        while not acting.done() and line.idle_s < patience:
            await asyncio.wait([acting], timeout=patience - line.idle_s)
        self._lines.pop(key).close()
        if has_hung := not acting.done():
            await workers.ask(worker, "stop", key)
        ending = Ending(failure=answer.detail) if isinstance(answer := await acting, Failure) else answer
        await workers.leave(worker, ending.taints)
        if line.failure:
            raise line.failure
        cause = f"it neither called the model nor ended in {patience:g} s (episode.timeout_s)"
        return replace(ending, failure=cause, has_hung=True) if has_hung else ending

    def _score(self, ending: Ending, notices: dict[str, str]) -> Score:
        if ending.failure:
            if ending.output:
                kind = ending.output.rpartition("\n")[2].partition(":")[0][:40]
                notices[ending.failure + kind] = f"the agent failed, as {ending.failure}:\n{ending.output}"
            return Score(error=ending.failure, extras={AGENT_ERROR: ending.output or ending.failure})
        if ending.number is not None and self._agent.config.reward is None and not self._agent.gives_reward:
            notices["reward"] = "the agent printed a number, which is not taken as a reward; set agent.reward to say"
        if (
            ending.number is None
            and ending.kind != "NoneType"
            and self._agent.gives_reward
            and not self._settings.rewards
        ):
            notices["result"] = f"the agent's result is a {ending.kind}. It is no number, so it is no reward"
        return Score(ending.number if self._agent.gives_reward else None)
