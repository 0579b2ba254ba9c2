"""Token-exact GRPO post-training of language models on Ray."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from actors.rewards.builtin import exact_match, f1, math_equivalence, tag_format
    from actors.tools.environment import Environment, Step
    from common.errors import InputError, RunError, VerbatimError
    from verbatim.api import (
        RunResult,
        align,
        audit,
        check,
        distill,
        doctor,
        evaluate,
        init,
        inspect,
        load_tokenizer,
        merge,
        report,
        sft,
        train,
        verify_prefix_preserving,
    )

__all__ = [
    "Environment",
    "InputError",
    "RunError",
    "RunResult",
    "Step",
    "VerbatimError",
    "align",
    "audit",
    "check",
    "distill",
    "doctor",
    "evaluate",
    "exact_match",
    "f1",
    "init",
    "inspect",
    "load_tokenizer",
    "math_equivalence",
    "merge",
    "report",
    "sft",
    "tag_format",
    "train",
    "verify_prefix_preserving",
]


def __getattr__(name: str) -> Any:
    # On first use, so that a user's module which shadows one of ours is reported and not imported.
    if name not in __all__:
        raise AttributeError(f"module 'verbatim' has no attribute {name!r}")
    from verbatim.shadowing import shadowed

    if message := shadowed():
        raise ImportError(message)
    modules = map(
        import_module, ("common.errors", "actors.tools.environment", "verbatim.api", "actors.rewards.builtin")
    )
    return next(getattr(module, name) for module in modules if hasattr(module, name))
