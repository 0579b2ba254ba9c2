"""Runs users' tools and environments, in a process that can be replaced. Each episode has a thread of its own."""

import asyncio
import inspect
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

from actors.tools.environment import Environment, Step
from common import user_code
from common.chat.parts import is_image_part
from common.chat.template import Message, Schema
from common.config import McpServerConfig
from common.data.chats import check_messages, read_content
from common.errors import InputError
from common.images import ImageFile, converted, is_pil
from common.user_code import UserCode

STOPPING_S = 0.5  # for a function that was interrupted to return


@dataclass(frozen=True)
class Toolkit:
    tools: list[UserCode] = field(default_factory=list)
    environments: dict[str, UserCode] = field(default_factory=dict)  # a run's only one is called ""
    servers: list[McpServerConfig] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.tools or self.environments or self.servers)


@dataclass(frozen=True)
class ToolSpec:
    """What an episode in one environment can do."""

    tools: list[Schema]
    has_user_turns: bool


@dataclass(frozen=True)
class Failure:
    message: str  # for the model
    detail: str  # for the user


@dataclass
class _Session:
    kind: str
    instance: Any = None
    is_sound: bool = True  # false once a call was abandoned, and may still be running
    thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    thread_id: int = 0


class ToolWorker(user_code.Host):
    async def load(self, toolkit: Toolkit, timeout: float) -> None:
        self._tools = {code.function: await asyncio.to_thread(user_code.load, code) for code in toolkit.tools}
        self._factories = {
            kind: await asyncio.to_thread(user_code.load, code) for kind, code in toolkit.environments.items()
        }
        self._timeout = timeout
        self._interrupted: list[Future[Any]] = []
        self._sessions: dict[str, _Session] = {}
        self._idle: dict[str, list[Any]] = defaultdict(list)
        self._served: dict[str, Schema] = {}  # of the tools that MCP servers have
        for server in toolkit.servers:
            await self._add_server(server)

    async def _add_server(self, config: McpServerConfig) -> None:
        try:
            from actors.tools.mcp_client import McpConnection
        except ImportError as error:
            raise InputError(f"tools: an MCP server needs the `mcp` extra on every node ({error})") from None
        await (server := McpConnection(config, self._timeout)).connect()
        if twice := self._tools.keys() & server.schemas.keys():
            raise InputError(
                f"tools: {server.name} has a second tool called {min(twice)}; choose its tools with `only`"
            )
        self._tools |= {name: partial(server.call, name) for name in server.schemas}
        self._served |= server.schemas

    async def describe(self, columns: Sequence[str]) -> dict[str, ToolSpec]:
        from transformers.utils.chat_template_utils import get_json_schema

        specs = {}
        for kind in self._factories or [""]:
            session = _Session(kind)
            if self._factories:
                session.instance = await self._run(session, self._factories[kind])
                if isinstance(session.instance, Failure):
                    raise InputError(f"environment: making one failed: {session.instance.detail}")
                _require_signatures(session.instance, [name for name in columns if name != "environment" or not kind])
            if twice := self._tools.keys() & _methods(session.instance).keys():
                raise InputError(f"tools: {min(twice)} is also a method of the environment; rename one")
            schemas = []
            for name, function in (self._tools | _methods(session.instance)).items():
                try:
                    schemas.append(self._served.get(name) or get_json_schema(function))
                    schemas[-1]["function"]["name"] = name
                except Exception as error:
                    remedy = "A tool needs type hints, and a docstring that describes each argument under `Args:`"
                    if name not in self._tools:
                        remedy += ". A method that is no tool must start with _"
                    if name == "step":
                        remedy += ", and for `step` to answer turns, the class must subclass verbatim.Environment"
                    raise InputError(f"tool {name}: {str(error).rstrip('.!')}. {remedy}") from None
            is_ours = isinstance(session.instance, Environment)
            specs[kind] = ToolSpec(schemas, is_ours and type(session.instance).step is not Environment.step)
            if is_ours:
                await self._run(session, session.instance.close)
        return specs

    async def open(self, episode: str, kind: str, row: dict[str, object]) -> Message | Failure | None:
        self._sessions[episode] = session = _Session(kind)
        made = self._idle[kind].pop() if self._idle[kind] else await self._run(session, self._factories[kind])
        if isinstance(made, Failure):
            return made
        session.instance = made
        opening = await self._run(session, partial(made.reset, **converted(row, ImageFile.open)))
        if opening is None or isinstance(opening, Failure):
            return opening
        if isinstance(opening, str) or _has_image(opening):
            return await self._run(session, partial(_content, opening)) if opening else None
        return _wrong(f"reset returned {opening!r:.80}, and not text, an image or None")

    async def call(self, episode: str, name: str, arguments: dict[str, object]) -> Message | Failure:
        session = self._sessions[episode] = self._sessions.get(episode) or _Session("")
        tools = self._tools | _methods(session.instance)
        if name not in tools:
            return Failure(f"there is no tool called {name!r}; use {', '.join(tools)}", "a call to an unknown tool")
        result = await self._run(session, partial(tools[name], **arguments))
        return result if isinstance(result, Failure) else await self._run(session, partial(_content, result))

    async def step(self, episode: str, text: str) -> Step | Failure:
        session = self._sessions[episode]
        if not isinstance(session.instance, Environment):
            return Step()
        step = await self._run(session, partial(session.instance.step, text))
        if isinstance(step, Failure):
            return step
        step = Step(step) if step is None or isinstance(step, str) or _has_image(step) else step
        try:
            if not isinstance(step, Step):
                raise InputError(
                    f"{type(session.instance).__name__}.step returned {step!r:.80}, and not a Step, text or None"
                )
            reply: Any = step.reply
            if isinstance(reply, str) or _has_image(reply):
                reply = [{"role": "user", "content": reply if isinstance(reply, str) else _parts(reply)}]
            replies = check_messages(reply or [], "the reply of a Step")
            history = None if step.history is None else check_messages(step.history, "the history of a Step")
            return Step(replies or None, _number(step.reward), history or None)
        except (InputError, TypeError) as error:
            return _wrong(str(error))

    async def close(self, episode: str, wants_copy: bool) -> tuple[float | Failure | None, bytes | None, bool]:
        """The environment's reward, its copy, and whether this process has a call that it could not stop."""
        session = self._sessions.pop(episode, None) or _Session("")
        instance, reward = session.instance, None
        if callable(getattr(instance, "get_reward", None)):
            reward = await self._run(session, instance.get_reward)
            try:
                reward = reward if isinstance(reward, Failure) else _number(reward)
            except InputError as error:
                reward = _wrong(str(error))
        copy = _copy(instance) if wants_copy else None
        if isinstance(instance, Environment):
            await self._run(session, instance.close)
        elif instance is not None and session.is_sound:  # TRL's are made once and reset often
            self._idle[session.kind].append(instance)
        session.thread.shutdown(wait=False)
        interrupted = self._interrupted[:]
        if not all(call.done() for call in interrupted):
            await asyncio.sleep(STOPPING_S)
        self._interrupted = [call for call in self._interrupted if not call.done()]
        return reward, copy, not all(call.done() for call in interrupted)

    async def _run(self, session: _Session, function: Callable[[], Any]) -> Any:
        """The function's result, or a `Failure`."""

        def guarded() -> Any:
            try:
                session.thread_id = threading.get_ident()
                return function()
            except (SystemExit, KeyboardInterrupt, StopIteration) as error:  # none can pass through a future
                raise RuntimeError(repr(error)) from None

        call = session.thread.submit(guarded)
        try:
            async with asyncio.timeout(self._timeout) as deadline:
                result = await asyncio.wrap_future(call)
                return await result if inspect.isawaitable(result) else result
        except BaseException as error:  # nothing of ours cancels a call
            if not deadline.expired():
                return Failure(str(error), user_code.describe(error))
            if call.running():
                user_code.interrupt(session.thread_id)
                self._interrupted.append(call)
            session.thread.shutdown(wait=False)
            session.thread, session.is_sound = ThreadPoolExecutor(1), False
            return _wrong(f"no answer within {self._timeout:g} s")


