"""Counts the tokens that remembered difficulty saves on a mostly solved mixture. docs/mixtures.md has the figures."""

import argparse
import random
import tempfile
from contextlib import redirect_stdout
from io import StringIO

import verbatim
from tests.tiny import make_model
from verbatim.runtime import cluster

KEYS, LETTERS = "0123", "cdfg"
SHARED = {"metrics": {"port": None}, "scoring": {"workers": 1}}


def rows(task, count, seed):
    """Each key stands for a letter, and the two tasks have different tables. What precedes the key does not matter."""
    rng, mark, letters = random.Random(f"{task} {seed}"), *{"solved": (":", LETTERS), "new": ("=", LETTERS[::-1])}[task]
    keys = [index % len(KEYS) for index in range(count)]
    return [{"prompt": f"{''.join(rng.choices('wxyz', k=5))}{mark}{KEYS[key]}", "answer": letters[key]} for key in keys]


def prepare(folder):
    """SFT teaches one table well, and the other from answers of which most are wrong."""
    rng = random.Random(0)
    written = [row | {"completion": row["answer"]} for row in rows("solved", 2048, "sft")]
    written += [row | {"completion": rng.choice(LETTERS + row["answer"])} for row in rows("new", 2048, "sft")]
    config = {
        "model": {"name": str(make_model(f"{folder}/model")), "lora": None},
        "data": {"train": written},
        "train": {"steps": 120, "groups_per_step": 32, "lr": 3e-3, "schedule": "linear"},
        "run": {"dir": f"{folder}/sft", "checkpoint_every": 200},
    }
    return verbatim.sft(SHARED | config).checkpoint


def tokens_until_learned(folder, model, seed, remembers, options):
    def stop_at_target(metrics, control):
        control.should_training_stop = metrics.get("eval_tasks/new/reward", 0) >= options.target

    tasks = {
        name: {"weight": weight, "data": {"train": rows(name, 64 * weight, seed), "eval": rows(name, 16, "eval")}}
        for name, weight in {"solved": 3, "new": 1}.items()
    }
    config = {
        "model": {"name": str(model), "lora": None},
        "tasks": tasks,
        "rewards": ["exact_match"],
        "callbacks": [stop_at_target],
        "rollout": {"engine": "torch", "group_size": 8, "max_tokens": 2},
        "train": {"steps": 120, "groups_per_step": options.groups, "lr": options.lr, "remember_difficulty": remembers},
        "eval": {"every": 2, "show": 0, "temperature": 1, "samples": 8},
        "run": {"dir": f"{folder}/{seed}-{remembers}", "seed": seed},
    }
    result = verbatim.train(SHARED | config)
    return sum(step["sampled_tokens"] for step in result.metrics), result.evaluations


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--groups", type=int, default=4, help="in a step")
    parser.add_argument("--target", type=float, default=0.8, help="the held-out reward on the new task")
    options, totals = parser.parse_args(), {False: 0, True: 0}
    with tempfile.TemporaryDirectory() as folder, cluster.connected():
        with redirect_stdout(StringIO()):
            model = prepare(folder)
        for seed in range(options.seeds):
            for remembers in totals:
                with redirect_stdout(StringIO()):
                    tokens, (first, *_, last) = tokens_until_learned(folder, model, seed, remembers, options)
                totals[remembers] += tokens
                names = "eval_tasks/solved/reward", "eval_tasks/new/reward"
                changes = ", ".join(f"{name} {first[name]:.2f} to {last[name]:.2f}" for name in names)
                print(
                    f"seed {seed}, remembers {remembers}: {tokens} tokens, {last['step']} steps; {changes}", flush=True
                )
    print(f"with remembered difficulty, {totals[True] / totals[False]:.0%} of the tokens")


if __name__ == "__main__":
    main()
