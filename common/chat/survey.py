"""Checks and measures a run's rows at start-up, and renders few of them.

A row has at most the tokens of its outline and those of its words. Outlines and words recur, so both are cached.
"""

import math
import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.chat.answers import CLOSER, OPENER
from common.chat.demonstrations import rendered
from common.chat.outline import Outline
from common.chat.shield import shield_of
from common.config import History
from common.data.examples import Example
from common.errors import InputError
from common.tokenizer.tokenizer import Tokenizer

FIRST_ROWS, SAMPLED_EVERY = 1000, 2000  # these rows are rendered whatever their length
CACHED_WORDS = 2**20
START = b"\xff"  # is in no UTF-8, and marks a text's first word, which has no space before it
MARKER = re.compile(r"<[^<>\s='\"{}]+>")


class Survey:
    def __init__(self, tokenizer: Tokenizer, history: History, embedding_rows: int) -> None:
        self.warnings: dict[str, str] = {}  # each with the place of the first row that it is about
        self._tokenizer, self._history, self._embedding_rows = tokenizer, history, embedding_rows
        markers = {OPENER, CLOSER, *MARKER.findall(tokenizer.template.source)}
        self._markers = re.compile(f"({'|'.join(map(re.escape, markers))})")
        self._outline_tokens: dict[int, float] = {}  # by the shape's hash
        self._word_tokens = lru_cache(CACHED_WORDS)(self._count)

    def lengths(self, rows: Sequence[Example], limit: int | None) -> list[int]:
        """One that is over the limit is exact. The others may be somewhat too high."""
        shapes, texts = [], []
        for row in rows:
            outline = Outline(row, self._markers)
            shapes.append(hash(outline.shape))
            texts.append(b" ".join([START + text.encode(errors="surrogatepass") for text in outline.texts]))
        parts = zip(rows, shapes, self._text_tokens(texts), strict=True)
        return [self._length(row, shape, tokens, limit) for row, shape, tokens in parts]

    def _text_tokens(self, texts: list[bytes]) -> list[float]:
        """Arrow finds the words, so that Python sees only the different ones."""
        words = pc.split_pattern(pa.array(texts, pa.large_binary()), " ")
        found = words.flatten().dictionary_encode()
        counts = np.array(list(map(self._word_tokens, found.dictionary.to_pylist())))
        return np.add.reduceat(counts[found.indices.to_numpy()], words.offsets.to_numpy()[:-1]).tolist()

    def _length(self, row: Example, shape: int, text_tokens: float, limit: int | None) -> int:
        if shape not in self._outline_tokens:
            outline = Outline(row, self._markers)
            length, sequences = self._exact(row), rendered(self._tokenizer, outline.example, self._history)
            for warning in outline.check(self._tokenizer, sequences):
                self.warnings.setdefault(warning, row.place)
            self._outline_tokens[shape] = max(len(sequence.token_ids) for sequence in sequences)
            return length
        most = self._outline_tokens[shape] + text_tokens
        if most < (limit or math.inf) and row.id >= FIRST_ROWS and row.id % SAMPLED_EVERY:
            return int(most)
        if (length := self._exact(row)) > most:  # this template adds to some texts, so no bound holds
            self._outline_tokens[shape] = math.inf
        return length

    def _exact(self, row: Example) -> int:
        sequences = [sequence.token_ids for sequence in rendered(self._tokenizer, row, self._history)]
        if (highest := max(ids.max() for ids in sequences)) >= self._embedding_rows:
            raise InputError(f"{row.place}: the row has token {highest}, for which the model has no embedding")
        return max(map(len, sequences))

    def _count(self, spelt: bytes) -> float:
        """Infinite if the word may make its row a bad one, so that the row is rendered."""
        tokenizer, shield = self._tokenizer, shield_of(self._tokenizer)
        try:
            ids = tokenizer.encode(word := (b" " + spelt).removeprefix(b" " + START).decode())
        except UnicodeError:
            return math.inf
        if any(token in tokenizer.stop_ids or token >= self._embedding_rows for token in ids):
            return math.inf
        return len(ids if tokenizer.added.keys().isdisjoint(ids) else shield.encode(shield.hide(word)))
