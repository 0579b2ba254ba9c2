"""What the endpoint adds to a call, beside a bare server that parses the same body. Its engine answers at once."""

import asyncio
import json
import threading
import time
from http.client import HTTPConnection
from statistics import median

from aiohttp import web

from actors.agents.dialogue import Dialogue
from actors.agents.endpoint import Endpoint, Line
from actors.engines import Request, Sample
from actors.rollout.recorder import Recorder
from benchmarks.measuring import MODEL, describe_machine, freeze, spread
from common.chat.parsing import Parser
from common.config import ModelConfig
from common.data.examples import Example
from common.tokenizer.tokenizer import Tokenizer

WORDS, REPEATS = 100, 9  # in each answer and each reply
HISTORIES = 1000, 8000, 32000, 128000  # tokens
PATH = "/v1/chat/completions"


async def start(lines):
    async def bare(request):
        await request.json()
        return web.json_response({})

    (app := web.Application(client_max_size=10**8)).router.add_post(PATH, bare)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    return runner.addresses[0][1], await Endpoint(lines.get, MODEL, 16).start("127.0.0.1")


def new_line(tokenizer, parser):
    ids = [*tokenizer.encode("An" + " answer" * WORDS), tokenizer.stop_ids[0]]

    async def sample(context, *_):
        Request(tuple(context), (0,), len(ids), 1)  # as for a real engine
        return Sample(ids, [-1.0] * len(ids), [0] * len(ids), "stop")

    return Line(Dialogue(Recorder(Example(0, "", "", {}), tokenizer, (), sample, "buffer", 10**6), parser, 10**6))


def timed(connection, body):
    started = time.perf_counter()
    connection.request("POST", PATH, body, {"X-Api-Key": "key"})
    answer = connection.getresponse().read()
    return 1000 * (time.perf_counter() - started), json.loads(answer)


def main():
    describe_machine("aiohttp", "transformers")
    tokenizer, lines = Tokenizer(freeze(ModelConfig(name=MODEL))), {}
    threading.Thread(target=(loop := asyncio.new_event_loop()).run_forever, daemon=True).start()
    ports = asyncio.run_coroutine_threadsafe(start(lines), loop).result()
    bare, endpoint = (HTTPConnection("127.0.0.1", port) for port in ports)
    found = {size: [] for size in HISTORIES}
    for _ in range(REPEATS):
        lines["key"], messages, tokens = new_line(tokenizer, Parser(tokenizer)), [], 0
        for size in HISTORIES:
            while tokens < size:
                messages.append({"role": "user", "content": f"Reply {len(messages)}:" + " more" * WORDS})
                body = json.dumps({"messages": messages}).encode()
                (floor, _), (own, answer) = timed(bare, body), timed(endpoint, body)
                messages.append(answer["choices"][0]["message"])
                tokens = answer["usage"]["prompt_tokens"]
            found[size].append((floor, own))
        assert not any(lines["key"].dialogue.finish())
    for size, pairs in found.items():
        floors, calls = zip(*pairs, strict=True)
        print(f"{size} tokens: {spread(calls, '.2f')} ms a call, and {median(floors):.2f} on a bare server")


if __name__ == "__main__":
    main()
