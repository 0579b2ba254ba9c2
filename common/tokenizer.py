"""The one place where a tokenizer is built, frozen into bytes and thawed again."""

import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from typing import Any

import tokenizers
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from common.config import ModelConfig
from common.errors import FingerprintError, InputError
from common.frozen import FORMAT, FrozenTokenizer
from common.hub import read_model_config, reading

# Each leans on a part that library versions have changed: spaces, digits, normal forms, unknown bytes.
PROBE_TEXTS = (
    "Hello, world! It's 2024-01-31, 12345.678.",
    "  two  spaces\n\n\ttab \r\n end ",
    "caf\u00e9 cafe\u0301 \ufb01 \u4f60\u597d\u4e16\u754c \u0645\u0631\u062d\u0628\u0627 \U0001f469\u200d\U0001f52c",
    "def f(x):\n    return {'a': x**2}  # <b>&amp;</b>",
)
# The date is frozen as it is spelt, since the spelling depends on each node's locale.
DATE_CODES = [f"%{code}" for code in [*"aAbBcdDeFHIjmMpSTuUVwWxXyYzZ", "-d", "-m", "-H", "-I"]]


def freeze(model: ModelConfig, today: date | None = None) -> FrozenTokenizer:
    """Everything that decides which IDs a prompt gets and where sampling stops."""
    with reading(model) as options:
        source = AutoTokenizer.from_pretrained(model.name, **options)
    if not hasattr(source, "backend_tokenizer"):
        raise InputError(f"model.name: {model.name} has no tokenizer.json, and its tokenizer cannot be converted")
    backend = source.backend_tokenizer
    if backend.get_vocab_size(with_added_tokens=False) <= len(source.all_special_ids):
        raise InputError(f"model.name: {model.name} has no tokenizer files; save the tokenizer beside the weights")
    backend.no_truncation()
    backend.no_padding()
    added = " x".join(token.content for _, token in sorted(backend.get_added_tokens_decoder().items())[:64])
    fields = {
        "format": FORMAT,
        "id_count": max(backend.get_vocab().values()) + 1,
        "stop_ids": _stop_ids(model, source.eos_token_id),
        "date": {code: (today or date.today()).strftime(code) for code in DATE_CODES},
        "special_tokens": source.special_tokens_map,
        "chat_template": _chat_template(model) or source.chat_template,
        "template_options": model.template_options,
        "probes": [[text, backend.encode(text).ids] for text in (*PROBE_TEXTS, added)],
        "backend": backend.to_str(),
    }
    return FrozenTokenizer.of(json.dumps(fields).encode())


def _chat_template(model: ModelConfig) -> str | None:
    try:
        return model.chat_template.read_text(encoding="utf-8-sig") if model.chat_template else None
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"{model.chat_template}: cannot read the chat template: {error}") from None


def _stop_ids(model: ModelConfig, tokenizer_eos: int | None) -> list[int]:
    declared = getattr(read_model_config(model).get_text_config(), "eos_token_id", None)
    with reading(model), suppress(OSError):  # many base models have no generation config
        declared = GenerationConfig.from_pretrained(model.name, revision=model.revision or "main").eos_token_id
    ids = [tokenizer_eos, *(declared if isinstance(declared, list) else [declared])]
    return sorted({token for token in ids if token is not None})


class Tokenizer:
    """A process's verified copy of the frozen tokenizer."""

    def __init__(self, frozen: FrozenTokenizer) -> None:
        frozen.verify()
        fields = frozen.fields()
        self.frozen = frozen
        self.stop_ids: tuple[int, ...] = tuple(fields["stop_ids"])
        self.date_parts: dict[str, str] = fields["date"]
        self.template_options: dict[str, Any] = fields["template_options"]
        self._backend = tokenizers.Tokenizer.from_str(fields["backend"])
        self.transformers = PreTrainedTokenizerFast(
            tokenizer_object=self._backend,
            chat_template=fields["chat_template"],
            clean_up_tokenization_spaces=False,
            **fields["special_tokens"],
        )
        for text, ids in fields["probes"]:
            if (here := self._backend.encode(text).ids) != ids:
                raise FingerprintError(
                    f"tokenizers {tokenizers.__version__} encodes {text!r} as {here}, but the run froze it as {ids}. "
                    "Install the version that the run started with, on every node"
                )
        # What the tokenizer puts before any text: BOS, or nothing.
        marked = self._backend.encode("a")
        self.start_ids: list[int] = marked.ids[: [*marked.special_tokens_mask, 0].index(0)]

    def encode(self, text: str) -> list[int]:
        """For text that a person wrote. Sampled IDs never come back through here."""
        return self._backend.encode(text, add_special_tokens=False).ids

    def text(self, sampled: Sequence[int]) -> str:
        """The view of a completion that rewards and people get: every token but the one that ended it."""
        ended = len(sampled) > 0 and sampled[-1] in self.stop_ids
        return self._backend.decode(list(sampled[:-1] if ended else sampled), skip_special_tokens=False)
