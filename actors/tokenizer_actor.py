"""The source of the run's one tokenizer. Other actors fetch a copy at their start, and make no call after that."""

from collections.abc import Sequence

import ray

from common.config import ModelConfig
from common.data import PromptRow
from common.errors import InputError
from common.frozen import FrozenTokenizer


@ray.remote
class TokenizerActor:
    def start(self, model: ModelConfig, stored: FrozenTokenizer | None) -> int | None:
        """Freezes the model's tokenizer, or serves a resumed run's bytes. Returns the model's context length."""
        from common.hub import read_model_config  # here, so that the run loop loads no transformers
        from common.tokenizer import Tokenizer, freeze

        self._tokenizer = Tokenizer(stored or freeze(model))
        config = read_model_config(model).get_text_config()
        self._rows = config.vocab_size
        return getattr(config, "max_position_embeddings", None)

    def frozen(self) -> FrozenTokenizer:
        return self._tokenizer.frozen

    def prompt_lengths(self, rows: Sequence[PromptRow]) -> list[int]:
        """Renders each prompt, so that a bad one is found before training and not hours into it."""
        from common.chat import prompt_ids

        lengths = []
        for row in rows:
            ids = prompt_ids(self._tokenizer, row)
            if max(ids) >= self._rows:
                raise InputError(f"{row.place}: the prompt has token {max(ids)}, for which the model has no embedding")
            lengths.append(len(ids))
        return lengths
