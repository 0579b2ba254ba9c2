"""Writes small runs with the release in the current folder, and copies them to OUT. README.md says how to run it."""

import shutil
import sys
from pathlib import Path

import ray

import verbatim
from tests import tiny

try:
    from verbatim.runtime import cluster
except ImportError:  # the first release
    from verbatim import cluster

HOME = Path("/tmp/verbatim-example")  # the runs record where they were written
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 16, "head_dim": 8}
REWARD = '''def low_ids(completion_ids, limit, **_):
    """The share of a sample's IDs that are below the limit."""
    return [sum(token < limit for token in ids) / len(ids) for ids in completion_ids]
'''


@ray.remote(num_cpus=0)
def imported_from():
    import learner

    return Path(learner.__file__).parents[1]


def settings(name, model, data="prompts", train=None, **sections):
    return {
        "model": model,
        "data": {"train": str(HOME / f"{data}.jsonl"), "eval": str(HOME / f"{data}.jsonl"), "chat": True},
        "scoring": {"workers": 1},
        "rollout": {"engine": "torch", "group_size": 4, "max_tokens": 6},
        "train": {"steps": 3, "groups_per_step": 2, "lr": 1e-2, **(train or {})},
        "metrics": {"port": None},
        "run": {"dir": str(HOME / name), "checkpoint_every": 2},
        **sections,
    }


def write_runs():
    base = str(tiny.make_model(HOME / "base", spare=0, **SIZES))
    teacher = str(tiny.make_model(HOME / "teacher", tokenizer=tiny.make_tokenizer(bos=True), seed=1, **SIZES))
    prompts = [{"prompt": f"hello {index}"} for index in range(4)]
    tiny.write_rows(HOME / "prompts.jsonl", prompts)
    tiny.write_rows(HOME / "answers.jsonl", [row | {"completion": tiny.ANSWER} for row in prompts])
    (HOME / "rewards.py").write_text(REWARD)
    rewards = [{"function": f"{HOME}/rewards.py:low_ids", "options": {"limit": 128}}]

    verbatim.sft(settings("sft", {"name": base, "tags": tiny.TAGS, "lora": {"rank": 2}}, "answers"))
    grpo = settings("grpo", {"name": str(HOME / "sft")}, train={"kl_coef": 0.1}, rewards=rewards)
    verbatim.train(grpo)
    verbatim.evaluate(grpo, ["eval.samples=2", "eval.temperature=1"])
    verbatim.distill(settings("distill", {"name": base, "lora": None}, teacher={"name": teacher, "engine": "torch"}))


if __name__ == "__main__":
    [out] = sys.argv[1:]
    HOME.mkdir()
    try:
        with cluster.connected():
            places = {Path(verbatim.__file__).parents[1], ray.get(imported_from.remote())}
            if places != {Path.cwd()}:
                sys.exit(f"Verbatim was imported from {places}; put the current folder first on PYTHONPATH")
            write_runs()
        shutil.copytree(HOME, out, ignore=shutil.ignore_patterns("__pycache__"))
    finally:
        shutil.rmtree(HOME)
