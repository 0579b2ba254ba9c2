"""Anthropic's Messages API."""

from collections.abc import Iterator, Sequence

from actors.agents.protocols import (
    Ask,
    Event,
    Json,
    Reply,
    function_call,
    function_tool,
    message,
    options_of,
    spelt,
    tool_result,
)
from common.chat.template import Message

ENDINGS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", "stop_sequence": "stop_sequence"}
NOT_CONTENT = "thinking", "redacted_thinking", "tool_use", "tool_result"


def read(body: Json) -> Ask:
    system, tools = [message("system", body["system"])] if body.get("system") else [], body.get("tools") or []
    functions = [tool for tool in tools if "input_schema" in tool]
    others = [tool["type"] for tool in tools if "input_schema" not in tool]
    return Ask(
        messages=system + [own for sent in body["messages"] for own in _messages(sent)],
        tools=[function_tool(own["name"], own.get("description"), own["input_schema"]) for own in functions],
        max_tokens=body.get("max_tokens"),
        stop=body.get("stop_sequences") or [],
        options=options_of(body, others, (body.get("output_config") or {}).get("format")),
    )


def _messages(sent: Json) -> list[Message]:
    """Tools' results are blocks of a user's message here, and messages of their own in a chat template."""
    blocks = [{"type": "text", "text": sent["content"]}] if isinstance(sent["content"], str) else sent["content"]
    results = [tool_result(own["tool_use_id"], own.get("content")) for own in blocks if own["type"] == "tool_result"]
    calls = [function_call(own["id"], own["name"], own["input"]) for own in blocks if own["type"] == "tool_use"]
    thoughts = [own["thinking"] for own in blocks if own["type"] == "thinking"]
    content = [own for own in blocks if own["type"] not in NOT_CONTENT]
    return results if results and not content else [*results, message(sent["role"], content, thoughts, calls)]


def write(body: Json, replies: Sequence[Reply]) -> Json:
    [reply], blocks = replies, list[Json]()
    if reply.reasoning:
        blocks.append({"type": "thinking", "thinking": reply.reasoning, "signature": reply.id})
    if reply.content or not reply.calls:
        blocks.append({"type": "text", "text": reply.content})
    for call in reply.calls:
        function = call["function"]
        blocks.append({"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]})
    return {
        "id": f"msg_{reply.id}",
        "type": "message",
        "role": "assistant",
        "model": body.get("model", ""),
        "content": blocks,
        "stop_reason": ENDINGS[reply.ending],
        "stop_sequence": reply.stop_sequence,
        "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": reply.completion_tokens},
    }


def events(body: Json, response: Json) -> Iterator[Event]:
    return ((name, {"type": name, **data}) for name, data in _events(response))


def _events(response: Json) -> Iterator[tuple[str, Json]]:
    ending = {key: response[key] for key in ("stop_reason", "stop_sequence")}
    yield "message_start", {"message": response | dict.fromkeys(ending) | {"content": []}}
    for index, block in enumerate(response["content"]):
        streamed = [key for key in ("thinking", "signature", "text") if key in block]
        deltas = [{"type": f"{key}_delta", key: block[key]} for key in streamed]
        empty = block | dict.fromkeys(streamed, "")
        if "input" in block:
            empty, deltas = block | {"input": {}}, [{"type": "input_json_delta", "partial_json": spelt(block["input"])}]
        yield "content_block_start", {"index": index, "content_block": empty}
        yield from (("content_block_delta", {"index": index, "delta": delta}) for delta in deltas)
        yield "content_block_stop", {"index": index}
    yield "message_delta", {"delta": ending, "usage": response["usage"]}
    yield "message_stop", {}
