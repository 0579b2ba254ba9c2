"""Times synchronous steps beside asynchronous ones, when episodes wait for a slow tool. See docs/benchmarks.md."""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import verbatim
from benchmarks.measuring import alone, describe_machine, spread
from tests.tiny import make_model, write_rows

STEPS, GROUPS, SAMPLES = 30, 4, 8


def time_run(folder, seed, staleness):
    """From the first step's start to the last one's end, with the probes between them."""
    rows = [{"prompt": f"hello {index}", "name": f"{seed}/{index}"} for index in range(STEPS * GROUPS)]
    result = verbatim.train(
        {
            "model": {"name": f"{folder}/model"},
            "data": {"train": write_rows(Path(folder, f"train-{seed}.jsonl"), rows), "chat": True},
            "environment": f"{Path(__file__).with_name('slow_tool.py')}:SlowTool",
            "episode": {"max_turns": 1, "timeout_s": 600},
            "rollout": {"engine": "torch", "group_size": SAMPLES, "max_tokens": 16},
            "train": {"steps": STEPS, "groups_per_step": GROUPS, "lr": 1e-3, "max_staleness": staleness},
            "metrics": {"port": None},
            "run": {"dir": f"{folder}/run-{seed}-{staleness}", "seed": seed},
        }
    )
    assert all(step["frac_unscored"] == 0 and step["staleness/max"] <= staleness for step in result.metrics)
    first, last = (result.dir / f"trajectories/step-{step:06d}.parquet" for step in (1, STEPS))
    return last.stat().st_mtime - first.stat().st_mtime + result.metrics[0]["step_time"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    seeds = parser.parse_args().seeds
    describe_machine("torch", "ray")
    with tempfile.TemporaryDirectory() as folder:
        make_model(f"{folder}/model")
        with ThreadPoolExecutor(len(seeds)) as pool:  # side by side, as a run is nearly all waiting
            slow, fast = (list(pool.map(lambda seed, s=s: alone(time_run, folder, seed, s), seeds)) for s in (0, 2))
    for seed, *seconds in zip(seeds, slow, fast, strict=True):
        print("seed {}: {:.0f} s synchronous, {:.0f} s at max_staleness 2".format(seed, *seconds))
    ratios = [before / after for before, after in zip(slow, fast, strict=True)]
    print(f"{spread(ratios, '.2f')} times sooner")


if __name__ == "__main__":
    main()
