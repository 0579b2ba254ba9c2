"""The two ways to talk to a served model: over HTTP, and in the terminal."""

import asyncio
import ipaddress
import secrets
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from actors.agents.endpoint import Endpoint, Line
from actors.agents.protocols import Ask, Json, Refusal, message
from common.errors import InputError
from verbatim.commands.serving.model import ServedModel

MAX_BODY_MB = 16


def serve(model: ServedModel, name: str, host: str, port: int, api_key: str | None) -> None:
    key = api_key or (None if _is_loopback(host) else f"sk-{secrets.token_hex(24)}")

    def line_of(given: str) -> Line | None:
        is_valid = not key or secrets.compare_digest(ascii(given), ascii(key))
        return Line(model.dialogue()) if is_valid else None

    endpoint = Endpoint(line_of, name, MAX_BODY_MB)
    with _running(model) as runner, ExitStack() as stack:
        stack.callback(lambda: runner.run(endpoint.close()))
        port = runner.run(endpoint.start(host, port))  # first, so that a port in use does not wait for the weights
        runner.run(model.start())
        if key and not api_key:
            model.console.say(f"other machines can reach this address, so requests need the API key {key}")
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        model.console.say(f"serving at {url} (OpenAI's clients take {url}/v1)", "bold")
        runner.run(model.until_dead())


def chat(model: ServedModel, options: Json, max_tokens: int | None) -> None:
    console, previous = model.console, None
    with _running(model) as runner:
        runner.run(model.start())
        for text in filter(str.strip, _typed()):
            if text.strip() == "/new":
                previous = None
                continue
            ask = Ask(messages=[message("user", text)], options=options, max_tokens=max_tokens)
            ask.previous_response_id = previous
            try:
                [reply] = runner.run(model.dialogue().answer(ask))
            except Refusal as refusal:
                if not sys.stdin.isatty():
                    raise InputError(str(refusal)) from None
                console.warn(f"{refusal}. Type /new to begin again")
                continue
            previous = reply.id
            for part, style in ((reply.reasoning, "dim"), (reply.content, None)):
                for line in part.expandtabs(4).split("\n") if part or not style else []:
                    console.say(line, style)
            if reply.ending == "length":
                console.warn(f"the answer was cut off after {reply.completion_tokens} tokens")


def _typed() -> Iterator[str]:
    try:
        while True:
            yield input("> " if sys.stdin.isatty() else "")
    except EOFError:
        return
    except UnicodeDecodeError as error:
        raise InputError(f"standard input is not text: {error}") from None


@contextmanager
def _running(model: ServedModel) -> Iterator[asyncio.Runner]:
    """Ctrl-C and SIGTERM end the block, and are no failure."""
    with suppress(KeyboardInterrupt), asyncio.Runner() as runner, ExitStack() as stack:
        stack.callback(lambda: runner.run(model.close()))
        with suppress(ValueError):  # only the main thread gets signals
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        yield runner


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
