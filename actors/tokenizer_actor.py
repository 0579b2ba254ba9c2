"""The source of the run's one tokenizer. Other actors fetch a copy at their start, and make no call after that.

In SFT there is nothing to sample, so the trajectories come from here too.
"""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import ray

from actors.delivery import push
from common.config import History, ModelConfig
from common.data import PromptRow
from common.errors import InputError
from common.frozen import FrozenTokenizer
from common.groups import GroupId
from common.source import Source
from common.trajectory import Group, to_table


@ray.remote
class TokenizerActor:
    def start(self, model: ModelConfig, stored: FrozenTokenizer | None, history: History = "buffer") -> int | None:
        """Freezes the model's tokenizer, or serves a resumed run's bytes. Returns the model's context length."""
        from common.freezing import freeze  # here, so that the run loop loads no transformers
        from common.hub import read_model_config
        from common.tokenizer import Tokenizer

        self._history = history
        self._tokenizer = Tokenizer(stored or freeze(model))
        config = read_model_config(Source.of(model).base).get_text_config()
        self._rows = max(config.vocab_size, self._tokenizer.frozen.rows_needed)
        return getattr(config, "max_position_embeddings", None)

    def is_alive(self) -> bool:
        return True

    def frozen(self) -> FrozenTokenizer:
        return self._tokenizer.frozen

    def lengths(self, rows: Sequence[PromptRow]) -> list[int]:
        """Renders each row, with its answers if it has any, so that a bad one is found now and not hours later."""
        from common.chat import prompt_ids
        from common.demonstrations import demonstration

        lengths = []
        for row in rows:
            if row.completion:
                sequences = [
                    part.token_ids.tolist() for part in demonstration(self._tokenizer, row, self._history).rows
                ]
            else:
                sequences = [prompt_ids(self._tokenizer, row)]
            if (highest := max(map(max, sequences))) >= self._rows:
                raise InputError(f"{row.place}: the row has token {highest}, for which the model has no embedding")
            lengths.append(max(map(len, sequences)))
        return lengths

    def require_turns(self, tools: bool, user: bool) -> str | None:
        from common.turn_support import require_turns

        return require_turns(self._tokenizer, tools, user)

    def demonstrate(self, rows: Mapping[GroupId, PromptRow], learner: Any) -> None:
        async def push_all() -> None:
            await asyncio.gather(*(push(learner, self._table(group, row)) for group, row in rows.items()))

        asyncio.run(push_all())

    def tables(self, rows: Sequence[PromptRow]) -> list[pa.Table]:
        return [self._table(GroupId(0, slot), row) for slot, row in enumerate(rows)]

    def _table(self, group: GroupId, row: PromptRow) -> pa.Table:
        from common.demonstrations import demonstration

        episodes = (demonstration(self._tokenizer, row, self._history),)
        return to_table(Group(group, row.id, episodes), self._tokenizer.frozen.fingerprint)
