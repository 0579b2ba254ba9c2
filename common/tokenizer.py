"""A frozen tokenizer, thawed for use. `common.freezing` builds one."""

from collections.abc import Sequence
from typing import Any

import tokenizers
from transformers import PreTrainedTokenizerFast

from common.errors import FingerprintError
from common.frozen import FrozenTokenizer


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

    def encode_continuation(self, text: str) -> list[int]:
        """For written text that follows other tokens, and so must not get SentencePiece's leading space."""
        lead = self.encode("\n")
        joined = self.encode("\n" + text)
        return joined[len(lead) :] if lead and joined[: len(lead)] == lead else self.encode(text)

    def text(self, sampled: Sequence[int]) -> str:
        """The view of a completion that rewards and people get: every token but the one that ended it."""
        ended = len(sampled) > 0 and sampled[-1] in self.stop_ids
        return self._backend.decode(list(sampled[:-1] if ended else sampled), skip_special_tokens=False)

    def piece(self, token: int) -> str:
        return self._backend.decode([token], skip_special_tokens=False)

    def is_special(self, token: int) -> bool:
        return self._backend.decode([token], skip_special_tokens=True) != self.piece(token)
