"""Rewards as a user would write them, good and bad."""

import asyncio
import os
import signal
import threading
import time
from collections import Counter
from pathlib import Path

from helpers.shares import share_below

LOADS = os.environ["LOADS"] = str(int(os.environ.get("LOADS", 0)) + 1)


def low_ids(completion_ids, limit, **kwargs):
    return [share_below(ids, most) for ids, most in zip(completion_ids, limit, strict=True)]


def as_in_trl(prompts, completions, completion_ids, trainer_state, log_extra, log_metric, **kwargs):
    log_extra("seen", [{"prompt": p, "completion": c} for p, c in zip(prompts, completions, strict=True)])
    log_metric("global_step", trainer_state.global_step)
    return [None] * len(completion_ids)


def constant(completions, **kwargs):
    return [0.1] * len(completions)


def zero(completions, **kwargs):
    return [0.0] * len(completions)


def broken(**kwargs):
    raise KeyError("\x1b[31mred")


def obedient(completions, log_extra):
    """Does what each completion says."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # as math-verify does; it raises off the main thread
    log_extra("process", [(os.getpid(), LOADS)] * len(completions))
    actions = {"hang": threading.Event().wait, "die": lambda: os._exit(1), "raise": lambda: 1 / 0, "none": lambda: None}
    return [actions[text]() if text in actions else float(text) for text in completions]


async def patient(completions, log_extra, **kwargs):
    started = time.time()
    await asyncio.sleep(max(map(float, completions)))
    log_extra("span", [(started, time.time())] * len(completions))
    return [1.0] * len(completions)


def popping(steps):
    return [float(own.pop()) for own in steps]


async def popping_later(steps):
    return popping(steps)


def leaving(completions):
    errors = {"exit": SystemExit, "interrupt": KeyboardInterrupt, "cancel": asyncio.CancelledError}
    for text in set(completions) & errors.keys():
        raise errors[text]
    return [1.0] * len(completions)


async def leaving_later(completions):
    return leaving(completions)


async def leaving_from_a_task(completions):
    return await asyncio.create_task(leaving_later(completions))


TRIES = Counter()


def flaky(completions):
    """Fails as many times as its completion says."""
    TRIES.update(completions)
    if TRIES[completions[0]] <= int(completions[0]):
        raise ValueError("not yet")
    return [TRIES[completions[0]]]


def scalar(completions, **kwargs):
    return 1.0


def needs_solution(completions, solution, **kwargs):
    return [1.0] * len(completions)


def ordered(completion_ids, order, log_extra, **kwargs):
    verb, _, path = order[0].partition(" ")
    while verb == "await" and not Path(path).exists():
        time.sleep(0.01)
    if verb == "touch":
        Path(path).touch()
    log_extra("process", [os.getpid()] * len(order))
    return [float(ids[0]) for ids in completion_ids]


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    """As in verl."""
    return {"score": float(solution_str == ground_truth), "from": data_source, "index": extra_info["index"]}


async def compute_later(solution_str, ground_truth, bonus=0.0):
    return float(solution_str == ground_truth) + bonus
