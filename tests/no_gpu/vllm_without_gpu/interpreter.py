"""Makes Triton's interpreter faster, with the same results. Every use of its private names is here."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.runtime import interpreter


def speed_up() -> None:
    # It repeats each integer operation in 64 bits, for an overflow check that it never makes outside debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It builds a table of all types each time that it looks one up.
    look_up = functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda kind: look_up(tl.uint64 if kind.scalar.is_ptr() else kind.scalar)

    # It swaps all of the language's functions for its own at every call. Nothing is compiled here, so once will do.
    swap = interpreter._patch_lang
    swapped: set[Callable[..., Any]] = set()
    nothing_to_restore = interpreter._LangPatchScope()

    def swap_once(kernel: Callable[..., Any]) -> Any:
        if kernel not in swapped:
            swapped.add(kernel)
            swap(kernel)
        return nothing_to_restore

    interpreter._patch_lang = swap_once
