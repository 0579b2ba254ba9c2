"""Measures what routing replay does to the logprob gap, with a sampler in bf16 and a learner in fp32.

It then trains LoRA on the experts for a few steps, and compares the merged model's logits with the learner's.

It needs no Ray: python -m benchmarks.routing --model ibm-granite/granite-3.1-1b-a400m-instruct
"""

import argparse
import asyncio
import gc
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import verbatim
from actors.engines import EngineSettings, Request
from actors.engines.torch_engine import TorchEngine
from benchmarks.bf16_gap import FORMS, TOPICS, Device
from benchmarks.measuring import freeze, new_trainer
from common.chat.prompts import prompt_ids
from common.config import Config
from common.data.examples import Example
from common.groups import GroupId
from common.model.attention import using
from common.model.layouts import PackedLayout
from common.model.trees import Segment
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import Episode, Group, to_sequences
from learner import guard
from learner.model.packing import WeightedEpisode, pack

PROMPTS, SAMPLES, TOKENS, MAX_LENGTH, STEPS = 8, 4, 48, 256, 3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    sections = {"data": {"train": "unused.jsonl"}, "rewards": ["unused:reward"], "run": {"dir": "unused"}}
    sections["guard"] = {"max_logprob_gap": 1e9}  # the steps reuse the samples
    model = {"name": options.model, "dtype": "float32", "lora": {"rank": 8, "experts": True}}
    config = Config.model_validate(sections | {"model": model, "train": {"steps": STEPS, "lr": 1e-3}})
    tokenizer = Tokenizer(frozen := freeze(config.model))
    chats = [[{"role": "user", "content": FORMS[n % len(FORMS)].format(TOPICS[n])}] for n in range(PROMPTS)]
    prompts = [tuple(prompt_ids(tokenizer, Example(0, "", chat, {}))) for chat in chats]

    rounded = config.model.model_copy(update={"dtype": "bfloat16"})
    settings = EngineSettings.of(rounded, config.rollout, frozen, MAX_LENGTH, records_experts=True)

    async def sample():
        with closing(TorchEngine(replace(settings, hardware=Device(options.device)))) as engine:
            requests = [
                Request(p, tuple(range(n * SAMPLES, (n + 1) * SAMPLES)), TOKENS, 1) for n, p in enumerate(prompts)
            ]
            return await asyncio.gather(*map(engine.generate, requests))

    sampled = asyncio.run(sample())
    trainer = new_trainer(config, frozen, options.device, MAX_LENGTH)
    show_gaps(trainer.policy, prompts, sampled)

    ids = torch.tensor([[*prompts[0], *sampled[0][0].token_ids]])
    before = logits(trainer.policy, ids)
    for step, prompt, samples in zip(range(STEPS), prompts, sampled, strict=False):
        turns = [replace(own, versions=[step] * len(own.token_ids)).as_turn(prompt) for own in samples]
        episodes = tuple(Episode(to_sequences([turn]), reward) for reward, turn in enumerate(turns))
        trainer.step([Group(GroupId(step + 1, 0), 0, episodes)])
    after = logits(trainer.policy, ids)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        trainer.save(Path(folder, "saved"))
        del trainer
        gc.collect()
        merged = verbatim.merge(Path(folder, "saved"), Path(folder, "merged")).dir
        found = AutoModelForCausalLM.from_pretrained(merged)(ids).logits
    print(f"{STEPS} steps moved a logit by up to {(after - before).abs().max():.2g}")
    print(f"the merged model's differ from the learner's by up to {(found - after).abs().max():.2g}")


@torch.no_grad()
def logits(policy, ids):
    with using(PackedLayout([Segment(ids.shape[1])], policy.device)):
        return policy.model(input_ids=ids.to(policy.device), use_cache=False).logits.cpu()


def show_gaps(policy, prompts, sampled):
    for case, changes in {"with replay": {}, "without": {"experts": []}}.items():
        groups = [
            [WeightedEpisode(Episode(to_sequences([replace(own, **changes).as_turn(prompt)])), 0) for own in samples]
            for prompt, samples in zip(prompts, sampled, strict=True)
        ]
        with torch.no_grad():
            batches = pack(groups, 4096)
            gaps = [guard.gaps(policy(batch)[0], batch.columns, 0) for batch in batches]
        gap = guard.measure(gaps)
        print(f"{case}: mean gap {gap.mean:.4f}, largest {gap.max:.3f}, over {sum(map(len, gaps))} tokens")
        if not changes:
            print(
                f"rerouted in some layer: {torch.cat([policy.rerouted[batch] for batch in batches]).float().mean():.1%}"
            )


if __name__ == "__main__":
    main()
