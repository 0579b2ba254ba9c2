"""Token-exact GRPO post-training of language models on Ray."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from actors.rewards.builtin import exact_match, f1, math_equivalence, tag_format
    from actors.tools.environment import Environment, Step
    from common.errors import InputError, RunError, VerbatimError
    from verbatim.api import *  # noqa: F403

__all__ = [
    "train", "sft", "distill", "evaluate", "check", "doctor", "merge", "audit", "init", "inspect", "report",
    "serve", "chat", "compare", "export", "align", "load_tokenizer", "verify_prefix_preserving", "RunResult",
    "Environment", "Step", "exact_match", "f1", "math_equivalence", "tag_format",
    "InputError", "RunError", "VerbatimError",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    # On first use, so that a user's module which shadows one of ours is reported and not imported.
    if name not in __all__:
        raise AttributeError(f"module 'verbatim' has no attribute {name!r}")
    from verbatim.shadowing import shadowed

    if message := shadowed():
        raise ImportError(message)
    homes = "common.errors", "actors.tools.environment", "verbatim.api", "actors.rewards.builtin"
    return next(getattr(module, name) for module in map(import_module, homes) if hasattr(module, name))
