"""Agents as users write them, on the real clients. Each lets the model call one tool, and returns its last words."""

import json

SCHEMA = {"type": "object", "properties": {"a": {"type": "number"}}, "required": ["a"]}
ABOUT = {"name": "f", "description": "Doubles."}


def f(a: float) -> str:
    """Doubles."""
    return f"{2 * float(a):g}"


def used(arguments):
    try:
        return f(**arguments)
    except (TypeError, ValueError):
        return "error"


def openai_chat(question, url, key, model, stream):
    from openai import OpenAI

    completions, messages = OpenAI(base_url=f"{url}/v1", api_key=key).chat.completions, [question]
    tools = [{"type": "function", "function": ABOUT | {"parameters": SCHEMA, "strict": True}}]
    while True:
        if stream:
            with completions.stream(model=model, messages=messages, tools=tools) as events:
                events.until_done()
                said = events.current_completion_snapshot.choices[0].message
        else:
            said = completions.create(model=model, messages=messages, tools=tools).choices[0].message
        if not said.tool_calls:
            return said.content
        messages.append(said)
        for call in said.tool_calls:
            result = used(json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def openai_responses(question, url, key, model, stream):
    from openai import OpenAI

    responses, items = OpenAI(base_url=f"{url}/v1", api_key=key).responses, [question]
    tools = [{"type": "function", **ABOUT, "parameters": SCHEMA}]
    while True:
        if stream:
            with responses.stream(model=model, input=items, tools=tools) as events:
                response = events.get_final_response()
        else:
            response = responses.create(model=model, input=items, tools=tools)
        if not (calls := [item for item in response.output if item.type == "function_call"]):
            return response.output_text
        items += response.output
        for call in calls:
            result = used(json.loads(call.arguments))
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})


def anthropic_messages(question, url, key, model, stream):
    from anthropic import Anthropic

    client, messages = Anthropic(base_url=url, api_key=key), [question]
    request = {"model": model, "max_tokens": 1024, "tools": [ABOUT | {"input_schema": SCHEMA}]}
    while True:
        if stream:
            with client.messages.stream(messages=messages, **request) as events:
                said = events.get_final_message()
        else:
            said = client.messages.create(messages=messages, **request)
        if said.stop_reason != "tool_use":
            return "".join(block.text for block in said.content if block.type == "text")
        calls = [block for block in said.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": used(call.input)} for call in calls]
        messages += [{"role": "assistant", "content": said.content}, {"role": "user", "content": results}]


async def agents_responses(question, url, key, model, stream, kind="OpenAIResponsesModel"):
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key=key) as client:
        agent = agents.Agent(name="a", model=getattr(agents, kind)(model, client), tools=[agents.function_tool(f)])
        if not stream:
            return (await agents.Runner.run(agent, [question])).final_output
        run = agents.Runner.run_streamed(agent, [question])
        async for _ in run.stream_events():
            pass
        return run.final_output


async def agents_chat(*arguments):
    return await agents_responses(*arguments, kind="OpenAIChatCompletionsModel")


def langchain_chat(question, url, key, model, stream, **options):
    from langchain_core.messages import ToolMessage
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(base_url=f"{url}/v1", api_key=key, model=model, streaming=stream, **options).bind_tools([f])
    messages = [question]
    while (said := chat.invoke(messages)).tool_calls:
        messages += [said, *(ToolMessage(used(call["args"]), tool_call_id=call["id"]) for call in said.tool_calls)]
    return str(said.text)


def langchain_responses(*arguments):
    return langchain_chat(*arguments, use_responses_api=True)


CLIENTS = {
    client.__name__: client
    for client in (
        *(openai_chat, openai_responses, anthropic_messages),
        *(agents_chat, agents_responses, langchain_chat, langchain_responses),
    )
}


def agent(example, base_url, api_key, model):
    question = {"role": "user", "content": example["prompt"]}
    return CLIENTS[example["client"]](question, base_url, api_key, model, example["stream"])
