"""What start-up measures for each kind of actor, and the memory plan reads."""

from typing import NamedTuple


class Lengths(NamedTuple):
    """The longest sequences, with their answers."""

    learner: int  # in GRPO it sees no held-out ones
    engine: int
    teacher: int = 0  # in its own tokens


class GpuSizes(NamedTuple):
    """The bytes of the smallest GPU that an actor of each kind has."""

    learner: float
    engine: float
    teacher: float
