"""The source of the run's one tokenizer, and of its teacher's. Others fetch a copy at their start, and ask no more.

In SFT there is nothing to sample, so the trajectories come from here too.
"""

import asyncio
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import ray

from actors.delivery import push
from common.config import History, ModelConfig, Role
from common.data.examples import Example
from common.errors import InputError
from common.groups import GroupId
from common.model.source import Source
from common.tokenizer.frozen import FrozenTokenizer
from common.trajectory import Group, to_table

if TYPE_CHECKING:
    from common.tokenizer.tokenizer import Tokenizer


@ray.remote
class TokenizerActor:
    def __init__(self) -> None:
        self._tokenizers: dict[Role, Tokenizer] = {}
        self._rows: dict[Role, int] = {}  # of each model's embedding

    def start(
        self, model: ModelConfig, stored: FrozenTokenizer | None, history: History = "buffer", role: Role = "student"
    ) -> int | None:
        """Freezes the model's tokenizer, or serves a resumed run's bytes. Returns the model's context length."""
        from common.model.hub import read_model_config
        from common.tokenizer.freezing import freeze  # here, so that the run loop loads no transformers
        from common.tokenizer.tokenizer import Tokenizer

        self._history = history
        tokenizer = self._tokenizers[role] = Tokenizer(stored or freeze(model))
        config = read_model_config(Source.of(model).base).get_text_config()
        self._rows[role] = max(config.vocab_size, tokenizer.frozen.rows_needed)
        return getattr(config, "max_position_embeddings", None)

    def frozen(self, role: Role = "student") -> FrozenTokenizer:
        return self._tokenizers[role].frozen

    def lengths(self, rows: Sequence[Example], role: Role = "student") -> list[int]:
        """Renders each row, with its answers if it has any, so that a bad one is found now and not hours later."""
        from common.chat.demonstrations import demonstration
        from common.chat.prompts import prompt_ids

        lengths, tokenizer = [], self._tokenizers[role]
        for row in rows:
            if row.completion:
                sequences = [part.token_ids.tolist() for part in demonstration(tokenizer, row, self._history).rows]
            else:
                sequences = [prompt_ids(tokenizer, row)]
            if (highest := max(map(max, sequences))) >= self._rows[role]:
                raise InputError(f"{row.place}: the row has token {highest}, for which the model has no embedding")
            lengths.append(max(map(len, sequences)))
        return lengths

    def require_turns(self, tools: bool, user: bool, role: Role) -> str | None:
        from common.chat.turn_support import require_turns

        return require_turns(self._tokenizers[role], tools, user, "model" if role == "student" else role)

    def demonstrate(self, rows: Mapping[GroupId, Example], learner: Any) -> None:
        async def push_all() -> None:
            await asyncio.gather(*(push(learner, self._table(group, row)) for group, row in rows.items()))

        asyncio.run(push_all())

    def tables(self, rows: Sequence[Example]) -> list[pa.Table]:
        return [self._table(GroupId(0, slot), row) for slot, row in enumerate(rows)]

    def _table(self, group: GroupId, row: Example) -> pa.Table:
        from common.chat.demonstrations import demonstration

        episodes = (demonstration(self._tokenizers["student"], row, self._history),)
        return to_table(Group(group, row.id, episodes), self.frozen().fingerprint)
