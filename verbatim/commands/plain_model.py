"""Loads a model with its adapter through PEFT's own code, which takes kinds of adapter that the learner does not."""

import warnings

import torch
from peft import PeftModel

from common.errors import InputError
from common.model.adapters import Contents
from common.model.loading import Model, grow, load_model, require_unquantised
from common.model.source import Source
from common.tokenizer.frozen import FrozenTokenizer


def load_plain(
    source: Source, tokenizer: FrozenTokenizer, dtype: torch.dtype, device: str, to_merge: bool = False
) -> Model:
    source.verify()
    contents = Contents.of(source) if source.is_adapter else None
    model = load_model(source.base, dtype, device, 0, keep_wrapper=bool(contents and contents.is_for_wrapper))
    if to_merge:
        require_unquantised(model, source.base.name)
    if not contents:
        return model
    # Whole matrices in the adapter have the size that its author resized the model to, which may be smaller.
    if rows := max(map(len, contents.matrices.values()), default=0):
        model.resize_token_embeddings(rows, mean_resizing=False)
    grow(model, rows or tokenizer.rows_needed)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            warnings.filterwarnings(
                "ignore", ".*(fan_in_fan_out|tie_word_embeddings|unexpected.*(modules_to_save|lm_head))"
            )
            return PeftModel.from_pretrained(model, str(source.adapter), torch_device=device).eval()
    except (ValueError, RuntimeError, IndexError, KeyError, TypeError, UserWarning) as error:
        raise InputError(
            f"{source.model.name} does not fit {source.base.name}. Check the base, and that the tokenizer it was "
            f"trained with is beside it.\n{str(error)[:400]}"
        ) from None
