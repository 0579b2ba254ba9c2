"""What a user subclasses to answer the model's turns, and to score an episode."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Step:
    """The answer to one turn. With neither `reply` nor `history`, the episode ends."""

    reply: Any = None  # a user's message (text, an image, or a list of both), or a list of messages
    reward: float | None = None  # is added to the episode's
    history: list[dict[str, Any]] | None = None  # replaces the whole conversation


class Environment:
    """One instance serves one episode. Its methods may be async, and any other public one is a tool."""

    def reset(self, **row: Any) -> Any:
        """Gets the row's columns and its `prompt`. Text or images that it returns join the last message."""
        return None

    def step(self, text: str) -> Any:
        """Gets each turn that calls no tool. It returns a `Step`, a reply alone, or None to end the episode."""
        return None

    def get_reward(self) -> float | None:
        """Is called at the end, and added to the steps' rewards."""
        return None

    def close(self) -> None:
        """Is called last, also after a failure."""
