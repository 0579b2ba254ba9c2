"""An agent for any OpenAI-compatible server. It reads a question as JSON, and may look rooms up to answer it."""

import json
import os
import sys
from urllib.request import Request, urlopen

from directory import room

PARAMETERS = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
ROOM = {"name": "room", "description": "Finds a person's room.", "parameters": PARAMETERS}


def complete(messages):
    body = {"model": "any", "messages": messages, "tools": [{"type": "function", "function": ROOM}]}
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "Content-Type": "application/json"}
    request = Request(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", json.dumps(body).encode(), headers)
    with urlopen(request) as response:
        return json.load(response)["choices"][0]["message"]


def run(call):
    try:
        return str(room(**json.loads(call["function"]["arguments"])))
    except (LookupError, TypeError) as error:
        return f"error: {error}"


def answer(question):
    messages = [{"role": "user", "content": question}]
    for _ in range(3):
        messages.append(said := complete(messages))
        if not said.get("tool_calls"):
            break
        messages += [{"role": "tool", "tool_call_id": call["id"], "content": run(call)} for call in said["tool_calls"]]
    return said["content"]


if __name__ == "__main__":
    print(answer(json.load(sys.stdin)["prompt"]))