def _has_image(value: object) -> bool:
    """The image itself. Data that only names one, such as a search's results, is text."""
    held = (own if is_pil(own) else own.get("image") for own in _items(value) if is_image_part(own))
    return any(is_pil(own) or isinstance(own, bytes) for own in held)


def _items(value: object) -> Sequence[Any]:
    if isinstance(value, dict) and "type" not in value:
        return [own for key, item in value.items() for own in (f"{key}:", item)]
    return value if isinstance(value, list | tuple) else [value]


def _parts(value: object) -> list[Any]:
    def is_part(item: object) -> bool:
        return is_image_part(item) or (isinstance(item, dict) and item.get("type") == "text")

    return [item if is_part(item) else {"type": "text", "text": str(item)} for item in _items(value)]


def _content(value: object) -> Message:
    """An image, or a list of images and texts, is shown as such. Any other value is spelt."""
    return read_content(_parts(value), ImageFile.of, "\n") if _has_image(value) else {"content": str(value)}


def _require_signatures(instance: Any, columns: Sequence[str]) -> None:
    name = type(instance).__name__
    if not callable(getattr(instance, "reset", None)):
        raise InputError(f"environment: {name} has no method called reset")
    try:
        inspect.signature(instance.reset).bind(**dict.fromkeys(["prompt", *columns]))
    except TypeError as error:
        raise InputError(
            f"environment: {name}.reset is given {', '.join(['prompt', *columns])}, but {error}. "
            "Name the columns that it needs, and take the rest with **row"
        ) from None
    try:
        if isinstance(instance, Environment):
            inspect.signature(instance.step).bind("")
    except TypeError:
        raise InputError(f"environment: write {name}.step as step(self, text)") from None


def _methods(instance: Any) -> dict[str, Callable[..., Any]]:
    reserved = vars(Environment) if isinstance(instance, Environment) else ("reset", "get_reward")
    names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction)]
    return {name: getattr(instance, name) for name in names if not name.startswith("_") and name not in reserved}


def _number(value: object) -> float | None:
    if (number := user_code.finite(value)) is not None or value is None:
        return number
    raise InputError(f"its reward is {value!r:.80}, which is not a finite number")


def _wrong(message: str) -> Failure:
    return Failure(message, message)


def _copy(instance: Any) -> bytes:
    """If it holds what cannot leave this process, such as a connection, its other attributes."""
    from ray import cloudpickle

    def checked(value: object) -> bytes:
        cloudpickle.loads(data := cloudpickle.dumps(value))
        return data

    with suppress(Exception):
        cloudpickle.register_pickle_by_value(sys.modules[type(instance).__module__])
        return checked(instance)
    kept = {}
    for name, value in getattr(instance, "__dict__", {}).items():
        with suppress(Exception):
            checked(value)
            kept[name] = value
    return cloudpickle.dumps(SimpleNamespace(**kept))
