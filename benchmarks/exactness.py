"""What training on sampled IDs is worth: the same recipe on them, and on their text encoded again.

The second arm exists only here. Both use the product's engine and learner in one process, and ratios of 1.
"""

import argparse
import asyncio
import json
import random
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from difflib import SequenceMatcher
from pathlib import Path
from statistics import fmean, stdev

import torch

from actors.engines import EngineSettings, Request, create_engine
from benchmarks.measuring import MODEL, THREADS, alone, describe_machine, freeze, new_trainer, spread
from common.config import Config
from common.groups import GroupId, derive_seed
from common.hardware import Hardware
from common.tokenizer.drift import Drift, changes
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import Episode, Group, Turn, to_sequences
from learner.io.weights import as_bytes
from learner.objectives.advantages import with_advantages
from learner.objectives.policy_gradient import totals_of

OPENINGS = {
    "English": [
        "The old bridge over the river",
        "My sister opened the letter and",
        "Winter in the north is",
        "We left",
    ],
    "Russian": ["Старый мост через реку", "Моя сестра открыла письмо и", "Зима на севере", "Мы уехали"],
    "Chinese": ["河上的那座老桥", "我姐姐打开了信", "北方的冬天", "我们离开了"],
    "Arabic": ["الجسر القديم فوق النهر", "فتحت أختي الرسالة", "الشتاء في الشمال", "غادرنا المدينة"],
}
TEMPERATURES, LENGTHS, SAMPLES = (0.7, 1.0, 1.3), (16, 32, 64), 16

NAMES = ["小明", "小红", "老王", "阿芳", "小李", "老张", "小刚", "阿梅"]
CITIES = ["北京", "上海", "广州", "深圳", "成都", "杭州", "武汉", "西安", "南京", "重庆", "天津", "苏州"]
PROMPTS, GROUP, NEW_TOKENS, HELD_OUT, LR, ANGLE_EVERY = 4, 8, 12, 32, 4e-4, 4


def task(count):
    """The quick start's in Chinese, of which SmolLM2 has most characters only as several tokens."""
    rng, answers = random.Random(0), {}
    while len(answers) < count:
        homes = list(zip(rng.sample(NAMES, 2), rng.sample(CITIES, 2), strict=True))
        name, city = rng.choice(homes)
        answers["".join(f"{who}住在{where}。" for who, where in homes) + f"\n{name}住在"] = city
    return list(answers.items())


def reward(text, city):
    return SequenceMatcher(None, text.strip(), city).ratio()


class Bench:
    def __init__(self, seed, threads):
        self.config = config = Config.model_validate(
            {
                "model": {"name": MODEL},
                "data": {"train": "unused"},
                "rollout": {"engine": "torch", "max_tokens": NEW_TOKENS},
                "train": {"steps": 10**6, "lr": LR, "warmup_steps": 3, "gradient_checkpointing": False},
                "run": {"dir": "unused", "seed": seed},
            }
        )
        hardware, frozen = Hardware("cpu", threads), freeze(config.model)
        hardware.prepare()
        self.tokenizer, self.trainer, self.run = (
            Tokenizer(frozen),
            new_trainer(config, frozen, "cpu", 256),
            asyncio.Runner().run,
        )
        settings = EngineSettings(config.model, config.rollout, hardware, frozen.id_count, self.tokenizer.stop_ids, 256)
        self.engine = create_engine(settings)

    def sample(self, texts, count, *purpose, length=NEW_TOKENS, temperature=1.0):
        """For each text, its IDs and its samples."""
        prompts = [tuple(self.tokenizer.encode(text)) for text in texts]
        seeds = [tuple(derive_seed(*purpose, slot, n) for n in range(count)) for slot in range(len(texts))]

        async def together():
            requests = (Request(*pair, length, temperature) for pair in zip(prompts, seeds, strict=True))
            return await asyncio.gather(*map(self.engine.generate, requests))

        return list(zip(prompts, self.run(together()), strict=True))

    def groups(self, sampled, cities, again):
        def episode(prompt, ids, city):
            score = reward(self.tokenizer.text(ids), city)
            ids = self.tokenizer.encode_continuation(self.tokenizer.decode_continuation(ids)) if again else ids
            return Episode(to_sequences([Turn(prompt, ids)]), score)

        return [
            Group(GroupId(0, 0), 0, tuple(episode(prompt, sample.token_ids, city) for sample in samples))
            for (prompt, samples), city in zip(sampled, cities, strict=True)
        ]

    def gradient(self, groups):
        """That of `dapo` at a ratio of 1. It stays on the parameters."""
        policy, totals = self.trainer.policy, totals_of(groups, self.trainer.settings)[0]
        policy.zero_grad(set_to_none=False)
        batches = policy.micro_batches(with_advantages(groups, self.config.train), 1024)
        for batch, (logprobs, _) in policy.run(batches):
            (-(torch.as_tensor(batch.advantages) * logprobs).sum() / totals.tokens).backward()
        return torch.cat([p.grad.flatten() for p in policy.parameters() if p.requires_grad]).double()

    def update(self, step):
        self.trainer.optimizer.step(step)
        with tempfile.TemporaryDirectory() as folder:
            for name, content in self.trainer.export():
                Path(folder, name).write_bytes(as_bytes(content))
            self.run(self.engine.load(Path(folder), step))

    def held_out(self, rows):
        sampled = self.sample([text for text, _ in rows], 4, "held out")
        return fmean(
            e.reward for group in self.groups(sampled, [city for _, city in rows], False) for e in group.episodes
        )


