"""What a user subclasses to answer the model's turns, and to score an episode."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Step:
    """The answer to one turn. With neither `reply` nor `history`, the episode ends."""

    reply: str | list[dict[str, Any]] | None = None  # a user's message, or several messages
    reward: float | None = None  # is added to the episode's
    history: list[dict[str, Any]] | None = None  # replaces the whole conversation


class Environment:
    """One instance serves one episode. Its methods may be async, and any other public one is a tool."""

    def reset(self, **row: Any) -> str | None:
        """Gets the row's columns and its `prompt`. Text that it returns is added to the prompt's last message."""
        return None

    def step(self, text: str) -> Step | str | None:
        """Gets each turn that calls no tool. A string is a reply, and None ends the episode."""
        return None

    def get_reward(self) -> float | None:
        """Is called at the end, and added to the steps' rewards."""
        return None

    def close(self) -> None:
        """Is called last, also after a failure."""
