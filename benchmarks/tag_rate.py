"""How fast should GRPO move the rows of tags that SFT has taught? Usage: python -m benchmarks.tag_rate FOLDER"""

import argparse
import subprocess
import sys
from pathlib import Path

from common.store import RunStore

RECIPE = Path(__file__).parent.parent / "configs" / "tags"


def run(command, stage, folder, *settings):
    config = RECIPE / f"smollm2-135m.{stage}.yaml"
    call = [sys.executable, "-m", "verbatim", command, config, f"run.dir={folder}", *settings]
    subprocess.run(call, check=True, stdout=sys.stderr)
    return RunStore(folder).evaluations()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--multiples", type=float, nargs="+", default=[10, 1, 0.1])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    run("sft", "sft", sft := options.folder / "sft")
    for seed in range(options.seeds):
        for multiple in options.multiples:
            settings = {
                "model.name": sft,
                "run.seed": seed,
                "train.steps": options.steps,
                "train.lr": options.lr,
                "train.tag_lr": multiple * options.lr,
                "eval.samples": 1,
                "guard.dead_signal": "warn",
            }
            folder = options.folder / f"grpo-{options.lr:g}-{multiple:g}-{seed}"
            first, *_, last = run("train", "grpo", folder, *(f"{key}={value}" for key, value in settings.items()))
            names = "eval_reward", "eval_rewards/tag_format/mean"
            changes = ", ".join(f"{name} {first[name]:.2f} to {last[name]:.2f}" for name in names)
            print(f"seed {seed}, tag_lr {multiple:g} times lr: {changes}", flush=True)


if __name__ == "__main__":
    main()