def train(seed, again, steps):
    bench, rows = Bench(seed, 1), task(HELD_OUT + 400)
    found = defaultdict(list, before=[bench.held_out(rows[:HELD_OUT])] if not (seed or again) else [])
    for step in range(1, steps + 1):
        texts, cities = zip(*random.Random(f"{seed}/{step}").sample(rows[HELD_OUT:], PROMPTS), strict=True)
        sampled = bench.sample(texts, GROUP, seed, step)
        drift = Drift.of(bench.tokenizer, [sample.token_ids for _, samples in sampled for sample in samples])
        other = bench.gradient(bench.groups(sampled, cities, True)) if not again and step % ANGLE_EVERY == 1 else None
        own = bench.gradient(groups := bench.groups(sampled, cities, again))
        if other is not None and own.any():
            found["angles"].append([step, torch.cosine_similarity(own, other, 0).clamp(max=1).acos().rad2deg().item()])
        found["drift"].append(drift.changed_completions / drift.completions)
        found["reward"].append(fmean(episode.reward for group in groups for episode in group.episodes))
        bench.update(step)
    return found | {"after": bench.held_out(rows[:HELD_OUT])}


def survey():
    bench = Bench(0, THREADS)
    print(
        f"Of {4 * SAMPLES} completions, the share with drift within {LENGTHS} tokens; and of tokens, the share changed"
    )
    for script, texts in OPENINGS.items():
        for temperature in TEMPERATURES:
            sampled = bench.sample(texts, SAMPLES, script, length=LENGTHS[-1] + 3, temperature=temperature)
            ids = [sample.token_ids for _, samples in sampled for sample in samples]
            # Three more tokens were sampled, so that a character which only the limit cuts off is not counted.
            found = [[change for change in changes(bench.tokenizer, own) if change.start < LENGTHS[-1]] for own in ids]
            shares = (fmean(any(change.start < length for change in own) for own in found) for length in LENGTHS)
            tokens = sum(len(c.sampled) for own in found for c in own) / sum(len(own[: LENGTHS[-1]]) for own in ids)
            print(
                f"{script} at {temperature}: {', '.join(f'{share:.0%}' for share in shares)}; {tokens:.1%}", flush=True
            )


def compare(seeds, steps):
    def arm(job):
        found = alone(train, *job, steps)
        print(f"seed {job[0]}, {'encoded again' if job[1] else 'sampled IDs'}: {json.dumps(found)}", flush=True)
        return found

    with ThreadPoolExecutor(THREADS) as pool:
        found = list(pool.map(arm, [(seed, again) for seed in range(seeds) for again in (False, True)]))
    exact, encoded = found[::2], found[1::2]
    print(f"held-out reward before: {exact[0]['before'][0]:.3f}")
    for name, runs in {"sampled IDs": exact, "encoded again": encoded}.items():
        first, last = (
            fmean(share for run in runs for share in run["drift"][part]) for part in (slice(5), slice(-5, None))
        )
        print(
            f"{name}: {spread([run['after'] for run in runs], '.3f')}; drift {first:.0%} at first, {last:.0%} at last"
        )
    gains = [ours["after"] - theirs["after"] for ours, theirs in zip(exact, encoded, strict=True)]
    print(f"difference: {fmean(gains):+.3f}, standard error {stdev(gains) / seeds**0.5:.3f}")
    for step in range(1, steps + 1, ANGLE_EVERY):
        if angles := [angle for run in exact for at, angle in run["angles"] if at == step]:
            print(f"angle between the gradients at step {step}: {spread(angles, '.0f')} degrees")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["survey", "training"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=25)
    options = parser.parse_args()
    describe_machine("torch", "transformers", "tokenizers")
    survey() if options.part == "survey" else compare(options.seeds, options.steps)


if __name__ == "__main__":
    main()
