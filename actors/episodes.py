"""Plays one group: renders its prompt, samples, has the samples scored, and builds the trajectories."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from actors.engines import Engine, Request, Sample
from actors.reward_pool import RewardPool
from actors.reward_worker import Call, Score
from actors.tasks import Answer, GroupReport, GroupTask
from common.chat import prompt_ids
from common.config import Config, RewardConfig
from common.tokenizer import Tokenizer
from common.trajectory import Episode, Group, Row


@dataclass(frozen=True)
class Player:
    config: Config
    tokenizer: Tokenizer
    engine: Engine
    rewards: RewardPool

    async def sample(self, task: GroupTask) -> tuple[list[int], list[Sample]]:
        prompt = prompt_ids(self.tokenizer, task.row)
        watch = self._has_stop_string if self.config.rollout.stop else None
        request = Request(tuple(prompt), task.seeds, task.max_tokens, task.temperature, watch, task.top_p, task.top_k)
        return prompt, await self.engine.generate(request)

    async def play(self, task: GroupTask) -> tuple[Group, GroupReport]:
        started = time.perf_counter()
        prompt, samples = await self.sample(task)
        sampled = time.perf_counter()
        texts = [self.tokenizer.text(sample.token_ids) for sample in samples]
        rewards = self.config.rewards
        columns = _reward_columns(task, samples, texts)
        outcomes = await asyncio.gather(*(self.rewards.score(Call(r.name, columns, task.state)) for r in rewards))
        episodes, errors = [], []
        for sample, *scores in zip(samples, *(outcome.scores for outcome in outcomes), strict=True):
            named = {reward.name: score for reward, score in zip(rewards, scores, strict=True)}
            errors += [(name, score.error) for name, score in named.items() if score.error]
            episodes.append(
                Episode(
                    rows=(to_row(prompt, sample),),
                    reward=total_reward(rewards, scores),
                    trainable=not (self.config.train.mask_truncated and sample.finish_reason == "length"),
                    finish_reason=sample.finish_reason,
                    reward_values={name: score.value for name, score in named.items()},
                    extras={name: value for score in scores for name, value in score.extras.items()},
                )
            )
        answers = [Answer(t, s.token_ids, e.extras) for t, s, e in zip(texts, samples, episodes, strict=True)]
        tags = self.tokenizer.frozen.tags
        report = GroupReport(
            rewards=[episode.reward for episode in episodes],
            reward_values={r.name: [episode.reward_values[r.name] for episode in episodes] for r in rewards},
            prompt_length=len(prompt),
            lengths=[len(sample.token_ids) for sample in samples],
            truncated=[sample.finish_reason == "length" for sample in samples],
            errors=errors,
            logged=[entry for outcome in outcomes for entry in outcome.logged],
            tag_counts={tag: sum(token in sample.token_ids for sample in samples) for tag, token in tags.items()},
            distinct=len(set(texts)),
            answers=answers if task.wants_answers else [],
            generation_s=sampled - started,
        )
        return Group(task.id, task.row.id, tuple(episodes)), report

    def _has_stop_string(self, ids: Sequence[int]) -> bool:
        stops = self.config.rollout.stop
        # A token has at least one byte. The margin covers a first token that decodes differently out of context.
        tail = self.tokenizer.text(ids[-(max(len(stop.encode()) for stop in stops) + 4) :])
        return any(stop in tail for stop in stops)


def to_row(prompt: Sequence[int], sample: Sample) -> Row:
    counts = [len(prompt), len(sample.token_ids)]
    return Row(
        token_ids=np.array([*prompt, *sample.token_ids], np.int32),
        loss_mask=np.repeat(np.array([0, 1], np.uint8), counts),
        logprobs=np.pad(np.array(sample.logprobs, np.float32), (len(prompt), 0)),
        policy_versions=np.repeat(np.array([-1, sample.version], np.int32), counts),
    )


def total_reward(rewards: Sequence[RewardConfig], scores: Sequence[Score]) -> float | None:
    """A function that abstains drops out of the sum. One that fails leaves no sum, or failure would count as 0."""
    terms = [r.weight * score.value for r, score in zip(rewards, scores, strict=True) if score.value is not None]
    return sum(terms) if terms and not any(score.error for score in scores) else None


def _reward_columns(task: GroupTask, samples: Sequence[Sample], texts: Sequence[str]) -> dict[str, list]:
    shared = task.row.columns | {"prompts": task.row.prompt}
    is_chat = not isinstance(task.row.prompt, str)
    return {name: [value] * len(samples) for name, value in shared.items()} | {
        "completions": [[{"role": "assistant", "content": text}] if is_chat else text for text in texts],
        "completion_ids": [sample.token_ids for sample in samples],
        "finish_reasons": [sample.finish_reason for sample in samples],
    }
