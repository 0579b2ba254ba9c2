"""OpenAI's Responses API."""

import time
from collections.abc import Iterator, Sequence

from actors.agents.protocols import (
    Ask,
    Event,
    Json,
    Refusal,
    Reply,
    function_call,
    function_tool,
    message,
    options_of,
    spelt,
    tool_result,
)
from common.chat.template import Message

PREFIX = "resp_"


def read(body: Json) -> Ask:
    items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
    messages = [message("system", body["instructions"])] if body.get("instructions") else []
    for item in items:
        _add(messages, item)
    tools, previous = body.get("tools") or [], body.get("previous_response_id")
    functions = [tool for tool in tools if tool["type"] == "function"]
    others = [tool["type"] for tool in tools if tool["type"] != "function"]
    if body.get("conversation"):
        raise Refusal("conversations are not stored here; send the history, or previous_response_id")
    return Ask(
        messages=messages,
        tools=[function_tool(own["name"], own.get("description"), own.get("parameters")) for own in functions],
        max_tokens=body.get("max_output_tokens"),
        options=options_of(body, others, (body.get("text") or {}).get("format")),
        previous_response_id=previous and previous.removeprefix(PREFIX),
    )


def _add(messages: list[Message], item: Json) -> None:
    """One turn is several items: its reasoning, its text and its calls."""
    turn = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
    match item.get("type") or "message":
        case "message" if turn and item["role"] == "assistant" and not turn["content"]:
            turn["content"] = message("assistant", item["content"])["content"]
        case "message":
            messages.append(message(item["role"], item["content"]))
        case "reasoning":
            messages.append(message("assistant", "", item.get("content") or item.get("summary")))
        case "function_call":
            if not turn:
                messages.append(turn := message("assistant", ""))
            turn.setdefault("tool_calls", []).append(function_call(item["call_id"], item["name"], item["arguments"]))
        case "function_call_output":
            messages.append(tool_result(item["call_id"], item["output"]))
        case other:
            raise Refusal(f"input has an item of the type {other!r:.40}, which is not supported")


def write(body: Json, replies: Sequence[Reply]) -> Json:
    [reply], output = replies, list[Json]()
    if reply.reasoning:
        thought = [{"type": "reasoning_text", "text": reply.reasoning}]
        output.append({"type": "reasoning", "id": f"rs_{reply.id}", "summary": [], "content": thought})
    if reply.content or not reply.calls:
        text = [{"type": "output_text", "text": reply.content, "annotations": [], "logprobs": []}]
        output.append({"type": "message", "id": f"msg_{reply.id}", "role": "assistant", "content": text})
    for call in reply.calls:
        function = call["function"] | {"arguments": spelt(call["function"]["arguments"])}
        output.append({"type": "function_call", "id": f"fc_{reply.id}{call['id']}", "call_id": call["id"], **function})
    return {
        "id": PREFIX + reply.id,
        "object": "response",
        "created_at": int(time.time()),
        "model": body.get("model", ""),
        # Even if it was cut off, as openai-agents raises on any other, and the episode would go unscored.
        "status": "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if reply.ending == "length" else None,
        "output": [item | {"status": "completed"} for item in output],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": body.get("tools") or [],
        "usage": {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        },
    }


def events(body: Json, response: Json) -> Iterator[Event]:
    for number, (name, data) in enumerate(_events(response)):
        yield f"response.{name}", {"type": f"response.{name}", "sequence_number": number, **data}


def _events(response: Json) -> Iterator[tuple[str, Json]]:
    yield "created", {"response": response | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(response["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        empty: Json = {"arguments": ""} if "arguments" in item else {"content": []}
        yield "output_item.added", place | {"item": item | empty | {"status": "in_progress"}}
        if "arguments" in item:
            yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
            yield "function_call_arguments.done", place | {"arguments": item["arguments"], "name": item["name"]}
        for part in item.get("content", []):
            at = place | {"content_index": 0}
            yield "content_part.added", at | {"part": part | {"text": ""}}
            yield f"{part['type']}.delta", at | {"delta": part["text"], "logprobs": []}
            yield f"{part['type']}.done", at | {"text": part["text"], "logprobs": []}
            yield "content_part.done", at | {"part": part}
        yield "output_item.done", place | {"item": item}
    yield "completed", {"response": response}
