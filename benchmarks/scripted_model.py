"""A model of SmolLM2-135M's shape that always calls one tool, with random words, so that two trainers do equal work.

Its layers compute as much as the real ones and add nothing. Each token's embedding says which tokens may follow it.
"""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.measuring import MODEL
from benchmarks.templates import trl_templates

CHOICES = 8  # for each word
CALL = '<tool_call>\n{"name": "lookup", "arguments": {"key": "', '"}}\n</tool_call>'


def write(folder, turn_tokens):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = trl_templates()["qwen2_5"]
    tokenizer.add_tokens(list(CALL))
    pieces = tokenizer.convert_ids_to_tokens(range(1000, 5000))
    words = [
        token
        for token, piece in enumerate(pieces, 1000)
        if piece[0] == "Ġ" and piece[1:].isascii() and piece[1:].isalpha()
    ]
    choices = [words[start : start + CHOICES] for start in range(0, (turn_tokens - 3) * CHOICES, CHOICES)]
    opener, closer = ([token] for token in tokenizer.convert_tokens_to_ids(list(CALL)))
    script = [tokenizer.encode("\n"), opener, *choices, closer, [tokenizer.eos_token_id]]

    config = AutoConfig.from_pretrained(MODEL, vocab_size=len(tokenizer), tie_word_embeddings=False)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    embedding, head = model.get_input_embeddings().weight, model.lm_head.weight.zero_()
    for state in range(len(script) - 1):
        embedding[script[state]] = torch.eye(config.hidden_size)[state]
        head[script[state + 1], state] = 1.25  # a logit of 30, after the last norm
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    for part in (tokenizer, model):
        part.save_pretrained(folder)
    return tokenizer
