"""Samples a model, and counts what encoding its text again would change."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from transformers import GenerationConfig

from common.chat.prompts import prompt_ids
from common.data.examples import Example
from common.errors import InputError
from common.model.loading import Model
from common.tokenizer.drift import Drift, changes
from common.tokenizer.tokenizer import Tokenizer
from verbatim.commands.audit.report import DriftExample, DriftReport

SAMPLES, EXAMPLES = 4, 5


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float


@torch.no_grad()
def measure_drift(model: Model, tokenizer: Tokenizer, rows: Sequence[Example], sampling: Sampling) -> DriftReport:
    config = model.config.get_text_config()
    context = getattr(config, "max_position_embeddings", None) or float("inf")
    prompts = [ids for row in rows if len(ids := prompt_ids(tokenizer, row)) + sampling.max_tokens <= context]
    if not prompts:
        raise InputError(f"no prompt leaves room for {sampling.max_tokens} tokens in the model's context of {context}")
    # As in training, the whole distribution over the tokenizer's IDs is sampled, whatever the model's defaults.
    settings = GenerationConfig(
        do_sample=True,
        temperature=sampling.temperature,
        top_k=0,
        top_p=1.0,
        min_p=0.0,
        repetition_penalty=1.0,
        max_new_tokens=sampling.max_tokens,
        num_return_sequences=SAMPLES,
        eos_token_id=list(tokenizer.stop_ids) or None,
        pad_token_id=next(iter(tokenizer.stop_ids), 0),
        suppress_tokens=list(range(tokenizer.frozen.id_count, config.vocab_size)) or None,
    )
    completions = []
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for prompt in prompts:
            inputs = torch.tensor([prompt], device=model.device)
            output = model.generate(
                input_ids=inputs, attention_mask=torch.ones_like(inputs), generation_config=settings
            )
            for ids in output[:, len(prompt) :].tolist():
                end = next((index for index, token in enumerate(ids) if token in tokenizer.stop_ids), len(ids))
                completions.append(ids[: end + 1])
    examples = [
        DriftExample(sampled, again, *([tokenizer.piece(token) for token in ids] for ids in (sampled, again)))
        for ids in completions
        for _, sampled, again in changes(tokenizer, ids)[:1]
    ]
    return DriftReport(**vars(Drift.of(tokenizer, completions)), **vars(sampling), examples=examples[:EXAMPLES])
