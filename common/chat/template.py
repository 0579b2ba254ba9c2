"""A chat template with its options and its pinned date."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

from jinja2 import TemplateSyntaxError

from common.chat.parts import parts_of, with_parts
from common.images import ImageFile

Message = dict[str, Any]
Schema = dict[str, Any]  # of a tool, as transformers writes it

NONCE = str(10**24 + secrets.randbelow(10**24))  # unknown to any reply, and left alone by a template's filters
IMAGE = re.compile(f"{NONCE}image([0-9a-f]{{64}})")  # stands in a rendering for the tokens of one

# Shadows transformers' `strftime_now`, so that a template which reads the clock gets the run's first day.
# It is a macro because a template cannot be handed a function.
PINNED_CLOCK = """\
{%- macro strftime_now(format) -%}
  {%- for part in format.split("%%") -%}
    {%- set result = namespace(text=part) -%}
    {%- for code, value in pinned_date.items() -%}
      {%- set result.text = result.text.replace(code, value) -%}
    {%- endfor -%}
    {{- result.text ~ ("" if loop.last else "%") -}}
  {%- endfor -%}
{%- endmacro %}
"""


class RenderError(ValueError):
    """The template raised, or there is none."""


@dataclass(frozen=True)
class Template:
    tokenizer: Any  # of transformers
    date_parts: Mapping[str, str]
    options: Mapping[str, Any] = field(default_factory=dict)
    image_token: str | None = None  # if the run takes images
    rendered_images: WeakValueDictionary[str, ImageFile] = field(default_factory=WeakValueDictionary, compare=False)

    @property
    def source(self) -> str:
        return str(self.tokenizer.chat_template or "")

    def render(self, messages: Sequence[Message], tools: Sequence[Schema] = (), to_be_answered: bool = True) -> str:
        pictured = [message for message in messages if message.get("images")]
        if pictured and not self.image_token:
            raise RenderError("this run takes no images; set model.image_processor: {}")
        if not self.image_token:
            return self._text(messages, tools, to_be_answered)
        text = self._text(list(map(self._with_places, messages)), tools, to_be_answered)
        if not pictured:
            return text
        images = [part for message in pictured for part in parts_of(message) if isinstance(part, ImageFile)]
        first, *rest = text.split(self.image_token)
        if len(rest) != len(images) or len(images) < sum(len(message["images"]) for message in pictured):
            raise RenderError(f"the chat template writes {len(rest)} image token(s) for {len(images)} image(s)")
        self.rendered_images.update({image.digest: image for image in images})
        return first + "".join(f"{NONCE}image{image.digest}{after}" for image, after in zip(images, rest, strict=True))

    def _with_places(self, message: Message) -> Message:
        is_listed = isinstance(message.get("content"), str) and ("images" in message or self._needs_parts)
        return with_parts(message, lambda _: {"type": "image"}) if is_listed else message

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates for images write nothing of a content that is a string."""
        try:
            return NONCE not in self._text([{"role": "user", "content": NONCE}], (), True)
        except RenderError:
            return True

    def _text(self, messages: Sequence[Message], tools: Sequence[Schema], to_be_answered: bool) -> str:
        if not self.tokenizer.chat_template:
            raise RenderError("the model has no chat template; set model.chat_template, or use string prompts")
        if "'developer'" not in self.source and '"developer"' not in self.source:  # OpenAI's newer name for it
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        try:
            try:
                text = self._render(messages, tools, to_be_answered)
            except TypeError:  # some templates join a call's arguments as a string
                text = self._render([_with_spelt_arguments(message) for message in messages], tools, to_be_answered)
            return text.encode().decode()  # JSON can spell half of a surrogate pair, which is no text
        except TemplateSyntaxError as error:
            line = error.lineno - PINNED_CLOCK.count("\n")
            raise RenderError(f"line {line} of the template is not valid Jinja: {error.message}") from None
        except Exception as error:  # a template is a program, and may raise anything
            raise RenderError(str(error) or type(error).__name__) from None

    def _render(self, messages: Sequence[Message], tools: Sequence[Schema], to_be_answered: bool) -> str:
        return self.tokenizer.apply_chat_template(
            list(messages),
            tools=list(tools) or None,
            chat_template=PINNED_CLOCK + self.tokenizer.get_chat_template(tools=list(tools) or None),
            tokenize=False,
            add_generation_prompt=to_be_answered,
            **{**self.options, "pinned_date": self.date_parts},
        )


def tool_call(name: str, arguments: object, number: int) -> dict[str, Any]:
    """Mistral's templates insist on an ID of nine letters and digits."""
    return {"id": f"call{number:05d}", "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_reply(call: Mapping[str, Any], content: str) -> Message:
    return {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": content}


def _with_spelt_arguments(message: Message) -> Message:
    def spelt(call: dict[str, Any]) -> dict[str, Any]:
        function = call.get("function", call)
        arguments = function.get("arguments", {})
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return call | {"function": function | {"arguments": text}}

    return message | {"tool_calls": list(map(spelt, message["tool_calls"]))} if message.get("tool_calls") else message
