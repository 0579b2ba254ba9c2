"""The text that the model itself would write for an assistant's message, after the template's prompt for it."""

import re
from collections.abc import Sequence

from common.chat.overlap import shared
from common.chat.prefixes import REASONING_KEYS, reasoning_key
from common.chat.template import NONCE, Message, RenderError, Schema, Template

MARK = NONCE[::-1]
OPENER, CLOSER = "<think>", "</think>"
# Its closer may be missing, as in an answer that is only begun. So may its opener, where a prompt wrote that.
THOUGHT = re.compile(rf"(\s*{OPENER})?+(?P<text>.*?)(?:{CLOSER}\s*|(?(1)\Z|(?!)))", re.DOTALL)
THINKING_IS_OFF = (
    "message {} has reasoning, but the chat template's prompt for an answer leaves no room for any. Set "
    "model.template_options: {{enable_thinking: true}}, or take the reasoning out"
)


def with_reasoning(template: Template, message: Message) -> Message:
    """Data sets and templates each have their own field for reasoning."""
    key = _reasoning(message := tidied(message)) and reasoning_key(template)
    return message | {key: message.get(key) or _reasoning(message)} if key else message


def tidied(message: Message) -> Message:
    """Without markers round a reasoning field, and without a block in the content that adds nothing to that field."""
    fields = {key: str(message[key]) for key in REASONING_KEYS if message.get(key)}
    bare = {key: text.strip().removeprefix(OPENER).removesuffix(CLOSER).strip() for key, text in fields.items()}
    if fields and (thought := THOUGHT.match(message["content"])) and thought["text"].strip() in ("", *bare.values()):
        message = message | {"content": message["content"][thought.end() :]}
    return message | {key: text for key, text in bare.items() if text != fields[key].strip()}


def answer_text(template: Template, messages: Sequence[Message], tools: Sequence[Schema]) -> str:
    """For the last message. Its reasoning is one block, which the prompt may have opened, or opened and closed."""
    earlier, message = list(map(_bare, messages[:-1])), messages[-1]
    if _reasoning(message) and (THOUGHT.match(message["content"]) or CLOSER in _reasoning(message)):
        raise RenderError(f"message {len(messages)} has a reasoning field and another {OPENER} block; keep only one")
    if _reasoning(message) and _takes_reasoning_as_text(template):
        message = _bare(message) | {"content": f"{OPENER}\n{_reasoning(message)}\n{CLOSER}\n\n{message['content']}"}
    before, thought = template.render(earlier, tools), THOUGHT.match(message["content"])
    if before.rstrip().endswith(CLOSER):
        if _reasoning(message) or (thought and thought["text"].strip()):
            raise RenderError(THINKING_IS_OFF.format(len(messages)))
        message, thought = _bare(message), None
    is_open, text = before.rstrip().endswith(OPENER), _after(template, before, [*earlier, message], tools)
    if text is not None:
        is_kept = not thought or text.count(CLOSER) == message["content"].count(CLOSER)
        if is_kept and (not is_open or (CLOSER in text and not text.lstrip().startswith(OPENER))):
            return text
    # The template writes a past answer otherwise than it asks for a new one, so the two are joined here.
    if _reasoning(message):
        raise RenderError(THINKING_IS_OFF.format(len(messages)))
    body, space = _body(template, [*earlier, _bare(message)], tools), before[len(before.rstrip()) :]
    if not thought:
        return space + CLOSER + 2 * space + body if is_open else body
    return (thought[0][thought.start("text") :].removeprefix(space) if is_open else thought[0]) + body


def continued(template: Template, messages: Sequence[Message], tools: Sequence[Schema], rest: Message) -> list[str]:
    """The text of an answer that the last message begins, and that of its `rest`."""
    whole = messages[-1] | rest | {"content": messages[-1]["content"] + MARK + rest["content"]}
    parts = answer_text(template, [*messages[:-1], whole], tools).split(MARK)
    if len(parts) != 2:
        raise RenderError(f"the chat template cannot continue message {len(messages)}; give the prompt as a string")
    return parts


def _after(template: Template, before: str, messages: list[Message], tools: Sequence[Schema]) -> str | None:
    """What follows the prompt. If the template has rewritten something earlier, it is found by what opens it."""
    if (whole := template.render(messages, tools, to_be_answered=False)).startswith(before):
        return whole[len(before) :]
    opening = before[shared(before, template.render(messages[:-1], tools, to_be_answered=False)) :]
    return whole.rpartition(opening)[2] if opening and whole.count(opening) >= before.count(opening) else None


def _body(template: Template, messages: list[Message], tools: Sequence[Schema]) -> str:
    """The last message, from the place at which the template would write a plain answer's text."""
    whole = template.render(messages, tools, to_be_answered=False)
    plain = template.render([*messages[:-1], {"role": "assistant", "content": MARK}], tools, to_be_answered=False)
    head, found, _ = plain.partition(MARK)
    if not (found and whole.startswith(head.rstrip())):
        raise RenderError(
            f"the chat template does not write message {len(messages)} after its own prompt for an answer, so the "
            "assistant's tokens cannot be found. Set model.chat_template, or give the prompt and completion as strings"
        )
    return whole[shared(head, whole) :]


def _takes_reasoning_as_text(template: Template) -> bool:
    """Not one with other markers, even if it reads no field, or reads it only beside a call, as Gemma 4's may."""
    has_own_form = re.search(rf"[.'\"]({'|'.join(REASONING_KEYS)})\b|<\|channel", template.source)
    return ("think>" in template.source or not has_own_form) and not reasoning_key(template)


def _reasoning(message: Message) -> str:
    return next((str(message[key]) for key in REASONING_KEYS if str(message.get(key) or "").strip()), "")


def _bare(message: Message) -> Message:
    """Without reasoning, which a template may write in one rendering and drop from the next."""
    thought = THOUGHT.match(message["content"]) if message["role"] == "assistant" else None
    others = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    return others | {"content": message["content"][thought.end() :]} if thought else others
