"""Plays one group: renders its prompt, samples, has the samples scored, and builds the trajectories."""

import asyncio
import time
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import TypeVar

from actors.engines import Engine, Request, Sample
from actors.rewards.pool import RewardPool
from actors.rewards.worker import COPIES, Call, Score
from actors.rollout.rollouts import Dialogue, Played
from actors.rollout.tasks import Answer, Distance, GroupReport, GroupTask, ToolUse
from actors.teacher.scorer import Grader
from common.chat.prompts import prompt_ids
from common.config import ENVIRONMENT, Config
from common.groups import derive_seed
from common.tokenizer.drift import Drift
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import Episode, Group
from common.turns import to_rows

EPISODES_FOR_DRIFT = 2  # of each group

Result = TypeVar("Result")


@dataclass(frozen=True)
class Player:
    config: Config
    tokenizer: Tokenizer
    engine: Engine
    rewards: RewardPool
    dialogue: Dialogue | None = None
    grader: Grader | None = None

    async def sample(self, task: GroupTask) -> tuple[list[int], list[Sample]]:
        prompt = prompt_ids(self.tokenizer, task.row)
        return prompt, await self._generate(task, prompt, task.seeds, task.max_tokens)

    async def play(self, task: GroupTask) -> tuple[Group, GroupReport]:
        started = time.perf_counter()
        plays = await self._play_all(task)
        played_at = time.perf_counter()
        columns = _reward_columns(task, plays)
        calls = [Call(reward.name, columns, task.state) for reward in self.config.rewards]
        (outcomes, rewards_s), (distance, teacher_s) = await asyncio.gather(
            _timed(asyncio.gather(*map(self.rewards.score, calls))), _timed(self._grade(task, plays))
        )
        episodes, errors = [], []
        for index, played in enumerate(plays):
            scores = {call.reward: outcome.scores[index] for call, outcome in zip(calls, outcomes, strict=True)}
            scores |= {ENVIRONMENT: played.score} if self.config.environment else {}
            errors += [(name, score.error) for name, score in scores.items() if score.error]
            episodes.append(
                Episode(
                    rows=to_rows(played.turns),
                    reward=total_reward(self.config.reward_weights, scores),
                    trainable=not (self.config.train.mask_truncated and played.finish_reason == "length"),
                    finish_reason=played.finish_reason,
                    reward_values={name: score.value for name, score in scores.items()},
                    extras={name: value for score in scores.values() for name, value in score.extras.items()},
                )
            )
        sampled = columns["completion_ids"]
        report = GroupReport(
            rewards=[episode.reward for episode in episodes],
            reward_values={name: [e.reward_values[name] for e in episodes] for name in self.config.reward_weights},
            tokens=sum(len(row.token_ids) for episode in episodes for row in episode.rows),
            lengths=list(map(len, sampled)),
            truncated=[played.finish_reason == "length" for played in plays],
            errors=errors,
            logged=[entry for outcome in outcomes for entry in outcome.logged],
            tag_counts={tag: sum(token in ids for ids in sampled) for tag, token in self.tokenizer.frozen.tags.items()},
            distinct=len(set(map(tuple, sampled))),
            drift=Drift.of(self.tokenizer, [t.ids for played in plays[:EPISODES_FOR_DRIFT] for t in played.turns]),
            tool_use=_tool_use(plays, episodes) if self.dialogue else None,
            answers=list(map(_answer, plays, episodes)) if task.wants_answers else [],
            generation_s=played_at - started,
            rewards_s=rewards_s,
            teacher_s=teacher_s,
            distance=distance,
            distinct_bigrams=[share for played in plays if (share := _distinct_bigrams(played)) is not None],
        )
        return Group(task.id, task.row.id, tuple(episodes)), report

    async def _grade(self, task: GroupTask, plays: Sequence[Played]) -> Distance | None:
        if not self.grader:
            return None
        distance = await self.grader.grade(task.row, plays)
        # Any other samples, and their logprobs, are not those of the student's own distribution.
        is_plain = (task.temperature, task.top_p, task.top_k) == (1, 1, None)
        return distance if is_plain else replace(distance, bytes=0, nats=0)

    async def _play_all(self, task: GroupTask) -> list[Played]:
        if self.dialogue:
            return await asyncio.gather(
                *(self.dialogue.play(task.row, partial(self._turn, task, s)) for s in task.seeds)
            )
        prompt, samples = await self.sample(task)
        plays = [Played() for _ in samples]
        for played, sample in zip(plays, samples, strict=True):
            played.add(prompt, sample, self.tokenizer.text(sample.token_ids))
        return plays

    async def _turn(self, task: GroupTask, seed: int, context: Sequence[int], number: int, room: int) -> Sample:
        [sample] = await self._generate(task, context, (derive_seed(seed, number),), min(room, task.max_tokens))
        return sample

    async def _generate(self, task: GroupTask, ids: Sequence[int], seeds: tuple[int, ...], most: int) -> list[Sample]:
        watch = self._has_stop_string if self.config.rollout.stop else None
        return await self.engine.generate(
            Request(tuple(ids), seeds, most, task.temperature, watch, task.id.step, task.top_p, task.top_k)
        )

    def _has_stop_string(self, ids: Sequence[int]) -> bool:
        stops = self.config.rollout.stop
        # A token has at least one byte. The margin covers a first token that decodes differently out of context.
        tail = self.tokenizer.text(ids[-(max(len(stop.encode()) for stop in stops) + 4) :])
        return any(stop in tail for stop in stops)


async def _timed(work: Awaitable[Result]) -> tuple[Result, float]:
    started = time.perf_counter()
    return await work, time.perf_counter() - started


def _distinct_bigrams(played: Played) -> float | None:
    words = " ".join(message["content"] for message in played.messages if message["role"] == "assistant").split()
    return len(set(pairwise(words))) / (len(words) - 1) if len(words) > 1 else None


def total_reward(weights: dict[str, float], scores: dict[str, Score]) -> float | None:
    """A function that abstains drops out of the sum. One that fails leaves no sum, or failure would count as 0."""
    terms = [weights[name] * score.value for name, score in scores.items() if score.value is not None]
    return sum(terms) if terms and not any(score.error for score in scores.values()) else None


def _reward_columns(task: GroupTask, plays: Sequence[Played]) -> dict[str, list]:
    shared = task.row.columns | {"prompts": task.row.prompt}
    is_chat = not isinstance(task.row.prompt, str)
    columns: dict[str, list] = {name: [value] * len(plays) for name, value in shared.items()} | {
        "completions": [played.messages if is_chat else played.messages[0]["content"] for played in plays],
        "completion_ids": [played.sampled for played in plays],
        "finish_reasons": [played.finish_reason for played in plays],
    }
    copies = [played.environment for played in plays]
    return columns | {COPIES: copies} if any(copies) else columns


def _answer(played: Played, episode: Episode) -> Answer:
    earlier = played.messages[:-1]
    return Answer(
        played.messages[-1]["content"], played.sampled, played.finish_reason, episode.extras, earlier, episode.rows
    )


def _tool_use(plays: Sequence[Played], episodes: Sequence[Episode]) -> ToolUse:
    return ToolUse(
        turns=sum(len(played.turns) for played in plays),
        rows=sum(len(episode.rows) for episode in episodes),
        at_turn_limit=sum(played.finish_reason == "max_turns" for played in plays),
        calls=sum(played.calls for played in plays),
        errors=[error for played in plays for error in played.tool_errors],
        cut_replies=sum(played.cut_replies for played in plays),
    )
