"""Turns a row with written answers into an episode whose loss is on the assistant's tokens and their end token."""

from dataclasses import replace
from typing import Any

import numpy as np

from common.chat import prompt_ids, render
from common.data import PromptRow
from common.errors import InputError
from common.tokenizer import Tokenizer
from common.trajectory import Episode, Row

MARK = "VERBATIM-ANSWER"


def demonstration(tokenizer: Tokenizer, row: PromptRow) -> Episode:
    """Each answer follows the very IDs that sampling would be given, so prompt and answer are encoded apart.

    Turns share a sequence for as long as the template leaves the earlier ones as they were.
    """
    assert row.completion
    if isinstance(row.prompt, str) or isinstance(row.completion, str):
        turns = [(prompt_ids(tokenizer, row), render(tokenizer, row.completion, row.place))]
    else:
        messages = row.prompt + row.completion
        turns = [
            (
                prompt_ids(tokenizer, replace(row, prompt=messages[:end])),
                _turn(tokenizer, messages[: end + 1], row.place),
            )
            for end in range(len(row.prompt), len(messages))
            if messages[end]["role"] == "assistant"
        ]
    sequences: list[tuple[list[int], list[int]]] = []
    for prompt, text in turns:
        if not sequences or prompt[: len(sequences[-1][0])] != sequences[-1][0]:
            sequences.append(([], []))
        ids, mask = sequences[-1]
        answer = _ended(tokenizer, text, not isinstance(row.prompt, str), row.place)
        mask += [0] * (len(prompt) - len(ids)) + [1] * len(answer)
        ids[:] = prompt + answer
    return Episode(tuple(Row(np.array(ids, np.int32), np.array(mask, np.uint8)) for ids, mask in sequences))


def _turn(tokenizer: Tokenizer, messages: list[dict[str, Any]], place: str) -> str:
    """What the template writes for the last message, after its prompt."""
    before, whole = render(tokenizer, messages[:-1], place), render(tokenizer, messages, place, to_be_answered=False)
    if whole.startswith(before):
        return whole[len(before) :]
    # Its prompt opens something that a finished turn lacks, such as reasoning. The answer follows that prompt as it is.
    marked = render(tokenizer, [*messages[:-1], {"role": "assistant", "content": MARK}], place, to_be_answered=False)
    if marked.count(MARK) == 1 and messages[-1].keys() == {"role", "content"}:
        return messages[-1]["content"] + marked.partition(MARK)[2]
    raise InputError(
        f"{place}: the chat template does not write message {len(messages)} after its own prompt for an answer, so "
        "the assistant's tokens cannot be found. Set model.chat_template, or give the prompt and completion as strings"
    )


def _ended(tokenizer: Tokenizer, text: str, is_turn: bool, place: str) -> list[int]:
    """The IDs up to the one that would end sampling. If the text has none, the tokenizer's end token is added."""
    ids = tokenizer.encode_continuation(text)
    end = next((index for index, token in enumerate(ids) if token in tokenizer.stop_ids), None)
    if end is None:
        if not tokenizer.stop_ids:
            raise InputError("the model has no end token, so it cannot be taught to stop")
        # A base model's template may end a turn with a marker that does not stop it, and that rewards would see.
        trimmed = tokenizer.encode_continuation(text.rstrip())
        if is_turn and trimmed and tokenizer.is_special(trimmed[-1]):
            ids = trimmed[:-1]
        end_token = tokenizer.transformers.eos_token_id
        return [*ids, tokenizer.stop_ids[0] if end_token is None else end_token]
    if str(tokenizer.transformers.decode(ids[end:], skip_special_tokens=True)).strip():
        raise InputError(f"{place}: an answer goes on after the end token {tokenizer.piece(ids[end])!r}; remove that")
    return ids[: end + 1]
