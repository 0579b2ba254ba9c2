"""The bytes that each of a tokenizer's IDs stands for, and an encoder that adds nothing to a text."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from common.errors import InputError

FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")
NO_SPACE: dict[str, dict[str, Any]] = {
    "Metaspace": {"prepend_scheme": "never"},
    "ByteLevel": {"add_prefix_space": False},
}


class Spelling:
    def __init__(self, backend: str, end_ids: Sequence[int] = (), start_id: int | None = None) -> None:
        """`backend` is the text of a tokenizer.json. The first of `end_ids` is the one that ends an answer."""
        self.end_ids, self.start_id = tuple(end_ids), start_id
        self._layout = json.loads(backend) | {"post_processor": None, "truncation": None, "padding": None}
        whole = tokenizers.Tokenizer.from_str(json.dumps(self._layout))
        added = whole.get_added_tokens_decoder()
        self.added = {token.content: index for index, token in added.items()}
        self.special = {index for index, token in added.items() if token.special}
        self.pieces = _pieces(whole.get_vocab(with_added_tokens=False), self._layout["decoder"])
        self.ordinary = {index: piece for index, piece in self.pieces.items() if index not in added}
        self.pieces |= {index: _spaced(token.content, self._layout) for index, token in added.items()}
        ids = whole.encode("a").ids
        self.adds_space = b"".join(self.pieces[index] for index in ids).startswith(b" ")
        self.drops_space = self.adds_space and whole.decode(ids) == "a"

    @cached_property
    def encoder(self) -> tokenizers.Tokenizer:
        """It puts no space before a text, where it can do without, and takes no text for a special token."""
        normalisers, splitters = (list(_steps(self._layout[name])) for name in ("normalizer", "pre_tokenizer"))
        # If the spaces are split off first, the one that is put before each word is all that is left of them.
        if not any(step["type"].startswith("Whitespace") for step in splitters):
            normalisers = [step for step in normalisers if step["type"] != "Prepend"]
            splitters = [step | NO_SPACE.get(step["type"], {}) for step in splitters]
        parts: dict[str, Any] = {
            "normalizer": {"type": "Sequence", "normalizers": normalisers},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        }
        if (model := self._layout["model"]).get("type") == "Unigram":  # it would find them among its own pieces too
            hidden = {index: f"\U0010ffff{index}" for index in self.special}
            vocabulary = [[hidden.get(index, text), score] for index, (text, score) in enumerate(model["vocab"])]
            added = [t | {"content": hidden.get(t["id"], t["content"])} for t in self._layout["added_tokens"]]
            parts |= {"model": model | {"vocab": vocabulary}, "added_tokens": added}
        encoder = tokenizers.Tokenizer.from_str(json.dumps(self._layout | parts))
        encoder.encode_special_tokens = True
        return encoder


def _pieces(vocabulary: dict[str, int], decoder: dict[str, Any] | None) -> dict[int, bytes]:
    kinds = {step["type"] for step in _steps(decoder)}
    if "ByteLevel" in kinds:
        table = {ord(character): byte for byte, character in bytes_to_unicode().items()}
        return {index: _from_byte_level(text, table) for text, index in vocabulary.items()}
    if not kinds & {"Metaspace", "Replace"}:
        raise InputError(
            f"a tokenizer whose decoder is {' and '.join(sorted(kinds)) or 'missing'} cannot be aligned, as its tokens "
            "have no bytes of their own. Byte-level BPE and SentencePiece can"
        )
    return {
        index: bytes.fromhex(match[1])
        if "ByteFallback" in kinds and (match := FALLBACK.fullmatch(text))
        else text.replace("\u2581", " ").encode()
        for text, index in vocabulary.items()
    }


def _from_byte_level(text: str, table: dict[int, int]) -> bytes:
    try:
        return text.translate(table).encode("latin-1")
    except UnicodeEncodeError:  # a token that was put in as text
        return text.encode()


def _spaced(content: str, layout: dict[str, Any]) -> bytes:
    is_byte_level = any(step["type"] == "ByteLevel" for step in _steps(layout["decoder"]))
    return (content if is_byte_level else content.replace("\u2581", " ")).encode()


def _steps(part: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if part and part["type"] == "Sequence":
        for inner in next(value for value in part.values() if isinstance(value, list)):
            yield from _steps(inner)
    elif part:
        yield part
