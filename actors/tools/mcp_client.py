"""Offers an MCP server's tools as async functions. Only a worker that has a server imports it, as `mcp` is optional."""

import asyncio
import base64
import json
import os
import shlex
import tempfile
import warnings
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.util import find_spec
from typing import TextIO

import httpx2
from mcp import Client, ConnectionClosedError, SessionNotFoundError, StdioServerParameters, stdio_client, types
from mcp.client.oauth import BearerAuth
from mcp.client.streamable_http import streamable_http_client

from common.chat.template import Schema
from common.config import McpServerConfig
from common.errors import InputError

START_S = 60  # the least that a server gets to start, however short the time for a call
ERROR_BYTES = 2000  # the end that is shown of a command's error output
# The SDK gives a server a session of its own. This kills all in it once the server ends, or its input does, as when
# the worker dies in any way.
GUARD = '{ cat; sleep 2; kill -KILL 0; } | { "$@"; echo "It exited with status $?" >&2; kill -KILL 0; }'


class McpConnection:
    """All of a worker's episodes share it. Once it is lost, the next call makes a new one."""

    def __init__(self, config: McpServerConfig, timeout: float) -> None:
        self._config, self._timeout = config, timeout
        self.name = f"the MCP server {config.url or shlex.join(config.command or [])}"
        self.schemas: dict[str, Schema] = {}
        self._ready: asyncio.Future[Client] | None = None
        self._has_timed_out = asyncio.Event()
        if unset := [name for name in (*config.env, config.api_key_env) if name and name not in os.environ]:
            raise InputError(f"tools: {self.name} needs the environment variable {unset[0]}; set it on every node")

    async def connect(self) -> Client:
        if not self._ready:
            self._ready = asyncio.Future()
            self._holder = asyncio.create_task(self._hold(self._ready))
        return await asyncio.shield(self._ready)

    async def call(self, name: str, /, **arguments: object) -> str | list[object]:
        client, ready = await self.connect(), self._ready
        try:
            result = await client.call_tool(name, arguments)
        except (ConnectionClosedError, SessionNotFoundError):
            if ready is self._ready:  # or another call has noticed it first
                self._ready = None
                self._holder.cancel()
            raise ConnectionError("the connection to the tool's server was lost") from None
        except asyncio.CancelledError:
            self._has_timed_out.set()
            raise
        if not result.is_error and find_spec("PIL") and any(block.type == "image" for block in result.content):
            return [
                {"type": "image", "image": base64.b64decode(own.data)} if own.type == "image" else _as_text(own, name)
                for own in result.content
            ]
        text = "\n".join(_as_text(block, name) for block in result.content)
        if not text and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        if result.is_error:
            raise RuntimeError(text)
        return text

    async def _hold(self, ready: asyncio.Future[Client]) -> None:
        """The SDK's client must be entered and left by one task."""
        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            try:
                async with asyncio.timeout(max(START_S, self._timeout)) as deadline, self._client(errors) as client:
                    self.schemas = await self._list_tools(client)
                    deadline.reschedule(None)
                    ready.set_result(client)
                    while await self._has_timed_out.wait():  # a server that no longer answers at all counts as lost
                        self._has_timed_out.clear()
                        await asyncio.wait_for(client.list_tools(), self._timeout)
            except Exception as error:
                if not ready.done():
                    ready.set_exception(InputError(f"tools: {self.name} cannot be used: {_cause(error, errors)}"))
                if ready is self._ready:
                    self._ready = None

    @asynccontextmanager
    async def _client(self, errors: TextIO) -> AsyncIterator[Client]:
        config = self._config
        if config.url:
            auth = BearerAuth(os.environ.get(config.api_key_env or "", "").strip(), allow_insecure_http=True)
            async with (
                httpx2.AsyncClient(auth=auth, timeout=None, limits=httpx2.Limits(max_connections=None)) as http,
                Client(streamable_http_client(config.url, http_client=http), cache=None) as client,
            ):
                yield client
        else:
            env = {name: os.environ[name] for name in (*config.env, "CUDA_VISIBLE_DEVICES") if name in os.environ}
            arguments = ["-c", GUARD, "sh", *(config.command or [])]
            program = StdioServerParameters(command="sh", args=arguments, env=env, cwd=config.cwd)
            async with Client(stdio_client(program, errors), cache=None) as client:
                yield client

    async def _list_tools(self, client: Client) -> dict[str, Schema]:
        pages = [await client.list_tools()]
        while cursor := pages[-1].next_cursor:
            pages.append(await client.list_tools(cursor=cursor))
        tools = {tool.name: tool for page in pages for tool in page.tools}
        if not tools:
            raise LookupError("it has no tools")
        if missing := [name for name in self._config.only or [] if name not in tools]:
            raise LookupError(f"`only` names {missing[0]}, but its tools are {', '.join(tools)}")
        return {name: _schema(tools[name]) for name in self._config.only or tools}


def _schema(tool: types.Tool) -> Schema:
    function = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
    return {"type": "function", "function": function}


def _as_text(block: types.ContentBlock, tool: str) -> str:
    content = block.resource if isinstance(block, types.EmbeddedResource) else block
    if isinstance(content, types.TextContent | types.TextResourceContents):
        return content.text
    if isinstance(content, types.ResourceLink):
        return content.model_dump_json(by_alias=True, exclude_none=True)
    kind = content.mime_type or "binary"
    warnings.warn(f"the tool {tool} returned {kind} content, which the model is not shown", stacklevel=1)
    return f"[{kind} content was left out, as it is not text]"


def _cause(error: Exception, errors: TextIO) -> str:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    cause = "it did not answer in time; raise episode.timeout_s" if isinstance(error, TimeoutError) else str(error)
    errors.seek(max(0, errors.seek(0, os.SEEK_END) - ERROR_BYTES))
    return f"{cause or repr(error)}\n{errors.read()}".strip()
