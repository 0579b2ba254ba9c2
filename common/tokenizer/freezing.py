"""The one place where a tokenizer is built, given its tags, and frozen into bytes."""

import json
from collections.abc import Collection
from datetime import date
from pathlib import Path
from typing import Any

import tokenizers
from transformers import AutoTokenizer, GenerationConfig
from transformers.utils.chat_parsing.response_templates import load_response_template

from common.config import ModelConfig
from common.errors import InputError
from common.model.downloads import MORE_TEMPLATES, fetch, name_here
from common.model.hub import read_model_config, reading
from common.model.source import Source
from common.tokenizer.frozen import FORMAT, FrozenTokenizer
from common.tokenizer.image_processor import freeze_processor

# Each leans on a part that library versions have changed: spaces, digits, normal forms, unknown bytes.
PROBE_TEXTS = (
    "Hello, world! It's 2024-01-31, 12345.678.",
    "  two  spaces\n\n\ttab \r\n end ",
    "caf\u00e9 cafe\u0301 \ufb01 \u4f60\u597d\u4e16\u754c \u0645\u0631\u062d\u0628\u0627 \U0001f469\u200d\U0001f52c",
    "def f(x):\n    return {'a': x**2}  # <b>&amp;</b>",
)
# The date is frozen as it is spelt, since the spelling depends on each node's locale.
DATE_CODES = [f"%{code}" for code in [*"aAbBcdDeFHIjmMpSTuUVwWxXyYzZ", "-d", "-m", "-H", "-I"]]


def freeze(source: Source, today: date | None = None) -> FrozenTokenizer:
    """Everything that decides which IDs a prompt gets and where sampling stops.

    An earlier stage's bytes are kept as they are, unless the settings add to them or one of its tags is special.
    """
    model, parent = source.model, as_it_is(source, today)
    before = parent.fields()
    fields = before | {
        "chat_template": _chat_template(model) or before["chat_template"],
        "template_options": before["template_options"] | model.template_options,
    }
    if model.response_template:
        fields["response_template"] = _response_template(model.response_template)
    if model.image_processor is not None:
        backend, earlier = tokenizers.Tokenizer.from_str(fields["backend"]), before.get("image_processor")
        fields["image_processor"] = images = freeze_processor(source.base, earlier, model.image_processor, backend)
        if images["token"] not in str(fields["chat_template"]) and not model.chat_template:
            fields["chat_template"] = _processors_template(source.base) or fields["chat_template"]
    fields, new_tags = _with_tags(fields, list(dict.fromkeys([*parent.tags, *model.tags])))
    if fields == before:
        return parent
    return FrozenTokenizer.of(json.dumps(fields | {"parent": parent.fingerprint, "new_tags": new_tags}).encode())


def as_it_is(source: Source, today: date | None = None) -> FrozenTokenizer:
    return source.frozen() or from_files(source, today)


def is_structural(fields: dict[str, Any], special: Collection[str], text: str) -> bool:
    """Whether a token pads, ends or marks a turn, and so is meant to be special."""
    return text in fields["special_tokens"].values() or (text in special and text in str(fields["chat_template"]))


def from_files(source: Source, today: date | None = None) -> FrozenTokenizer:
    """The tokenizer as plain transformers loads it: the one beside an adapter, or else the base model's."""
    own = source.is_adapter and (fetch(source.model, "tokenizer_config.json") or fetch(source.model, "tokenizer.json"))
    loaded = _load(source.model if own else source.base)
    backend = loaded.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    # Tokens that an adapter trained, or that its tokenizer added, have rows that the base model does not know.
    indices = source.adapter_config.get("trainable_token_indices") or []
    ids = {token for part in indices.values() for token in part} if isinstance(indices, dict) else set(indices)
    if own:
        ids |= {token for _, token in loaded.get_vocab().items() - _load(source.base).get_vocab().items()}
    fields: dict[str, Any] = {
        "format": FORMAT,
        "parent": None,
        "new_tags": {},
        "stop_ids": _stop_ids(source.base, loaded.eos_token_id),
        "date": date_parts(today),
        "response_template": getattr(loaded, "response_template", None),
        "special_tokens": loaded.special_tokens_map,
        "chat_template": loaded.chat_template,
        "template_options": {},
    }
    added = backend.get_added_tokens_decoder()
    special = {token.content for token in added.values() if token.special}
    named = {added[token].content: token for token in sorted((ids & added.keys()) - set(fields["stop_ids"]))}
    fields["tags"] = {text: token for text, token in named.items() if not is_structural(fields, special, text)}
    fields["other_rows"] = sorted(filter(backend.id_to_token, ids - set(fields["tags"].values())))
    return FrozenTokenizer.of(json.dumps(fields | _backend_fields(backend)).encode())


