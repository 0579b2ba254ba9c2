"""How much memory a model's weights and training state take, from its config alone."""

import torch
from transformers import AutoModelForCausalLM

from common.hub import read_model_config
from common.source import Source
from learner.weights import add_lora

GB = 1e9


def describe_weights(source: Source, device: str, has_engines: bool) -> str:
    settings = source.continued()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            read_model_config(source.base), trust_remote_code=settings.trust_remote_code
        )
        total = model.num_parameters()
        trained = add_lora(model, settings, 0).get_nb_trainable_parameters()[0] if settings.lora else total
    served = total * (4 if settings.compute_dtype(device) == "float32" else 2)
    # In fp32: the value, its gradient and AdamW's two moments.
    learner = 16 * trained + (served if settings.lora else 0)
    engines = f" and {served / GB:.1f} GB in each engine" * has_engines
    return (
        f"{total / 1e6:,.0f}M weights, {trained / 1e6:,.1f}M trained: {learner / GB:.1f} GB in the learner{engines}, "
        "before activations and caches"
    )
