"""Runs users' agents, in a process that can be replaced. Each episode has a thread of its own."""

import asyncio
import inspect
import os
import shutil
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Number
from pathlib import Path
from typing import Any

import psutil

from actors.agents.command import CommandError, process_group, run_command
from actors.tools.worker import STOPPING_S
from common import user_code
from common.config import AgentConfig
from common.errors import InputError
from common.user_code import UserCode

KEYWORDS = "base_url", "api_key", "model"
FRAMES_SHOWN = 8


@dataclass(frozen=True)
class Agent:
    config: AgentConfig
    code: UserCode | None  # None for a command
    model: str  # its name
    gives_reward: bool


@dataclass(frozen=True)
class Ending:
    number: float | None = None  # that it returned
    result: bytes | None = None  # all that it returned, for rewards
    failure: str | None = None  # in a few words
    output: str = ""  # the traceback or the error output
    taints: bool = False  # it has left a thread or a process behind, so the worker must be replaced
    kind: str = ""  # the name of the result's type
    has_hung: bool = False


class AgentWorker(user_code.Host):
    async def load(self, agent: Agent) -> None:
        self._agent, self._stops = agent, defaultdict[str, asyncio.Event](asyncio.Event)
        self._group = process_group()  # for good, so that whatever an agent starts ends with this process
        os.setpgid(0, self._group.__enter__())
        for name in ("NO_PROXY", "no_proxy"):
            os.environ[name] = ",".join(filter(None, [os.environ.get(name), "127.0.0.1"]))
        os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")  # or that library sends each episode to OpenAI
        self._function: Callable[..., Any] = partial(run_command, agent.config)
        if agent.code:
            self._function = await asyncio.to_thread(user_code.load, agent.code)
            _send_by_value(agent.code)
        else:
            _require_program(agent.config)
        try:
            self._keywords = user_code.keywords_of(self._function, KEYWORDS)
        except TypeError as error:
            raise InputError(f"agent: {error}. Write it as agent(example, {', '.join(KEYWORDS)}, **kwargs)") from None
        self._own_children = set(psutil.Process().children())

    async def act(self, key: str, example: dict[str, Any], base_url: str) -> Ending:
        offered = {"base_url": base_url, "api_key": key, "model": self._agent.model}
        threads: list[int] = []  # the episode's, while it runs the function

        def begin() -> Any:
            threads.append(threading.get_ident())
            try:
                return self._function(example, **{name: offered[name] for name in self._keywords})
            except BaseException as error:  # not every one can pass through a future
                return _failed(error)
            finally:
                threads.clear()

        async def play() -> Ending:
            try:
                value = await asyncio.wrap_future(thread.submit(begin))
                return self._ending(await value if inspect.isawaitable(value) else value)
            except BaseException as error:
                return _failed(error)

        thread = ThreadPoolExecutor(1)
        work, stop = asyncio.create_task(play()), asyncio.create_task(self._stops[key].wait())
        await asyncio.wait([work, stop], return_when=asyncio.FIRST_COMPLETED)
        thread.shutdown(wait=False)
        self._stops.pop(key).set()
        ending = work.result() if work.done() else await _interrupted(work, threads)
        has_children = ending.failure and self._agent.code and set(psutil.Process().children()) - self._own_children
        return replace(ending, taints=ending.taints or bool(has_children))

    async def stop(self, key: str) -> None:
        self._stops[key].set()

    def _ending(self, value: Any) -> Ending:
        from ray import cloudpickle

        if isinstance(value, Ending):
            return value
        number: Any = value if isinstance(value, Number) or getattr(value, "ndim", None) == 0 else None
        with suppress(ValueError):
            number = number if self._agent.code else float(value.rpartition("\n")[2])
        if number is not None and self._agent.gives_reward and user_code.finite(number) is None:
            return Ending(failure=f"it returned {number}, which is not a finite number")
        try:
            result = cloudpickle.dumps(value)
        except Exception:  # it holds a client or a lock, and most rewards never ask for it
            result = cloudpickle.dumps(repr(value))
        return Ending(None if number is None else float(number), result, kind=type(value).__name__)


async def _interrupted(work: asyncio.Task[Ending], threads: list[int]) -> Ending:
    place = ""
    for thread in threads[:]:
        place = "".join(traceback.format_stack(sys._current_frames().get(thread), FRAMES_SHOWN))
        user_code.interrupt(thread)
    work.cancel()
    await asyncio.sleep(STOPPING_S)
    output = place or (work.result().output if work.done() else "")
    return Ending(failure="it was stopped", output=output, taints=bool(threads) or not work.done())


def _failed(error: BaseException) -> Ending:
    if isinstance(error, CommandError):
        return Ending(failure=error.args[0], output=error.args[1])
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__][:FRAMES_SHOWN]
    output = "".join([*traceback.format_list(frames), *traceback.format_exception_only(error)])
    return Ending(failure=f"it raised {type(error).__name__}", output=output[:4000].rstrip())


def _send_by_value(code: UserCode) -> None:
    """A reward's process does not have the agent's own classes."""
    from ray import cloudpickle

    paths = set(map(str, code.texts))
    for module in list(sys.modules.values()):
        if inspect.ismodule(module) and vars(module).get("__file__") in paths:
            cloudpickle.register_pickle_by_value(module)


def _require_program(config: AgentConfig) -> None:
    [program, *_], folder = config.command or [""], config.cwd or Path()
    if not folder.is_dir():
        raise InputError(f"agent.cwd: a rollout actor's node has no folder {folder}")
    if not shutil.which(folder / program if "/" in program else program):
        raise InputError(f"agent.command: there is no program {program!r} on the PATH, or it is not executable")
