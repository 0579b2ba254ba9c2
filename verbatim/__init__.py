"""Token-exact GRPO post-training of language models on Ray."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from verbatim.api import InputError, RunError, RunResult, VerbatimError, load_tokenizer, train

__all__ = ["InputError", "RunError", "RunResult", "VerbatimError", "load_tokenizer", "train"]


def __getattr__(name: str) -> Any:
    # On first use, so that a user's module which shadows one of ours is reported and not imported.
    if name not in __all__:
        raise AttributeError(f"module 'verbatim' has no attribute {name!r}")
    from verbatim.shadowing import shadowed

    if message := shadowed():
        raise ImportError(message)
    from verbatim import api

    return getattr(api, name)
