"""Turns a prompt into token IDs."""

from jinja2 import TemplateError

from common.data import Prompt, PromptRow
from common.errors import InputError
from common.tokenizer import Tokenizer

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


def prompt_ids(tokenizer: Tokenizer, row: PromptRow) -> list[int]:
    ids = tokenizer.encode(render(tokenizer, row.prompt, row.place))
    # A template writes its own BOS. A plain string gets the tokenizer's, unless it spells one already.
    start = tokenizer.start_ids
    if isinstance(row.prompt, str) and ids[: len(start)] != start:
        ids = start + ids
    if not ids:
        raise InputError(f"{row.place}: this prompt renders to no tokens; check the chat template")
    return ids


def render(tokenizer: Tokenizer, prompt: Prompt, place: str, to_be_answered: bool = True) -> str:
    try:
        text = _render(tokenizer, prompt, to_be_answered)
        text.encode()  # JSON can spell half of a surrogate pair, which is no text
    except (TemplateError, TypeError, ValueError) as error:
        raise InputError(f"{place}: cannot render this row: {error}") from None
    return text


def _render(tokenizer: Tokenizer, prompt: Prompt, to_be_answered: bool) -> str:
    if isinstance(prompt, str):
        return prompt
    if not tokenizer.transformers.chat_template:
        raise ValueError("the model has no chat template; set model.chat_template, or use string prompts")
    template = PINNED_CLOCK + tokenizer.transformers.get_chat_template()
    options = {**tokenizer.template_options, "pinned_date": tokenizer.date_parts}
    return str(
        tokenizer.transformers.apply_chat_template(
            prompt, chat_template=template, tokenize=False, add_generation_prompt=to_be_answered, **options
        )
    )
