"""OpenAI's chat completions."""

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


def read(body: Json) -> Ask:
    tools, stop = body.get("tools") or [], body.get("stop") or []
    functions = [tool["function"] for tool in tools if "function" in tool]
    return Ask(
        messages=list(map(_message, body["messages"])),
        tools=[function_tool(own["name"], own.get("description"), own.get("parameters")) for own in functions],
        max_tokens=body.get("max_completion_tokens") or body.get("max_tokens"),
        stop=[stop] if isinstance(stop, str) else stop,
        n=body.get("n") or 1,
        options=options_of(
            body, [tool["type"] for tool in tools if "function" not in tool], body.get("response_format")
        ),
    )


def _message(sent: Json) -> Message:
    if sent.get("images"):
        raise Refusal('a message has the key "images"; send each as a part of its content, of the type image_url')
    if sent["role"] in ("tool", "function"):
        return tool_result(sent.get("tool_call_id"), sent.get("content"))
    older = [{"function": sent["function_call"]}] if sent.get("function_call") else []
    calls = [
        function_call(call.get("id"), call["function"]["name"], call["function"].get("arguments"))
        for call in sent.get("tool_calls") or older
    ]
    return message(sent["role"], sent.get("content"), sent.get("reasoning") or sent.get("reasoning_content"), calls)


def write(body: Json, replies: Sequence[Reply]) -> Json:
    prompt, sampled = replies[0].prompt_tokens, sum(reply.completion_tokens for reply in replies)
    return {
        "id": f"chatcmpl-{replies[0].id}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": body.get("model", ""),
        "choices": [_choice(index, reply) for index, reply in enumerate(replies)],
        "usage": {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled},
    }


def _choice(index: int, reply: Reply) -> Json:
    said: Json = {"role": "assistant", "content": reply.content or (None if reply.calls else "")}
    if reply.reasoning:  # each client keeps one of the two
        said |= {"reasoning": reply.reasoning, "reasoning_content": reply.reasoning}
    if reply.calls:
        said["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": spelt(call["function"]["arguments"])}}
            for call in reply.calls
        ]
    ending = "stop" if reply.ending == "stop_sequence" else reply.ending
    return {"index": index, "message": said, "finish_reason": ending, "logprobs": None}


def events(body: Json, response: Json) -> Iterator[Event]:
    chunk = {key: response[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    for choice in response["choices"]:
        said = choice["message"]
        thought = {key: said[key] for key in ("reasoning", "reasoning_content") if key in said}
        calls = [call | {"index": index} for index, call in enumerate(said.get("tool_calls", []))]
        parts = [thought, said["content"] and {"content": said["content"]}, calls and {"tool_calls": calls}]
        for delta in [{"role": "assistant", "content": ""}, *filter(None, parts), {}]:
            ending = None if delta else choice["finish_reason"]
            yield None, chunk | {"choices": [{"index": choice["index"], "delta": delta, "finish_reason": ending}]}
    if (body.get("stream_options") or {}).get("include_usage"):
        yield None, chunk | {"choices": [], "usage": response["usage"]}
    yield None, "[DONE]"
