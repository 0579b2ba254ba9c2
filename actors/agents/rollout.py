"""Plays an episode by running the user's agent against the endpoint."""

import asyncio
import secrets
from contextlib import nullcontext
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
from common.data.examples import Example

COMMANDS_AT_ONCE = 64


class AgentRollout:
    def __init__(self, settings: GroupSettings, parser: Parser, workers: WorkerPool) -> None:
        assert settings.agent
        self._settings, self._agent, self._parser, self._workers = settings, settings.agent, parser, workers
        most = self._agent.config.max_concurrency or (None if self._agent.code else COMMANDS_AT_ONCE)
        self._room = asyncio.Semaphore(most) if most else nullcontext()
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
            ending = await self._act(example.columns | {"prompt": example.prompt}, dialogue)
        if not recorder.turns and not ending.failure:
            ending = replace(ending, failure="it ended without an answer from the model")
        result = Result(self._score(ending, dialogue), {"results": ending.result} if ending.result else {})
        if not recorder.turns:
            await _stand_in(dialogue)
        result.breaks, result.calls, result.notices = dialogue.finish(), dialogue.calls, list(dialogue.notices.items())
        return result

    async def _act(self, row: dict[str, object], dialogue: Dialogue) -> Ending:
        workers, patience = self._workers, self._settings.episode.timeout_s
        worker, key, line = await workers.join(), f"sk-{secrets.token_hex(24)}", Line(dialogue)
        self._lines[key] = line
        acting = asyncio.create_task(workers.ask(worker, "act", key, row, self._url, is_timed=False))
        while not acting.done() and line.idle_s < patience:
            await asyncio.wait([acting], timeout=patience - line.idle_s)
        self._lines.pop(key).close()
        if has_hung := not acting.done():
            await workers.ask(worker, "stop", key)
        ending = Ending(failure=lost.detail) if isinstance(lost := await acting, Failure) else lost
        await workers.leave(worker, ending.taints)
        if line.failure:
            raise line.failure
        if has_hung:
            return replace(
                ending, failure=f"it neither called the model nor ended in {patience:g} s (episode.timeout_s)"
            )
        return ending

    def _score(self, ending: Ending, dialogue: Dialogue) -> Score:
        notices = dialogue.notices
        if ending.failure:
            # An agent that is refused a call will often raise. If that went unscored, no reward could teach brevity.
            if dialogue.limit and dialogue.recorder.turns and self._settings.rewards:
                return Score()
            if ending.output:
                kind = ending.output.rpartition("\n")[2].partition(":")[0][:40]
                notices[ending.failure + kind] = f"the agent failed, as {ending.failure}:\n{ending.output}"
            return Score(error=ending.failure, extras={"agent_error": ending.output} if ending.output else {})
        if ending.number is not None and self._agent.config.reward is None and not self._agent.gives_reward:
            notices["reward"] = "the agent printed a number, which is not taken as a reward; set agent.reward to say"
        return Score(ending.number if self._agent.gives_reward else None)


async def _stand_in(dialogue: Dialogue) -> None:
    """One token that does not train, for an episode that has none, so that its group is still whole."""
    dialogue.recorder.begun, limit = 0, dialogue.limit
    await dialogue.answer(Ask(messages=[message("user", "")], max_tokens=1))
    dialogue.recorder.finish_reason = limit or "stop"
