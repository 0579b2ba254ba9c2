"""Keeps a user's, a tool's or an environment's text as text: no added token's ID comes of it, except a tag's.

What spells such a token is replaced by a placeholder before the template sees it, and encoded as ordinary pieces
afterwards. Text that spells none is untouched, and so gets the template's own IDs.
"""

import re
from functools import cached_property, lru_cache
from typing import Any

import tokenizers

from common.chat.template import IMAGE, NONCE
from common.tokenizer.tokenizer import Tokenizer, without_added_tokens

PLACEHOLDER = re.compile(f"{NONCE}([0-9a-fA-F]+?){NONCE}")


class Shield:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Some tokenizers list runs of white space as added tokens. Those are ordinary text.
        self._guarded = {
            token: text
            for token, text in tokenizer.added.items()
            if text not in tokenizer.frozen.tags and text.replace("\u2581", " ").strip()
        }
        self._special = {text for token, text in self._guarded.items() if tokenizer.is_special(token)}
        self._special |= {tokenizer.template.image_token or ""}

    def hide(self, text: str, only_special: bool = False) -> str:
        """A prompt may name the other added tokens, such as Qwen's `<think>`, to ask the model for them."""
        text, guarded = text.encode().decode(), self._guarded
        # By spelling, and also by the tokenizer's own matching, which may normalise first.
        found = [(match[0], match.span()) for match in self._spellings.finditer(text)]
        found += [(guarded[token], span) for token, span in self._tokenizer.spans(text) if token in guarded]
        spans = [span for spelling, span in found if spelling in self._special or not only_special]
        parts, done = [], 0
        for start, end in sorted(spans):
            if end > (start := max(start, done)):
                parts += [text[done:start], NONCE, text[start:end].encode().hex(), NONCE]
                done = end
        return "".join(parts) + text[done:]

    def hide_all(self, value: Any) -> Any:
        """Every text in a message, a schema or a list of them."""
        if isinstance(value, dict):
            return {self.hide_all(key): self.hide_all(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.hide_all, value))
        return self.hide(value.encode(errors="replace").decode()) if isinstance(value, str) else value

    def encode(self, text: str, after: int | None = None) -> list[int]:
        """Rendered text, at the start or after a token."""
        first, *rest = IMAGE.split(text)
        ids = self._encode(first, after)
        for digest, following in zip(rest[::2], rest[1::2], strict=True):
            ids += self._tokenizer.image_ids(digest)
            ids += self._encode(following, int(ids[-1]))
        return ids

    def _encode(self, text: str, after: int | None) -> list[int]:
        tokenizer = self._tokenizer
        first, *rest = PLACEHOLDER.split(text)
        if after is None:
            ids = tokenizer.encode(first)
        elif after in tokenizer.added:  # it may swallow white space, or be followed by SentencePiece's space
            ids = tokenizer.encode(tokenizer.added[after] + first)
            ids = ids[1:] if ids[:1] == [after] else tokenizer.encode_continuation(first)
        else:
            ids = tokenizer.encode_continuation(first)
        for hidden, following in zip(rest[::2], rest[1::2], strict=True):
            ids += self._pieces(bytes.fromhex(hidden).decode()) + tokenizer.encode_continuation(following)
        return ids

    def _pieces(self, text: str) -> list[int]:
        ids = self._tokenizer.encode_continuation(text, self._plain)
        if len(text) > 1 and any(token in self._guarded for token in ids):  # the vocabulary proper has it too
            return [token for character in text for token in self._pieces(character)]
        return ids

    @cached_property
    def _spellings(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self._guarded.values(), key=len, reverse=True))) or "(?!)")

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        return without_added_tokens(self._tokenizer.frozen)


@lru_cache(maxsize=2)
def shield_of(tokenizer: Tokenizer) -> Shield:
    return Shield(tokenizer)
