"""What the run loop asks of a rollout actor, and the small statistics that it gets back. Neither holds tokens."""

from dataclasses import dataclass

from actors.reward_worker import TrainerState
from common.data import PromptRow
from common.groups import GroupId


@dataclass(frozen=True)
class GroupTask:
    id: GroupId
    row: PromptRow
    seeds: tuple[int, ...]  # one episode for each
    max_tokens: int
    temperature: float
    state: TrainerState
    wants_example: bool = False


@dataclass(frozen=True)
class GroupReport:
    rewards: list[float | None]
    reward_values: dict[str, list[float | None]]
    prompt_length: int
    lengths: list[int]
    truncated: list[bool]
    errors: list[tuple[str, str]]  # a reward's name and what went wrong, for each completion that it failed on
    logged: list[tuple[str, float]]  # from the rewards' calls to `log_metric`
    example: str | None  # the first completion's text
    generation_s: float
