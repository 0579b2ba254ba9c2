"""A row with a mark in the place of each text. Its rendering shows what the template does to all rows of that shape."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from common.chat.answers import tidied
from common.chat.parts import content_of, parts_of
from common.chat.prefixes import REASONING_KEYS
from common.chat.template import Message
from common.data.chats import trains
from common.data.examples import Example, Prompt
from common.errors import InputError
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import TokenSequence

MARK = re.compile(r"zq(\d+)qz")


class Outline:
    def __init__(self, row: Example, markers: re.Pattern[str]) -> None:
        """The `markers` are those that the template knows. It may act on them in an answer, so they stay."""
        self.texts: list[str] = []  # all that was taken out, as the template might spell it
        self._parts: list[tuple[int, str]] = []  # for each mark, the index of its message and what it stands for
        self._row, self._markers, self._index = row, markers, -1
        self._call_ids: dict[str, str] = {}
        self._prompt, self._completion = self._of(row.prompt), row.completion and self._of(row.completion)
        self.shape = repr((self._prompt, self._completion, row.tools))

    @property
    def example(self) -> Example:
        return replace(self._row, prompt=self._prompt, completion=self._completion)

    def check(self, tokenizer: Tokenizer, sequences: Sequence[TokenSequence]) -> Iterator[str]:
        """Refuses the row unless each part is rendered once, with the loss that it asks for. Yields lesser losses."""
        prompt, answers = self._prompt, self._completion or []
        if isinstance(prompt, str) or isinstance(answers, str):
            return
        messages, seen, learned = prompt + answers, Counter[str](), Counter[str]()
        trained = [index for index, message in enumerate(answers, len(prompt)) if trains(message)]
        for sequence in sequences:
            seen |= Counter(MARK.findall(tokenizer.decode(sequence.token_ids.tolist())))
            learned.update(MARK.findall(tokenizer.decode(sequence.token_ids[sequence.loss_mask == 1].tolist())))
        for mark, (index, kind) in enumerate(self._parts):
            times, role = seen[str(mark)], messages[index]["role"]
            part = f"the {kind} of message {index + 1} ({role})"
            if trained and index > trained[-1]:
                yield "the messages after the last answer that trains are left out"
            elif not times and role == "assistant" and index not in trained and kind in ("reasoning", "text"):
                if kind == "text":  # many templates drop the reasoning of earlier turns by design
                    yield "the chat template drops the text of an earlier answer"
            elif not times:
                raise self._refusal(f"drops {part}")
            elif times > 1 and kind != "tool call":  # a reply may repeat its tool's name
                raise self._refusal(f"writes {part} {times} times")
            elif bool(learned[str(mark)]) != (index in trained):
                raise self._refusal(f"puts {part} {'outside' if index in trained else 'among'} the tokens that train")
        shown = tokenizer.decode(sequences[-1].token_ids.tolist())
        if any(str(tool.get("function", tool).get("name", "")) not in shown for tool in self._row.tools):
            yield "the chat template does not show the model the tools"

    def _refusal(self, fault: str) -> InputError:
        return InputError(f"{self._row.place}: the chat template {fault}. Change the row, or set model.chat_template")

    def _of(self, part: Prompt) -> Prompt:
        return self._mark(part, "text") if isinstance(part, str) else list(map(self._message, part))

    def _message(self, message: Message) -> Message:
        self._index += 1
        if message["role"] == "assistant":
            message = tidied(message) if len(message) > 2 else message
            outline = message | {"content": self._between_markers(message["content"], "text")}
        elif "images" in message:
            outline = message | content_of(
                self._mark(p, "text") if isinstance(p, str) else p for p in parts_of(message)
            )
        else:
            outline = message | {"content": self._mark(message["content"], "text", message["role"] == "tool")}
        if len(message) == 2:
            return outline
        fields = {key: str(message[key]) for key in REASONING_KEYS if message.get(key)}
        marks = {text: self._between_markers(text, "reasoning") for text in dict.fromkeys(fields.values())}
        outline |= {key: marks[text] for key, text in fields.items()}
        if "tool_call_id" in message:
            outline["tool_call_id"] = self._call_id(message["tool_call_id"])
        return (
            outline | {"tool_calls": list(map(self._call, calls))} if (calls := message.get("tool_calls")) else outline
        )

    def _between_markers(self, text: str, last_kind: str) -> str:
        *pieces, last = self._markers.split(text)
        pieces[::2] = [self._mark(piece, "reasoning") for piece in pieces[::2]]
        return "".join(pieces) + self._mark(last, last_kind)

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = call.get("function", call)
        self.texts.append(function["name"])
        marked = {
            "name": self._mark(function["name"], "tool call"),
            "arguments": self._value(function.get("arguments")),
        }
        outline = call | ({"function": function | marked} if "function" in call else marked)
        return outline | {"id": self._call_id(call["id"])} if "id" in call else outline

    def _value(self, value: object) -> object:
        if isinstance(value, dict):
            return {key: self._value(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._value, value))
        return value if value is None else self._mark(str(value), "arguments", is_quoted=True)

    def _call_id(self, own: object) -> str:
        self.texts.append(str(own))
        return self._call_ids.setdefault(str(own), f"call{len(self._call_ids):05d}")

    def _mark(self, text: str, kind: str, is_quoted: bool = False) -> str:
        if not text or text.isspace():
            return text
        self.texts.append(json.dumps(text, ensure_ascii=False) if is_quoted else text)
        self._parts.append((self._index, kind))
        return f"zq{len(self._parts) - 1}qz"
