"""What a forward pass is told other than by its arguments: its layout, and its routing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")


def setter(variable: ContextVar[T]) -> Callable[[T], AbstractContextManager[None]]:
    """What it returns gives the variable a value for the length of a `with` block."""

    @contextmanager
    def holding(value: T) -> Iterator[None]:
        token = variable.set(value)
        try:
            yield
        finally:
            variable.reset(token)

    return holding