def date_parts(today: date | None = None) -> dict[str, str]:
    return {code: (today or date.today()).strftime(code) for code in DATE_CODES}


def _load(model: ModelConfig) -> Any:
    with reading(model) as options:
        name = name_here(model)
        # transformers chooses some tokenizers by the model's name, but by name it overlooks rarer files in a cache.
        folder = path.parent if (path := fetch(model, "tokenizer_config.json")) else None
        is_rare = folder and ((folder / MORE_TEMPLATES).is_dir() or not (folder / "tokenizer.json").exists())
        loaded = AutoTokenizer.from_pretrained(str(folder) if is_rare else name, **options)
    if not hasattr(loaded, "backend_tokenizer"):
        raise InputError(f"{model.name} has no tokenizer.json, and its tokenizer cannot be converted")
    if loaded.backend_tokenizer.get_vocab_size(with_added_tokens=False) <= len(loaded.all_special_ids):
        raise InputError(f"{model.name} has no tokenizer files; save the tokenizer beside the weights")
    return loaded


def _backend_fields(backend: tokenizers.Tokenizer) -> dict[str, Any]:
    added = [token.content for _, token in sorted(backend.get_added_tokens_decoder().items())]
    texts = (*PROBE_TEXTS, " x".join(dict.fromkeys(added[:32] + added[-32:])))
    return {
        "id_count": max(backend.get_vocab().values()) + 1,
        "probes": [[text, backend.encode(text).ids] for text in texts],
        "backend": backend.to_str(),
    }


def _with_tags(fields: dict[str, Any], tags: list[str]) -> tuple[dict[str, Any], dict[str, list[int]]]:
    """Also returns the pieces of each tag that had no ID. A tag that had one keeps it, and stops being special."""
    layout = json.loads(fields["backend"]) if tags else {}
    special = [token for token in layout.get("added_tokens", []) if token["special"] and token["content"] in tags]
    if not special and set(tags) <= set(fields["tags"]):
        return fields, {}
    for token in special:
        token["special"] = False
    backend = tokenizers.Tokenizer.from_str(json.dumps(layout))
    new_tags = {}
    for tag in tags:
        token = backend.token_to_id(tag)
        if token in fields["stop_ids"] or tag in fields["special_tokens"].values():
            raise InputError(f"model.tags: {tag!r} is the model's start, end or padding token, and cannot be a tag")
        if token is None:
            new_tags[tag] = backend.encode(tag, add_special_tokens=False).ids
    added = {token["content"] for token in layout["added_tokens"]}
    backend.add_tokens([tokenizers.AddedToken(tag, normalized=False) for tag in tags if tag not in added])
    ids: dict[str, Any] = {tag: backend.token_to_id(tag) for tag in tags}
    for tag, token in ids.items():
        if new_tags.get(tag) == [] or backend.decode([token]).strip() != tag:
            raise InputError(f"model.tags: this tokenizer would decode {tag!r} as {backend.decode([token])!r}")
    return fields | _backend_fields(backend) | {"tags": fields["tags"] | ids}, new_tags


def _chat_template(model: ModelConfig) -> str | None:
    try:
        text = model.chat_template.read_text(encoding="utf-8-sig") if model.chat_template else None
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"{model.chat_template}: cannot read the chat template: {error}") from None
    if text is not None and not text.strip():
        raise InputError(f"{model.chat_template}: the chat template is empty")
    return text


def _processors_template(model: ModelConfig) -> str | None:
    """Older models keep the template that knows images apart from their tokenizer's."""
    path = fetch(model, "chat_template.json")
    try:
        return json.loads(path.read_bytes())["chat_template"] if path else None
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path}: cannot read the chat template: {error}") from None


def _response_template(path: Path) -> dict[str, Any]:
    try:
        load_response_template(template := json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path}: not a response template that transformers takes: {error}") from None
    return template


def _stop_ids(model: ModelConfig, tokenizer_eos: int | None) -> list[int]:
    declared = getattr(read_model_config(model).get_text_config(), "eos_token_id", None)
    if path := fetch(model, "generation_config.json"):  # many base models have none
        with reading(model):
            declared = GenerationConfig.from_pretrained(path.parent).eos_token_id
    ids = [tokenizer_eos, *(declared if isinstance(declared, list) else [declared])]
    return sorted({token for token in ids if token is not None})
