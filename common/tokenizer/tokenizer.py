"""A frozen tokenizer, thawed for use. `common.tokenizer.freezing` builds one."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

import tokenizers
from transformers import PreTrainedTokenizerFast

from common.chat.template import Template
from common.errors import FingerprintError
from common.tokenizer.frozen import FrozenTokenizer
from common.tokenizer.image_processor import ImageProcessor


def without_added_tokens(frozen: FrozenTokenizer) -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer.from_str(json.dumps(json.loads(frozen.fields()["backend"]) | {"added_tokens": []}))


class Tokenizer:
    """A process's verified copy of the frozen tokenizer."""

    def __init__(self, frozen: FrozenTokenizer) -> None:
        frozen.verify()
        fields = frozen.fields()
        self.frozen, self.stop_ids = frozen, frozen.stop_ids
        self.response_template: dict[str, Any] | None = fields.get("response_template")
        self._backend = tokenizers.Tokenizer.from_str(fields["backend"])
        self.transformers = PreTrainedTokenizerFast(
            tokenizer_object=self._backend,
            chat_template=fields["chat_template"],
            clean_up_tokenization_spaces=False,
            **fields["special_tokens"],
        )
        images = fields.get("image_processor", {})
        self.template = Template(self.transformers, fields["date"], fields["template_options"], images.get("token"))
        if images:
            self._image_processor = ImageProcessor(images, self.encode)
            self._image_processor.require(images["probe"])
        self.added = {token: added.content for token, added in self._backend.get_added_tokens_decoder().items()}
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

    def encode_continuation(self, text: str, backend: tokenizers.Tokenizer | None = None) -> list[int]:
        """For written text that follows other tokens, and so must not get SentencePiece's leading space."""
        encode = partial((backend or self._backend).encode, add_special_tokens=False)
        lead, joined = encode("\n").ids, encode("\n" + text).ids
        return joined[len(lead) :] if lead and joined[: len(lead)] == lead else encode(text).ids

    def image_ids(self, digest: str) -> list[int]:
        """Of an image that the template has just rendered."""
        return self._image_processor(self.template.rendered_images[digest]).tokens

    def spans(self, text: str) -> list[tuple[int, tuple[int, int]]]:
        """Each token's ID, with the characters that it covers."""
        encoding = self._backend.encode(text, add_special_tokens=False)
        return list(zip(encoding.ids, encoding.offsets, strict=True))

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=False)

    def decode_continuation(self, ids: Sequence[int]) -> str:
        """For IDs that follow others, and so keep the leading space that SentencePiece would take off."""
        lead = self.encode("a")
        return self.decode([*lead, *ids]).removeprefix(self.decode(lead))

    def text(self, sampled: Sequence[int]) -> str:
        """The view of a completion that rewards and people get: every token but the one that ended it."""
        ended = len(sampled) > 0 and sampled[-1] in self.stop_ids
        return self.decode(sampled[:-1] if ended else sampled)

    def piece(self, token: int) -> str:
        return self.decode([token])

    def is_special(self, token: int) -> bool:
        return self._backend.decode([token], skip_special_tokens=True) != self.piece(token)
