"""What the run loop asks of a rollout actor, and the small statistics that it gets back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from actors.agents.worker import Agent
from actors.rewards.retries import Limits
from actors.rewards.worker import TrainerState
from actors.tools.worker import Toolkit
from common.chat.template import Message
from common.config import EpisodeConfig, ScoringConfig
from common.data.examples import Example
from common.groups import GroupId, is_flat
from common.messages import Sums
from common.tokenizer.drift import Drift
from common.trajectory import Group, TokenSequence
from common.user_code import UserCode


@dataclass(frozen=True)
class GroupSettings:
    """How every group of a run is played and scored."""

    rewards: Mapping[str, UserCode]
    weights: Mapping[str, float]  # also that of the environment's own reward
    toolkit: Toolkit
    columns: Sequence[str]  # of the data
    scoring: ScoringConfig
    episode: EpisodeConfig
    stop: Sequence[str]
    mask_truncated: bool
    limits: Mapping[str, Limits]  # by reward
    all_rewards: Sequence[str] = ()  # of every task, so that all of a run's tables have the same columns
    agent: Agent | None = None


@dataclass(frozen=True)
class TeacherPool:
    actors: Sequence[Any]
    max_length: int  # of what they score, in their tokens
    top_k: int  # how many of each position's highest logprobs they give


@dataclass(frozen=True)
class GroupTask:
    id: GroupId
    example: Example
    seeds: tuple[int, ...]  # one episode for each
    max_tokens: int
    temperature: float
    state: TrainerState
    top_p: float = 1
    top_k: int | None = None
    wants_answers: bool = False  # never in training, where tokens do not pass through the run loop
    may_refill: bool = False  # if the group teaches nothing, another prompt takes its place


@dataclass(frozen=True)
class Answer:
    text: str
    token_ids: list[int]
    finish_reason: str
    extras: dict[str, object]
    earlier: list[Message]  # the messages between the prompt and this, the last one
    sequences: tuple[TokenSequence, ...]


@dataclass(frozen=True)
class ToolUse(Sums):
    turns: int = 0
    sequences: int = 0
    at_turn_limit: int = 0
    calls: int = 0
    errors: tuple[str, ...] = ()
    cut_replies: int = 0
    later_turns: int = 0  # an agent's, after the first of each episode
    breaks: tuple[str, ...] = ()  # the cause, for each of those that was not spliced
    notices: tuple[tuple[str, str], ...] = ()  # a topic, and what the user is told once about it


@dataclass(frozen=True)
class Distance(Sums):
    """From the teacher."""

    tokens: int = 0
    masked: int = 0
    bytes: int = 0  # of the others
    nats: float = 0  # the sampler's logprobs of those, less the teacher's


@dataclass(frozen=True)
class GroupReport:
    rewards: list[float | None]
    reward_values: dict[str, list[float | None]]
    tokens: int  # in all of its sequences
    lengths: list[int]  # sampled tokens
    prefilled: int  # positions of contexts that the engine computed
    truncated: list[bool]
    errors: list[tuple[str, str]]  # a reward's name and what went wrong, for each completion that it failed on
    logged: list[tuple[str, float]]  # from the rewards' calls to `log_metric`
    tag_counts: dict[str, int]  # the completions that have each tag
    distinct: int  # how many different completions there are
    distinct_bigrams: list[float | None]  # their share of each completion's pairs of words, where it has any
    drift: Drift
    tool_use: ToolUse | None
    distance: Distance | None
    answers: list[Answer]
    seconds: dict[str, float]  # by phase; generation includes the waits for tools
    replaced: tuple[str, ...] = ()  # "reward" or "tool", for each worker that its actor has had to replace
    prompt_id: int = 0
    task: str = ""
    group: Group | None = None  # only beside the answers

    @property
    def teaches_nothing(self) -> bool:
        return is_flat(self.rewards) in (True, None)
