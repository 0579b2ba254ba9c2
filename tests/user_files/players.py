"""Agents on the standard library alone, good and bad. Run as a program, it is one too."""

import asyncio
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen


@dataclass
class Notes:
    words: str


def ask(url, key, messages, **more):
    body = json.dumps({"messages": messages, **more}).encode()
    with urlopen(Request(f"{url}/v1/chat/completions", body, {"Authorization": f"Bearer {key}"})) as response:
        return json.load(response)["choices"][0]["message"]


def user(text):
    return {"role": "user", "content": text}


def branching(example, base_url, api_key):
    """Two turns, and then a summary of them. Its reward is the share of letters in the last answer."""
    messages = [*example["prompt"]]
    messages += [ask(base_url, api_key, messages, temperature=0.1), user("more")]
    summary = ask(base_url, api_key, messages)["content"]
    last = ask(base_url, api_key, [user(f"So far: {summary[:4]}")])["content"]
    return sum(map(str.isalpha, last)) / (1 + len(last))


def obedient(example, base_url, api_key, **kwargs):
    """Does what the model says."""
    if example.get("skip"):
        return 1
    order, _, rest = ask(base_url, api_key, [user("hi")])["content"].partition(" ")
    if order.endswith("+child"):
        Path(rest).write_text(str(subprocess.Popen(["sleep", "600"]).pid))
    match order.removesuffix("+child"):
        case "raise":
            raise LookupError("no such room")
        case "exit":
            sys.exit(3)
        case "die":
            os._exit(1)
        case "sleep":
            time.sleep(600)
        case "loop":
            while True:
                ask(base_url, api_key, [user("hi")])
        case "pester":
            while True:
                try:
                    ask(base_url, "wrong", [user("hi")])
                except HTTPError:
                    time.sleep(0.05)
        case "notes":
            return Notes(rest)
        case "array":
            import numpy as np

            return np.array(float(rest))
        case "key":
            return [base_url, api_key]
    return float(rest)


async def waiting(example, base_url, api_key):
    import aiohttp

    request = {"headers": {"X-Api-Key": api_key}, "json": {"messages": [user("hi")]}}
    async with aiohttp.request("POST", f"{base_url}/v1/messages", **request) as response:
        text = (await response.json())["content"][0]["text"]
    await asyncio.sleep(float(text))
    return 1


def unfit(example, url):
    return 0


def noted(results, log_extra, **kwargs):
    log_extra("result", [getattr(result, "words", result) for result in results])
    return [0.5] * len(results)


if __name__ == "__main__":
    assert os.environ["OPENAI_BASE_URL"] == os.environ["ANTHROPIC_BASE_URL"] + "/v1"
    assert os.environ["OPENAI_API_KEY"] == os.environ["ANTHROPIC_API_KEY"]
    print("starting", file=sys.stderr, flush=True)
    print("a line of its log")
    print(obedient(json.load(sys.stdin), os.environ["ANTHROPIC_BASE_URL"], os.environ["OPENAI_API_KEY"]))
