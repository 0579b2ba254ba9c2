"""An MCP server. With a port it speaks HTTP, and wants the token `sesame`; with `old` too, the 2025 protocol."""

import asyncio
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import uvicorn
from mcp import types
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from starlette.responses import Response

server = MCPServer("notes", log_level="WARNING")
NOTES = []


@server.tool()
def note(text: str) -> int:
    """Keeps a text, and counts those that are kept."""
    NOTES.append(text)
    return len(NOTES)


@server.tool(name="do-as-told", structured_output=False)
async def obey(order: str):
    match order:
        case "raise":
            raise ToolError("that is not allowed")
        case "wait":
            await asyncio.sleep(99)
        case "block":
            time.sleep(99)
        case "die":
            os._exit(1)
        case "spawn":
            return f"{os.getpid()} {subprocess.Popen(['sleep', '99']).pid}"
        case "where":
            return json.dumps([str(Path.cwd()), dict(os.environ)])
        case "structure":
            return types.CallToolResult(content=[], structured_content={"rooms": [7]})
    return [
        types.TextContent(text="Here:"),
        types.AudioContent(data="AAAA", mime_type="audio/wav"),
        types.ImageContent(data="R0lGODdhAgABAIEAAAAAAAAAAAAAAAAAACwAAAAAAgABAAAIBQABAAgIADs=", mime_type="image/gif"),
        types.EmbeddedResource(resource=types.TextResourceContents(uri="note://a", text="A note.")),
        types.ResourceLink(name="b", uri="note://b"),
    ]


def serve_http(port, is_old):
    inner = server.streamable_http_app()

    async def app(scope, receive, send):
        headers = dict(scope.get("headers", []))
        if scope["type"] == "http" and headers.get(b"authorization") != b"Bearer sesame":
            return await Response(status_code=401)(scope, receive, send)
        if is_old and headers.get(b"mcp-method") == b"server/discover":
            return await Response(status_code=400)(scope, receive, send)
        await inner(scope, receive, send)

    uvicorn.run(app, port=port, log_level="warning")


if sys.argv[1:]:
    serve_http(int(sys.argv[1]), "old" in sys.argv)
else:
    server.run()
