"""Times the learner alone, with and without shared prompts, and at ten times the tokens. See docs/benchmarks.md."""

import argparse
import time

import numpy as np

from benchmarks.measuring import MODEL, THREADS, alone, describe_machine, ratio, spread
from common.config import Config
from common.groups import GroupId
from common.hardware import GB, Hardware
from common.trajectory import Episode, Group, TokenSequence

SAMPLES, PROMPT_TOKENS, NEW_TOKENS = 8, 1024, 64


def random_groups(count, id_count, version, prompt_tokens=PROMPT_TOKENS, new_tokens=NEW_TOKENS):
    """No advantage is 0, so nothing is skipped. The logprobs are made up, so the guard must be off."""
    random = np.random.default_rng(version)
    mask = (np.arange(prompt_tokens + new_tokens) >= prompt_tokens).astype(np.uint8)
    columns = {"logprobs": np.float32(-10) * mask, "policy_versions": np.where(mask, version, -1).astype(np.int32)}
    groups = []
    for slot in range(count):
        ids = random.integers(id_count, size=(SAMPLES, len(mask)), dtype=np.int32)
        ids[:, :prompt_tokens] = ids[0, :prompt_tokens]
        episodes = tuple(
            Episode((TokenSequence(row, mask, columns),), float(index**2)) for index, row in enumerate(ids)
        )
        groups.append(Group(GroupId(version + 1, slot), slot, episodes))
    return groups


def learner_config(model, **train):
    return Config.model_validate(
        {
            "model": model,
            "data": {"train": "unused"},
            "train": {"steps": 100, "lr": 1e-6, **train},
            "guard": {"max_logprob_gap": 1e9},
            "run": {"dir": "unused"},
        }
    )


def time_learner(groups, shares, repeats):
    from benchmarks.measuring import freeze, new_trainer

    hardware = Hardware("cpu", THREADS)
    hardware.prepare()
    config = learner_config({"name": MODEL}, micro_batch_tokens=2048, gradient_checkpointing=False)
    trainer = new_trainer(config, freeze(config.model), "cpu", PROMPT_TOKENS + NEW_TOKENS)
    if not shares:  # as for an architecture that cannot share: separate rows, and the model's own attention
        trainer.policy.why_unshared = "the benchmark's"
        trainer.policy.model.set_attn_implementation("sdpa")
    seconds = []
    for count in [1] + [groups] * repeats:
        batch = random_groups(count, trainer.tokenizer.id_count, trainer.version)
        started = time.perf_counter()
        assert trainer.step(batch).metrics["trained_tokens"] == count * SAMPLES * NEW_TOKENS
        seconds.append(time.perf_counter() - started)
    return {"seconds": seconds[1:], "peak_gb": hardware.peak_bytes() / GB}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    describe_machine("torch", "transformers", "peft")
    found = []
    for name, groups, shares in (("unshared", 1, False), ("shared", 1, True), ("shared, 10 groups", 10, True)):
        found.append(side := alone(time_learner, groups, shares, repeats))
        print(f"{name}: {spread(side['seconds'])} s a step, peak {side['peak_gb']:.2f} GB", flush=True)
    unshared, one, ten = found
    print(f"sharing is {ratio(unshared['seconds'], one['seconds'])} times as fast")
    growth = ten["peak_gb"] / one["peak_gb"] - 1
    print(f"ten times the tokens take {ratio(ten['seconds'], one['seconds'])} times as long, and {growth:+.0%} memory")


if __name__ == "__main__":
    main()
