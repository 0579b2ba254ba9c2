"""Turns a row with written answers into an episode whose loss is on the assistant's tokens and their end token."""

from contextlib import suppress

from common.chat.answers import MARK, answer_text, continued
from common.chat.conversation import Conversation
from common.chat.prompts import begins_answer, naming, prepared, prompt_ids
from common.chat.template import Message, RenderError
from common.config import History
from common.data.chats import trains
from common.data.examples import Example
from common.errors import InputError
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import Episode, TokenSequence, Turn, to_sequences


def demonstration(tokenizer: Tokenizer, row: Example, history: History = "buffer") -> Episode:
    """Each answer follows the very IDs that sampling would be given, so prompt and answer are encoded apart."""
    assert row.completion
    with naming(row):
        if not isinstance(row.completion, str):
            return Episode(to_sequences(_turns(tokenizer, row, history)))
        text = row.completion.encode().decode()
    if row.prompt:
        return Episode(to_sequences([Turn(prompt_ids(tokenizer, row), _ended(tokenizer, text, row.place))]))
    ids = tokenizer.start_ids + tokenizer.encode(text)  # only the first token has nothing to be predicted from
    ids = ids[len(tokenizer.start_ids) :] if ids[:1] == ids[1:2] == tokenizer.start_ids else ids
    ended = ids[1:] and ids[-1] in tokenizer.stop_ids
    return Episode(to_sequences([Turn(ids[:1], ids[1:] + ([] if ended else _ended(tokenizer, "", row.place)))]))


def rendered(tokenizer: Tokenizer, row: Example, history: History) -> tuple[TokenSequence, ...]:
    """The example's prompt, with its answers if it has any."""
    if row.completion:
        return demonstration(tokenizer, row, history).sequences
    return to_sequences([Turn(prompt_ids(tokenizer, row), [])])


def _turns(tokenizer: Tokenizer, row: Example, history: History) -> list[Turn]:
    """Those that train. The others are in their contexts."""
    assert isinstance(row.prompt, list) and isinstance(row.completion, list)
    template, own = tokenizer.template, row.prompt + row.completion
    messages, turns = prepared(tokenizer, own), list[Turn]()
    places = [index for index in range(len(row.prompt), len(own)) if own[index]["role"] == "assistant"]
    conversation = Conversation(tokenizer, own[: places[0]], row.tools, history)
    for before, index in zip([0, *places], places, strict=False):
        if turns:
            conversation.extend(turns[-1].ids, messages[before], own[before + 1 : index])
        if not turns and begins_answer(messages[:index]):
            text = continued(template, messages[:index], row.tools, messages[index])[1]
        else:
            text = answer_text(template, messages[: index + 1], row.tools)
        turns.append(Turn(conversation.context, _answer(tokenizer, row, messages[: index + 1], text)))
    return [turn for turn, index in zip(turns, places, strict=True) if trains(own[index])]


def _answer(tokenizer: Tokenizer, row: Example, messages: list[Message], text: str) -> list[int]:
    text, calls = text.encode().decode(), messages[-1].get("tool_calls") or []
    if not set(tokenizer.encode_continuation(text)) & set(tokenizer.stop_ids):
        plain = [*messages[:-1], {"role": "assistant", "content": MARK}]
        ending = tokenizer.template.render(plain, row.tools, to_be_answered=False).partition(MARK)[2]
        # A base model's template may end a turn with a marker that does not stop it, and that rewards would see.
        if any(map(tokenizer.is_special, tokenizer.encode(ending))):
            text = text.removesuffix(ending)
        # GLM has no end of turn, and stops on the marker that opens the reply.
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
