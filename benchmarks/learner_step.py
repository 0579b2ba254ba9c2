"""Times the learner alone, with and without shared prompts, and at ten times the tokens. See docs/benchmarks.md."""

import argparse
import tempfile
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


def write_hybrid(folder):
    """Random, with Qwen3.5-0.8B's layers but a sixth as many, and SmolLM2's vocabulary."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    (tokenizer := AutoTokenizer.from_pretrained(MODEL)).save_pretrained(folder)
    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 4, "vocab_size": len(tokenizer)}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "linear_num_value_heads": 16}
    config = AutoConfig.for_model("qwen3_5_text", tie_word_embeddings=True, **sizes, **heads)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def time_learner(model, groups, shares, repeats):
    from benchmarks.measuring import freeze, new_trainer

    hardware = Hardware("cpu", THREADS)
    hardware.prepare()
    config = learner_config({"name": model}, micro_batch_tokens=2048, gradient_checkpointing=False)
    trainer = new_trainer(config, freeze(config.model), "cpu", PROMPT_TOKENS + NEW_TOKENS)
    assert trainer.policy.why_unshared is None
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
    parser.add_argument("--hybrid", action="store_true", help="a Qwen3.5 in place of SmolLM2")
    parser.add_argument("--growth", action="store_true", help="also time ten times the tokens")
    options = parser.parse_args()
    describe_machine("torch", "transformers", "peft")

    def side(name, groups, shares):
        found = alone(time_learner, folder if options.hybrid else MODEL, groups, shares, options.repeats)
        print(f"{name}: {spread(found['seconds'])} s a step, peak {found['peak_gb']:.2f} GB", flush=True)
        return found

    with tempfile.TemporaryDirectory() as folder:
        if options.hybrid:
            alone(write_hybrid, folder)
        unshared, one = side("unshared", 1, False), side("shared", 1, True)
        print(f"sharing is {ratio(unshared['seconds'], one['seconds'])} times as fast")
        if options.growth:
            ten = side("shared, 10 groups", 10, True)
            longer, growth = ratio(ten["seconds"], one["seconds"]), ten["peak_gb"] / one["peak_gb"] - 1
            print(f"ten times the tokens take {longer} times as long, and {growth:+.0%} memory")


if __name__ == "__main__":
    main()
