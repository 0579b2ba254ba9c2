"""Adapters as people make them with plain transformers and PEFT."""

import warnings

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.tiny import assistant, user

TAGS = ["<idea>", "</idea>", "<mod>", "</mod>"]
ANSWER = "<idea>abc</idea><mod>[1]</mod>"
ROWS = [{"messages": [user(f"hello {index}"), assistant(ANSWER)]} for index in range(4)]


def train_adapter(base, folder, tags=TAGS, special=False, rows=(), steps=80, with_tokenizer=True, **options):
    """`rows` names the layers whose tag rows train. Returns the model and its tokenizer."""
    tokenizer, model = AutoTokenizer.from_pretrained(base), AutoModelForCausalLM.from_pretrained(base)
    torch.manual_seed(0)
    if tags:
        tokenizer.add_tokens(tags, special_tokens=special)
        model.resize_token_embeddings(len(tokenizer))
    if rows:
        options["trainable_token_indices"] = dict.fromkeys(rows, tokenizer.convert_tokens_to_ids(tags))
    config = peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 8, "target_modules": "all-linear"} | options)
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(model, config)
        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2)
        ids = tokenizer.apply_chat_template([row["messages"] for row in ROWS], return_tensors="pt")["input_ids"]
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - 11, -100)
        for _ in range(steps):
            model(ids, labels=labels).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        model.save_pretrained(folder)
    if with_tokenizer:
        tokenizer.save_pretrained(folder)
    return model.eval(), tokenizer


def greedy(model, tokenizer, question="hello 0"):
    prompt = tokenizer.apply_chat_template([user(question)], add_generation_prompt=True, return_tensors="pt")
    return model.generate(**prompt, max_new_tokens=20, do_sample=False)[0, prompt["input_ids"].shape[1] :].tolist()
