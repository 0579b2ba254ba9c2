"""Turns a row with written answers into an episode whose loss is on the assistant's tokens and their end token."""

from contextlib import suppress

from common.chat.conversation import MARK, Conversation
from common.chat.overlap import shared
from common.chat.prompts import prompt_ids, render
from common.chat.template import Message, RenderError
from common.config import History
from common.data.examples import Example
from common.errors import InputError
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import Episode, TokenSequence, Turn, to_sequences


def demonstration(tokenizer: Tokenizer, row: Example, history: History = "buffer") -> Episode:
    """Each answer follows the very IDs that sampling would be given, so prompt and answer are encoded apart."""
    assert row.completion
    if not row.prompt:  # plain text, of which only the first token has nothing to be predicted from
        ids = tokenizer.start_ids + tokenizer.encode(render(tokenizer, row, row.completion))
        ids = ids[len(tokenizer.start_ids) :] if ids[:1] == ids[1:2] == tokenizer.start_ids else ids
        ended = ids[1:] and ids[-1] in tokenizer.stop_ids
        return Episode(to_sequences([Turn(ids[:1], ids[1:] + ([] if ended else _ended(tokenizer, "", row.place)))]))
    if isinstance(row.prompt, str) or isinstance(row.completion, str):
        answer = _ended(tokenizer, render(tokenizer, row, row.completion), row.place)
        return Episode(to_sequences([Turn(prompt_ids(tokenizer, row), answer)]))
    messages = row.prompt + row.completion
    places = [index for index in range(len(row.prompt), len(messages)) if messages[index]["role"] == "assistant"]
    answers = [_answer(tokenizer, row, messages[: index + 1]) for index in places]
    try:
        conversation = Conversation(tokenizer, messages[: places[0]], row.tools, history)
        turns = [Turn(conversation.context, answers[0])]
        for before, index, answer in zip(places, places[1:], answers[1:], strict=False):
            conversation.extend(turns[-1].ids, messages[before], messages[before + 1 : index])
            turns.append(Turn(conversation.context, answer))
    except RenderError as error:
        raise InputError(f"{row.place}: cannot render this row: {error}") from None
    return Episode(to_sequences(turns))


def rendered(tokenizer: Tokenizer, row: Example, history: History) -> tuple[TokenSequence, ...]:
    """The example's prompt, with its answers if it has any."""
    if row.completion:
        return demonstration(tokenizer, row, history).sequences
    return to_sequences([Turn(prompt_ids(tokenizer, row), [])])


def _turn(tokenizer: Tokenizer, row: Example, messages: list[Message]) -> str:
    """What the template writes for the last message, after its prompt."""
    before, whole = render(tokenizer, row, messages[:-1]), render(tokenizer, row, messages, to_be_answered=False)
    for call in messages[-1].get("tool_calls") or []:
        if str(call.get("function", call).get("name")) not in whole[shared(before, whole) :]:
            raise InputError(f"{row.place}: the chat template drops tool calls; set model.chat_template")
    if whole.startswith(before):
        return whole[len(before) :]
    # The template has rewritten something earlier, so the turn is found by what opens it.
    marked = render(tokenizer, row, [*messages[:-1], {"role": "assistant", "content": MARK}], to_be_answered=False)
    if marked.count(MARK) == 1 and messages[-1].keys() == {"role", "content"}:
        return messages[-1]["content"] + marked.partition(MARK)[2]
    unasked = render(tokenizer, row, messages[:-1], to_be_answered=False)
    opening = before[shared(before, unasked) :]
    if opening and whole.count(opening) >= before.count(opening):
        return whole.rpartition(opening)[2]
    raise InputError(
        f"{row.place}: the chat template does not write message {len(messages)} after its own prompt for an answer, so "
        "the assistant's tokens cannot be found. Set model.chat_template, or give the prompt and completion as strings"
    )


def _answer(tokenizer: Tokenizer, row: Example, messages: list[Message]) -> list[int]:
    text = _turn(tokenizer, row, messages)
    if not set(tokenizer.encode_continuation(text)) & set(tokenizer.stop_ids):
        plain = [*messages[:-1], {"role": "assistant", "content": MARK}]
        ending = render(tokenizer, row, plain, to_be_answered=False).partition(MARK)[2]
        # A base model's template may end a turn with a marker that does not stop it, and that rewards would see.
        if any(map(tokenizer.is_special, tokenizer.encode(ending))):
            text = text.removesuffix(ending)
        # GLM has no end of turn, and stops on the marker that opens the reply.
        calls = messages[-1].get("tool_calls")
        with suppress(RenderError):
            following = tokenizer.template.render([*plain, {"role": "tool" if calls else "user", "content": "."}])
            first = tokenizer.encode_continuation(following.partition(MARK)[2].lstrip())[:1]
            text += tokenizer.decode(first) if set(first) <= set(tokenizer.stop_ids) else ""
    return _ended(tokenizer, text, row.place)


def _ended(tokenizer: Tokenizer, text: str, place: str) -> list[int]:
    """The IDs up to the one that would end sampling. If the text has none, the tokenizer's end token is added."""
    ids = tokenizer.encode_continuation(text)
    end = next((index for index, token in enumerate(ids) if token in tokenizer.stop_ids), None)
    if end is None:
        if not tokenizer.stop_ids:
            raise InputError("the model has no end token, so it cannot be taught to stop")
        end_token = tokenizer.transformers.eos_token_id
        return [*ids, tokenizer.stop_ids[0] if end_token is None else end_token]
    if str(tokenizer.transformers.decode(ids[end:], skip_special_tokens=True)).strip():
        raise InputError(f"{place}: an answer goes on after the end token {tokenizer.piece(ids[end])!r}; remove that")
    return ids[: end + 1]
