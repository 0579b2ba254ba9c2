"""Measures the logprob gap between the torch engine and the learner in bf16: when healthy, and with three faults.

It needs no Ray: python -m benchmarks.bf16_gap --model FOLDER --device cuda
"""

import argparse
import asyncio
import itertools
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from actors.engines import EngineSettings, Request
from actors.engines.torch_engine import TorchEngine
from benchmarks.measuring import MODEL, freeze, new_trainer
from common.chat.prompts import prompt_ids
from common.config import Config
from common.data.examples import Example
from common.groups import GroupId
from common.hardware import Hardware
from common.messages import CONCLUSIVE_TOKENS
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import Episode, Group, to_sequences
from learner import guard
from learner.io.weights import as_bytes

SAMPLES, TOKENS, PROMPTS_AT_ONCE = 4, 16, 16  # as in a run's probe
MAX_LENGTH = 256
LIMIT = guard.limit_for("bfloat16", None).mean
TOPICS = ["the moon", "bread", "prime numbers", "a lighthouse", "jazz", "rivers", "chess", "sleep", "volcanoes"]
FORMS = ["Tell me about {}.", "Write a poem on {}.", "Ask a hard question about {}.", "Explain {} to a child."]


class ProductsInFp32(TorchDispatchMode):
    """A bf16 product accumulates in fp32 and rounds once. Most CPUs do just that far faster when told to."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        is_product = operation.overloadpacket.__name__ in ("linear", "matmul", "mm", "addmm", "bmm")
        if not (is_product and args[0].dtype == torch.bfloat16):
            return operation(*args, **(kwargs or {}))
        return operation(*(a.float() if torch.is_tensor(a) else a for a in args), **(kwargs or {})).bfloat16()


class Device(Hardware):
    def prepare(self):
        if self.device == "cpu":
            ProductsInFp32().__enter__()  # for the rest of this thread's life


class Pair:
    def __init__(self, options, lora, lr):
        config = Config.model_validate(
            {
                "model": {"name": options.model, "dtype": "bfloat16", "lora": lora},
                "data": {"train": "unused.jsonl"},
                "rewards": ["unused:reward"],
                "rollout": {"max_tokens": TOKENS},
                "train": {"steps": options.steps, "lr": lr, "gradient_checkpointing": False},
                "guard": {"max_logprob_gap": 1e9},
                "run": {"dir": "unused"},
            }
        )
        frozen = freeze(config.model)
        tokenizer = Tokenizer(frozen)
        texts = [form.format(topic) for topic in TOPICS for form in FORMS]
        if tokenizer.transformers.chat_template:
            texts = [[{"role": "user", "content": text}] for text in texts]
        self.prompts = [tuple(prompt_ids(tokenizer, Example(0, "", text, {}))) for text in texts]
        self.seeds, self.runner, self.scratch = itertools.count(), asyncio.Runner(), tempfile.TemporaryDirectory()
        self.trainer = new_trainer(config, frozen, options.device, MAX_LENGTH)
        for warning in self.trainer.warnings:
            print(f"warning: {warning}")
        device = Device(options.device)
        self.engine = TorchEngine(
            EngineSettings(config.model, config.rollout, device, frozen.id_count, tokenizer.stop_ids, MAX_LENGTH)
        )

    def close(self):
        self.engine.close()
        self.runner.close()
        self.scratch.cleanup()

    def sample(self, numbers, temperature=1.0):
        """For each of these prompts, its IDs and its samples."""
        prompts = [self.prompts[number % len(self.prompts)] for number in numbers]
        requests = [Request(p, tuple(itertools.islice(self.seeds, SAMPLES)), TOKENS, temperature) for p in prompts]

        async def together():
            return await asyncio.gather(*map(self.engine.generate, requests))

        return list(zip(prompts, self.runner.run(together()), strict=True))

    def probe(self, temperature=1.0):
        found = []
        while sum(len(sample.token_ids) for _, samples in found for sample in samples) < CONCLUSIVE_TOKENS:
            found += self.sample(range(len(found), len(found) + PROMPTS_AT_ONCE), temperature)
        return found

    def group(self, prompt, samples):
        """Labelled with the learner's version, whatever sampled it. The reward prefers common tokens."""
        version = self.trainer.version
        turns = [replace(sample, versions=[version] * len(sample.token_ids)).as_turn(prompt) for sample in samples]
        rewards = [-float(np.log1p(sample.token_ids).mean()) for sample in samples]
        return Group(GroupId(version + 1, 0), 0, tuple(map(Episode, map(to_sequences, zip(turns)), rewards)))

    def learn(self):
        """One step of GRPO on four prompts, and its update."""
        first = 4 * self.trainer.version
        self.trainer.step([self.group(*found) for found in self.sample(range(first, first + 4))])
        folder = Path(self.scratch.name)
        for name, content in self.trainer.export():
            (folder / f"{name}.new").write_bytes(as_bytes(content))
            (folder / f"{name}.new").replace(folder / name)  # the engine may have the old file mapped
        self.runner.run(self.engine.load(folder, self.trainer.version))

    def report(self, case, probe):
        groups = [self.group(*found) for found in probe]
        gaps = np.array([self.trainer.probe([group], "the engine").mean for group in groups])
        tokens = [sum(episode.sampled_tokens for episode in group.episodes) for group in groups]
        mean = np.average(gaps, weights=tokens)
        brief = f"{gaps.min():.3f} to {gaps.max():.3f} | {(gaps > LIMIT).sum()} of {len(gaps)}"
        print(f"| {case} | {sum(tokens)} | {mean:.3f} | {'yes' if mean > LIMIT else 'no'} | {brief} |", flush=True)


def with_an_adapter(options):
    with closing(Pair(options, {"rank": 16}, options.lr)) as pair:
        pair.report("Healthy, at the start", first := pair.probe())
        for temperature in (0.9, 0.7):
            pair.report(f"Sampled at temperature {temperature}, scored at 1", pair.probe(temperature))
        for step in range(1, options.steps + 1):
            pair.learn()
            if step in (1, options.steps):
                pair.report(f"Adapter stale by {step} step(s) at a rate of {options.lr:g}", first)
        pair.report("Healthy, with the trained adapter", pair.probe())


def with_all_weights(options):
    with closing(Pair(options, None, options.all_weights_lr)) as pair:
        head = pair.engine._model.get_output_embeddings().weight.detach().clone()
        for _ in range(options.steps):
            pair.learn()
        pair.report("Healthy, with all weights trained", pair.probe())
        pair.engine._model.get_output_embeddings().weight = torch.nn.Parameter(head)
        pair.report(f"Head stale by {options.steps} step(s) at a rate of {options.all_weights_lr:g}", pair.probe())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a folder or a hub name")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=6, help="by which the stale weights fall behind")
    parser.add_argument("--lr", type=float, default=4e-4, help="of the adapter")
    parser.add_argument("--all-weights-lr", type=float, default=1e-4, help="0 leaves the stale head out")
    options = parser.parse_args()
    Device(options.device).prepare()
    print(f"{options.model} on {torch.cuda.get_device_name() if options.device == 'cuda' else 'a CPU'}\n")
    print(f"| Case | Tokens | Mean gap | Over {LIMIT:g} | Each prompt's own gap | Prompts over {LIMIT:g} |")
    print("| --- | --- | --- | --- | --- | --- |")
    with_an_adapter(options)
    if options.all_weights_lr:
        with_all_weights(options)


if __name__ == "__main__":
    main()
