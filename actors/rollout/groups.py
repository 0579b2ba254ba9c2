"""Runs one group: plays an episode for each seed, has them scored, and builds the trajectories."""

import asyncio
import json
import time
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import TypeVar

from actors.engines import Engine, Request, Sample
from actors.rewards.pool import RewardPool
from actors.rewards.worker import COPIED, Call, Score
from actors.rollout.episodes import Result, Rollout, one_turn
from actors.rollout.recorder import Recorder, stop_watch
from actors.rollout.tasks import Answer, GroupReport, GroupSettings, GroupTask, ToolUse
from actors.teacher.scorer import TeacherScorer
from common.chat.prompts import prompt_ids
from common.config import AGENT, ENVIRONMENT
from common.groups import derive_seed
from common.tokenizer.drift import Drift
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import Episode, Group, to_sequences

EPISODES_FOR_DRIFT = 2  # of each group
TAIL_TOKENS = 32  # enough to spell any tag that a prompt ends with

T = TypeVar("T")


@dataclass(frozen=True)
class GroupRunner:
    settings: GroupSettings
    tokenizer: Tokenizer
    engine: Engine
    max_length: int
    rewards: RewardPool
    rollout: Rollout = one_turn
    teacher: TeacherScorer | None = None

    async def play(self, task: GroupTask, rollout: Rollout) -> tuple[list[Recorder], list[Result]]:
        async def sample(seed: int, context: Sequence[int], turn: int, room: int, stop: Sequence[str]) -> Sample:
            seeds = (seed if rollout is one_turn else derive_seed(seed, turn),)
            watch, most = stop_watch(self.tokenizer, [*self.settings.stop, *stop]), min(room, task.max_tokens)
            request = Request(
                tuple(context), seeds, most, task.temperature, watch, task.id.step, task.top_p, task.top_k
            )
            request = replace(request, episode=None if rollout is one_turn else seed)
            return (await self.engine.generate(request))[0]

        prompt, history = prompt_ids(self.tokenizer, task.example), self.settings.episode.history
        sampling = {name: getattr(task, name) for name in ("temperature", "top_p", "top_k", "max_tokens")}
        recorders = [
            Recorder(task.example, self.tokenizer, prompt, partial(sample, seed), history, self.max_length, sampling)
            for seed in task.seeds
        ]
        return recorders, await asyncio.gather(*(rollout(task.example, recorder) for recorder in recorders))

    async def run(self, task: GroupTask) -> tuple[Group, GroupReport]:
        seconds: dict[str, float] = {}

        async def timed(phase: str, work: Awaitable[T]) -> T:
            started, result = time.perf_counter(), await work
            seconds[phase] = time.perf_counter() - started
            return result

        recorders, results = await timed("generation", self.play(task, self.rollout))
        columns = _reward_columns(task, recorders, results, ["results"] if self.settings.agent else [])
        scoring = asyncio.gather(*(self.rewards.score(Call(n, columns, task.state)) for n in self.settings.rewards))
        teaching = asyncio.create_task(timed("teacher", self.teacher.score(recorders))) if self.teacher else None
        outcomes, distance = await timed("rewards", scoring), await teaching if teaching else None
        if distance and (task.temperature, task.top_p, task.top_k) != (1, 1, None):
            distance = replace(distance, bytes=0, nats=0)  # the samples are not from the student's own distribution

        by_reward = {name: outcome.scores for name, outcome in zip(self.settings.rewards, outcomes, strict=True)}
        if self.settings.toolkit.environments:
            by_reward[ENVIRONMENT] = [result.score for result in results]
        if self.settings.agent and any(result.score != Score() for result in results):
            lowest = min(0, *(result.score.value or 0 for result in results))  # so that giving up never pays
            by_reward[AGENT] = [replace(r.score, value=lowest or None) if r.has_given_up else r.score for r in results]
        has_turns = self.rollout is not one_turn
        episodes = [
            self._episode(recorder, result, {name: scores[index] for name, scores in by_reward.items()})
            for index, (recorder, result) in enumerate(zip(recorders, results, strict=True))
        ]
        if task.wants_answers:  # they go to the run loop
            episodes = [episode.without_pixels() for episode in episodes]
        sampled = [recorder.sampled for recorder in recorders]
        group = Group(task.id, task.example.id, tuple(episodes), task.example.task, task.example.answer)
        report = GroupReport(
            rewards=[episode.reward for episode in episodes],
            reward_values={name: [score.value for score in scores] for name, scores in by_reward.items()},
            tokens=sum(episode.tokens for episode in episodes),
            lengths=list(map(len, sampled)),
            prefilled=sum(recorder.prefilled for recorder in recorders),
            truncated=[recorder.finish_reason == "length" for recorder in recorders],
            errors=[(name, score.error) for name, scores in by_reward.items() for score in scores if score.error],
            logged=[entry for outcome in outcomes for entry in outcome.logged],
            tag_counts={tag: sum(token in ids for ids in sampled) for tag, token in self.tokenizer.frozen.tags.items()},
            distinct=len(set(map(tuple, sampled))),
            distinct_bigrams=list(map(_distinct_bigrams, recorders)),
            drift=Drift.of(self.tokenizer, [turn.ids for r in recorders[:EPISODES_FOR_DRIFT] for turn in r.turns]),
            tool_use=sum(map(_tool_use, recorders, results, episodes), ToolUse()) if has_turns else None,
            distance=distance,
            answers=list(map(_answer, recorders, episodes)) if task.wants_answers else [],
            seconds=seconds,
            prompt_id=task.example.id,
            task=task.example.task,
            group=group if task.wants_answers else None,
        )
        return group, report

    def _episode(self, recorder: Recorder, result: Result, scores: Mapping[str, Score]) -> Episode:
        row = recorder.example
        completion = recorder.messages[0]["content"] if isinstance(row.prompt, str) else recorder.messages
        appended = recorder.appended["content"] if recorder.appended else ""
        told = {"prompt": row.prompt, "appended": appended, "completion": completion, "tools": row.tools}
        told |= {"breaks": result.breaks} if any(result.breaks) else {}
        is_masked = self.settings.mask_truncated and recorder.finish_reason == "length"
        return Episode(
            sequences=to_sequences(recorder.turns),
            reward=total_reward(self.settings.weights, scores),
            trainable=not (is_masked or (self.settings.agent and result.score.error)),
            finish_reason=recorder.finish_reason,
            reward_values=dict.fromkeys(self.settings.all_rewards) | {name: s.value for name, s in scores.items()},
            extras={name: value for score in scores.values() for name, value in score.extras.items()},
            turn_rewards=[result.turn_rewards.get(index, 0.0) for index in range(len(recorder.turns))],
            transcript=json.dumps(told, default=str),
        )


