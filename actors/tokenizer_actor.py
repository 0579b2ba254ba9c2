"""The source of the run's one tokenizer, and of its teacher's. Others get a copy at their start, and ask no more.

In SFT there is nothing to sample, so the trajectories come from here too. It imports what needs transformers in its
methods, so that the run loop can name this class without loading that.
"""

import asyncio
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import ray
from ray.actor import ActorHandle

from actors.delivery import push
from common.config import History, Role
from common.data.examples import Example
from common.groups import GroupId
from common.model.source import Source
from common.tokenizer.frozen import FrozenTokenizer
from common.trajectory import Group, to_table

if TYPE_CHECKING:
    from common.chat.survey import Survey
    from common.tokenizer.tokenizer import Tokenizer


@ray.remote
class TokenizerActor:
    def __init__(self, models: Mapping[Role, Source], stored: Mapping[Role, FrozenTokenizer], history: History) -> None:
        """It serves the bytes that are `stored`, and freezes the tokenizer of a model that has none yet."""
        self._models, self._stored, self._history = models, stored, history
        self._tokenizer, self._model_config = cache(self._load), cache(self._read_model_config)
        self._survey = cache(self._new_survey)

    def frozen(self, role: Role) -> FrozenTokenizer:
        return self._tokenizer(role).frozen

    def context(self, role: Role) -> int | None:
        return getattr(self._model_config(role), "max_position_embeddings", None)

    def lengths(self, examples: Sequence[Example], limit: int | None, role: Role) -> list[int]:
        """Checks each, with its answers if it has any, so that a bad one is found now and not hours later."""
        return self._survey(role).lengths(examples, limit)

    def warnings(self, role: Role) -> list[str]:
        """About the rows that have been measured."""
        return [f"{place}, and any row like it: {warning}" for warning, place in self._survey(role).warnings.items()]

    def require_turns(self, tools: bool, user: bool, role: Role) -> str | None:
        from common.chat.turn_support import require_turns

        return require_turns(self._tokenizer(role), tools, user, "model" if role == "student" else role)

    def demonstrate(self, examples: Mapping[GroupId, Example], learner: ActorHandle) -> None:
        async def push_all() -> None:
            await asyncio.gather(*(push(learner, table) for table in self.tables(examples)))

        asyncio.run(push_all())

    def tables(self, examples: Mapping[GroupId, Example]) -> list[pa.Table]:
        from common.chat.demonstrations import demonstration

        tokenizer = self._tokenizer("student")
        groups = (Group(key, e.id, (demonstration(tokenizer, e, self._history),)) for key, e in examples.items())
        return [to_table(group, tokenizer.frozen.fingerprint) for group in groups]

    def _load(self, role: Role) -> "Tokenizer":
        from common.tokenizer.freezing import freeze
        from common.tokenizer.tokenizer import Tokenizer

        return Tokenizer(self._stored.get(role) or freeze(self._models[role]))

    def _new_survey(self, role: Role) -> "Survey":
        from common.chat.survey import Survey

        tokenizer = self._tokenizer(role)
        return Survey(tokenizer, self._history, max(self._model_config(role).vocab_size, tokenizer.frozen.rows_needed))

    def _read_model_config(self, role: Role) -> Any:
        from common.model.hub import read_model_config

        return read_model_config(self._models[role].base).get_text_config()
