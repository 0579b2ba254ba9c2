"""The HTTP server that agents call. A request's key says whose dialogue it belongs to."""

import asyncio
import hashlib
import json
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType

from aiohttp import web
from pydantic import ValidationError

from actors.agents.dialogue import Dialogue
from actors.agents.protocols import Ask, Json, Refusal, Reply, chat, messages, responses
from common.errors import InputError
from common.nesting import MAX_DEPTH, is_too_deep

PROTOCOLS = {"/v1/chat/completions": chat, "/v1/responses": responses, "/v1/messages": messages}
BACKLOG = 4096  # a step's agents may all connect at once


@dataclass
class _Call:
    task: asyncio.Task[list[Reply]]
    is_abandoned: bool = False  # its client went away without the answer


class Line:
    """One key's calls. It answers a client's retry with the turn that was already sampled for it."""

    def __init__(self, dialogue: Dialogue) -> None:
        self.dialogue = dialogue
        self.failure: Exception | None = None  # ours, and not the agent's
        self.has_called = asyncio.Event()
        self._calls: dict[bytes, list[_Call]] = defaultdict(list)  # by the hash of their body
        self._open: set[asyncio.Task[list[Reply]]] = set()
        self._answered_at = time.monotonic()

    @property
    def idle_s(self) -> float:
        """The time that the model takes is not the agent's. A refused call does not count, so a loop of them ends."""
        return 0 if self._open else time.monotonic() - self._answered_at

    async def call(self, ask: Ask, digest: bytes, is_retry: bool) -> list[Reply]:
        """The same body is a new sample, unless it is marked as a retry or its last answer never arrived."""
        self.has_called.set()
        earlier = self._calls[digest]
        if not (known := [call for call in earlier if call.is_abandoned] or (earlier if is_retry else [])):
            self._open.add(task := asyncio.create_task(self._answer(ask)))
            task.add_done_callback(self._open.discard)
            earlier.append(_Call(task))
        call = (known or earlier)[-1]
        call.is_abandoned = False
        try:
            await asyncio.wait([call.task])  # which, unlike a plain await, leaves it running if the client goes
        except asyncio.CancelledError:
            call.is_abandoned = True
            raise
        if call.task.cancelled():
            raise Refusal("this key's episode is over", "invalid_api_key", 401)
        return call.task.result()

    def close(self) -> None:
        for task in self._open:
            task.cancel()

    async def _answer(self, ask: Ask) -> list[Reply]:
        try:
            replies = await self.dialogue.answer(ask)
        except Refusal:
            raise
        except Exception as error:
            self.failure = error
            raise Refusal(f"sampling failed: {error!r:.300}", "server_error", 500) from error
        self._answered_at = time.monotonic()
        return replies


class Endpoint:
    def __init__(self, find: Callable[[str], Line | None], model: str, max_body_mb: float) -> None:
        """`find` gives a key's line, or None if the key is not valid."""
        self._find, self._model, self._max_body_mb = find, model, max_body_mb
        app = web.Application(client_max_size=int(max_body_mb * 1e6))
        for path, protocol in PROTOCOLS.items():
            app.router.add_post(path, partial(self._handle, partial(self._complete, protocol)))
        app.router.add_post("/v1/messages/count_tokens", partial(self._handle, self._count_tokens))
        app.router.add_get("/v1/models", partial(self._handle, self._list_models))
        app.router.add_route("*", "/{path:.*}", partial(self._handle, self._refuse_path))
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)

    async def start(self, host: str, port: int = 0) -> int:
        """Returns its port."""
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, host, port, backlog=BACKLOG).start()
        except OSError as error:
            raise InputError(f"the endpoint cannot listen on {host}:{port}: {error.strerror}") from None
        return self._runner.addresses[0][1]

    async def close(self) -> None:
        await self._runner.cleanup()

    async def _handle(
        self, respond: Callable[[web.Request, Line], Awaitable[web.Response]], request: web.Request
    ) -> web.Response:
        try:
            return await respond(request, self._line_of(request))
        except Refusal as refusal:
            return web.json_response(refusal.body, status=refusal.status, headers={"x-should-retry": "false"})

    def _line_of(self, request: web.Request) -> Line:
        keys = request.headers.get("X-Api-Key", ""), request.headers.get("Authorization", "").partition(" ")[2]
        if line := self._find(keys[0]) or self._find(keys[1]):
            return line
        raise Refusal("the API key is wrong, or its episode is over", "invalid_api_key", 401)

    async def _complete(self, protocol: ModuleType, request: web.Request, line: Line) -> web.Response:
        body, ask = await self._read(protocol, request)
        named = request.headers.get("Idempotency-Key", "")
        digest = hashlib.sha256(f"{request.path} {named!a} ".encode() + await request.read()).digest()
        is_retry = bool(named) or request.headers.get("X-Stainless-Retry-Count", "0") != "0"
        self._line_of(request)  # the episode may have ended while the body came
        response = protocol.write(body, await line.call(ask, digest, is_retry))
        if not body.get("stream"):
            return web.json_response(response)
        lines = []
        for name, data in protocol.events(body, response):
            lines += [f"event: {name}\n"] if name else []
            lines.append(f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n")
        return web.Response(text="".join(lines), content_type="text/event-stream")

    async def _count_tokens(self, request: web.Request, line: Line) -> web.Response:
        _, ask = await self._read(messages, request)
        return web.json_response({"input_tokens": line.dialogue.count_tokens(ask)})

    async def _list_models(self, request: web.Request, line: Line) -> web.Response:
        model = {"id": self._model, "object": "model", "type": "model", "created": 0, "owned_by": "verbatim"}
        return web.json_response({"object": "list", "data": [model], "has_more": False})

    async def _refuse_path(self, request: web.Request, line: Line) -> web.Response:
        raise Refusal(
            f"there is nothing to {request.method} at {request.path:.80}. OpenAI's clients take base_url + '/v1', and "
            f"Anthropic's base_url. The paths are {', '.join(PROTOCOLS)}",
            "unknown_url",
            404,
        )

    async def _read(self, protocol: ModuleType, request: web.Request) -> tuple[Json, Ask]:
        try:
            body = json.loads(await request.read())
            ask = protocol.read(body)
            calls = [call["function"] for message in ask.messages for call in message.get("tool_calls", ())]
            if is_too_deep([ask.tools, calls]):
                raise ValueError(f"a tool or a call is nested more than {MAX_DEPTH} deep")
            return body, ask
        except web.HTTPRequestEntityTooLarge:
            raise Refusal(f"the body is over {self._max_body_mb:g} MB", "request_too_large", 413) from None
        except ValidationError as error:
            fault = f"{error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}"
        except KeyError as error:
            fault = f"{error} is missing"
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            fault = f"{error!s:.200}"
        raise Refusal(f"the body is not a valid request: {fault}")
