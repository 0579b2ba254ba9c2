"""Times steps with and without a streaming learner, when episodes wait for a tool. See docs/benchmarks.md."""

import argparse
import os
import random
import tempfile
from pathlib import Path
from statistics import median

import verbatim
from benchmarks.measuring import alone, describe_machine, ratio, spread
from tests.tiny import make_model, write_rows

GROUPS, SAMPLES = 16, 4
SIZES = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 16, "num_hidden_layers": 4}


def time_run(folder, steps, streaming, median_s):
    rows = [
        {"prompt": "".join(random.Random(index).choices("xyz ", k=200)), "name": str(index), "median_s": median_s}
        for index in range(steps * GROUPS)
    ]
    config = {
        "model": {"name": f"{folder}/model", "lora": None},
        "data": {"train": write_rows(Path(folder, "train.jsonl"), rows), "chat": True},
        "environment": f"{Path(__file__).with_name('slow_tool.py')}:SlowTool",
        "episode": {"max_turns": 1, "timeout_s": 600},
        "rollout": {"engine": "torch", "group_size": SAMPLES, "max_tokens": 8, "max_sequences": 16},
        "train": {"steps": steps, "groups_per_step": GROUPS, "lr": 1e-7, "kl_coef": 0.01, "streaming": streaming},
        "metrics": {"port": None},
        "run": {"dir": f"{folder}/run-{streaming}"},
    }
    return verbatim.train(config).metrics


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--median-s", type=float, default=0.65, help="of a tool's wait")
    options = parser.parse_args()
    describe_machine("torch", "ray")
    # Each actor then computes on one thread, so the learner has a core of its own, and the same one in both runs.
    os.environ["RAY_OVERRIDE_RESOURCES"] = '{"CPU": 1}'
    with tempfile.TemporaryDirectory() as folder:
        make_model(f"{folder}/model", **SIZES)
        runs = [alone(time_run, folder, options.steps, streaming, options.median_s) for streaming in (False, True)]
    slow, fast = ([step["step_time"] for step in run] for run in runs)
    waiting, learner = (median(step[f"time/{name}"] for step in runs[0]) for name in ("waiting", "learner"))
    print(f"without streaming: {spread(slow)} s a step, of which {waiting:.1f} s waiting and {learner:.1f} s learning")
    print(f"with streaming: {spread(fast)} s a step, {ratio(slow, fast)} times as fast")
    print("step by step:", spread([before / after for before, after in zip(slow, fast, strict=True)], ".2f"))
    print("the gradient's norm in step 1, where the weights are the same:", *(run[0]["grad_norm"] for run in runs))


if __name__ == "__main__":
    main()
