"""What the run loop asks of a rollout actor, and the small statistics that it gets back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from actors.rewards.worker import TrainerState
from common.data.examples import Example
from common.groups import GroupId
from common.tokenizer.drift import Drift
from common.trajectory import Row


@dataclass(frozen=True)
class GroupTask:
    id: GroupId
    row: Example
    seeds: tuple[int, ...]  # one episode for each
    max_tokens: int
    temperature: float
    state: TrainerState
    top_p: float = 1
    top_k: int | None = None
    wants_answers: bool = False  # never in training, where tokens do not pass through the run loop
    may_refill: bool = False  # if the group is flat, another prompt takes its place


@dataclass(frozen=True)
class Answer:
    text: str
    token_ids: list[int]
    finish_reason: str
    extras: dict[str, Any]
    earlier: list[dict[str, Any]]  # the messages between the prompt and this, the last one
    rows: tuple[Row, ...]


@dataclass(frozen=True)
class ToolUse:
    """Sums over a group's episodes."""

    turns: int
    rows: int
    at_turn_limit: int
    calls: int
    errors: list[str]
    cut_replies: int


@dataclass(frozen=True)
class Distance:
    """From the teacher, as sums over a group's tokens."""

    tokens: int = 0
    masked: int = 0
    bytes: int = 0  # of the others
    nats: float = 0  # the sampler's logprobs of those, less the teacher's

    def __add__(self, other: "Distance") -> "Distance":
        return Distance(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))


@dataclass(frozen=True)
class GroupReport:
    rewards: list[float | None]
    reward_values: dict[str, list[float | None]]
    tokens: int  # in all of its rows
    lengths: list[int]  # sampled tokens
    truncated: list[bool]
    errors: list[tuple[str, str]]  # a reward's name and what went wrong, for each completion that it failed on
    logged: list[tuple[str, float]]  # from the rewards' calls to `log_metric`
    tag_counts: dict[str, int]  # the completions that have each tag
    distinct: int  # how many different completions there are
    drift: Drift
    tool_use: ToolUse | None
    answers: list[Answer]
    generation_s: float  # with the waits for tools
    rewards_s: float
    teacher_s: float = 0
    distance: Distance | None = None
    distinct_bigrams: Sequence[float] = ()  # their share of each completion's pairs of words, where it has any
    replaced: tuple[str, ...] = ()  # "reward" or "tool", for each worker that its actor has had to replace

    @property
    def is_flat(self) -> bool:
        """Whether no two of its episodes have different rewards."""
        return len(set(self.rewards) - {None}) < 2