def total_reward(weights: Mapping[str, float], scores: Mapping[str, Score]) -> float | None:
    """A function that abstains drops out of the sum. One that fails leaves no sum, or failure would count as 0."""
    terms = [weights[name] * score.value for name, score in scores.items() if score.value is not None]
    return sum(terms) if terms and not any(score.error for score in scores.values()) else None


def _reward_columns(
    task: GroupTask, recorders: Sequence[Recorder], results: Sequence[Result], promised: Sequence[str]
) -> dict[str, list]:
    shared = task.example.columns | {"prompts": task.example.prompt}
    is_chat = not isinstance(recorders[0].example.prompt, str)
    columns: dict[str, list] = {name: [value] * len(recorders) for name, value in shared.items()} | {
        "completions": [recorder.messages if is_chat else recorder.messages[0]["content"] for recorder in recorders],
        "prompt_tails": [r.tokenizer.decode(r.last_context[-TAIL_TOKENS:]) for r in recorders],
        "completion_ids": [recorder.sampled for recorder in recorders],
        "finish_reasons": [recorder.finish_reason for recorder in recorders],
    }
    copied = {*promised, *(name for result in results for name in result.copies)}
    return columns | {COPIED + name: [result.copies.get(name) for result in results] for name in copied}


def _distinct_bigrams(recorder: Recorder) -> float | None:
    words = " ".join(message["content"] for message in recorder.messages if message["role"] == "assistant").split()
    return len(set(pairwise(words))) / (len(words) - 1) if len(words) > 1 else None


def _answer(recorder: Recorder, episode: Episode) -> Answer:
    *earlier, last = recorder.messages
    return Answer(last["content"], recorder.sampled, recorder.finish_reason, episode.extras, earlier, episode.sequences)


def _tool_use(recorder: Recorder, result: Result, episode: Episode) -> ToolUse:
    at_limit, errors = recorder.finish_reason == "max_turns", tuple(result.tool_errors)
    counts = len(recorder.turns), len(episode.sequences), at_limit, result.calls, errors, result.cut_replies
    return ToolUse(*counts, len(result.breaks[1:]), tuple(filter(None, result.breaks)), tuple(result.notices))
