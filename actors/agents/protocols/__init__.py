"""What a call of the model asks for and gets, in any protocol. Each module here translates one, with three functions.

`read(body)` gives an `Ask`. `write(body, replies)` gives the response, and `events(body, response)` its stream.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, Field, PositiveInt

from common.chat.parts import content_of, is_image_part, source_of
from common.chat.template import Message, Schema
from common.errors import InputError
from common.images import ImageFile

Json = dict[str, Any]
Event = tuple[str | None, Json | str]  # its name, and its data
ROLES = "system", "developer", "user", "assistant", "tool"
# Options that would change what is sampled, each with the values at which it does not.
NEUTRAL: dict[str, list[object]] = {
    **{name: [0] for name in ("frequency_penalty", "presence_penalty", "min_p", "min_tokens")},
    **{name: [{}] for name in ("seed", "logit_bias", "temperature", "top_p", "top_k")},
    "repetition_penalty": [1],
    **{name: [{}, []] for name in ("chat_template_kwargs", "reasoning_effort", "reasoning", "thinking", "functions")},
    "parallel_tool_calls": [True],
    "tool_choice": ["auto", {"type": "auto"}],
    "response_format": [{"type": "text"}],
}


class Ask(BaseModel):
    messages: list[Any] = Field(min_length=1)  # from `message`
    tools: list[Any] = []  # from `function_tool`
    max_tokens: PositiveInt | None = None
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field(default=[], max_length=64)
    n: int = Field(default=1, ge=1, le=128)
    options: Json = {}  # from `options_of`
    previous_response_id: str | None = None  # the reply whose history the messages follow


@dataclass(frozen=True)
class Reply:
    id: str
    content: str
    reasoning: str
    calls: list[Json]  # as in a message
    ending: str  # stop, length, tool_calls or stop_sequence
    stop_sequence: str | None
    prompt_tokens: int
    completion_tokens: int


class Refusal(Exception):
    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.code, self.status = code, status

    @property
    def body(self) -> Json:
        """One that the clients of all three protocols read."""
        kinds = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 500: "api_error"}
        kind = kinds.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self), "code": self.code, "param": None}}


def message(role: object, content: object, reasoning: object = None, calls: Iterable[Json] = ()) -> Message:
    if role not in ROLES:
        raise Refusal(f"a message has the role {role!r:.40}, which is none of {', '.join(ROLES)}")
    optional = {"reasoning_content": text_of(reasoning), "tool_calls": list(calls)}
    plain = {"role": role} | _content(content, role != "assistant") | ({"tool_call_id": ""} if role == "tool" else {})
    return plain | {key: value for key, value in optional.items() if value}


def tool_result(call_id: object, content: object) -> Message:
    return message("tool", content) | {"tool_call_id": text_of(call_id)}


def function_call(call_id: object, name: object, arguments: object) -> Json:
    """Arguments that do not spell a JSON object stay as they are."""
    with suppress(ValueError):
        if isinstance(arguments, str) and isinstance(parsed := json.loads(arguments or "{}"), dict):
            arguments = parsed
    function = {"name": text_of(name), "arguments": {} if arguments is None else arguments}
    return {"id": text_of(call_id), "type": "function", "function": function}


def function_tool(name: object, description: object, parameters: Json | None) -> Schema:
    """The same for every protocol, so that the model sees the same prompt."""
    parameters = {"type": "object", "properties": {}} | (parameters or {})
    function = {"name": text_of(name), "description": text_of(description), "parameters": parameters}
    return {"type": "function", "function": function}


def _content(content: object, may_have_images: bool) -> Json:
    if not (may_have_images and isinstance(content, list) and any(map(is_image_part, content))):
        return {"content": text_of(content)}
    try:
        return content_of([ImageFile.of(source_of(p)) if is_image_part(p) else text_of([p]) for p in content], "\n")
    except InputError as error:
        raise Refusal(str(error)) from None


def text_of(content: object) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise Refusal(f"expected text or a list of parts, not {content!r:.80}")
    texts = [part if isinstance(part, str) else part.get("text", part.get("refusal")) for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise Refusal("a message has a part that is not text, or an image where only text can be")
    return "\n".join(texts)


def options_of(body: Json, other_tools: Iterable[object], response_format: object) -> Json:
    """`other_tools` are the types of those that are no functions, which a provider would run itself."""
    given = body | {"response_format": response_format}
    options = {name: given[name] for name, values in NEUTRAL.items() if given.get(name) not in (None, *values)}
    return options | ({"tools of the type": kinds} if (kinds := list(other_tools)) else {})


def spelt(arguments: object) -> str:
    return json.dumps(arguments, ensure_ascii=False, default=str)
