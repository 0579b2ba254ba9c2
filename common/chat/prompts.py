"""Turns a row's prompt into token IDs."""

from common.data.examples import Example, Prompt
from common.errors import InputError
from common.tokenizer.tokenizer import Tokenizer


def prompt_ids(tokenizer: Tokenizer, row: Example) -> list[int]:
    ids = tokenizer.encode(render(tokenizer, row, row.prompt))
    # A template writes its own BOS. A plain string gets the tokenizer's, unless it spells one already.
    start = tokenizer.start_ids
    if isinstance(row.prompt, str) and ids[: len(start)] != start:
        ids = start + ids
    if not ids:
        raise InputError(f"{row.place}: this prompt renders to no tokens; check the chat template")
    return ids


def render(tokenizer: Tokenizer, row: Example, part: Prompt, to_be_answered: bool = True) -> str:
    """Some text or messages of this row, with its tools. A failure names the row."""
    try:
        text = part if isinstance(part, str) else tokenizer.template.render(part, row.tools, to_be_answered)
        text.encode()
    except ValueError as error:
        raise InputError(f"{row.place}: cannot render this row: {error}") from None
    return text
