"""Watches every process's memory and the object store over 1,000 steps of a small random model."""

import argparse
import re
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import closing, suppress
from statistics import median

import psutil

from common.store import RunStore
from tests.conftest import make_project
from tests.nodes import RAY, Nodes
from tests.tiny import make_model


def name_of(process):
    command = " ".join(process.cmdline())
    found = re.match(r"ray::\w+", command) or re.search(
        r"\w+(?=\.py)|gcs_server|raylet|verbatim train|ray start", command
    )
    return f"{found[0] if found else process.name()} ({process.pid})"


def store_mb(nodes):
    command = [RAY, "memory", "--stats-only"]
    text = subprocess.run(command, env=nodes.environment, capture_output=True, text=True, check=True).stdout
    assert "Spilled" not in text, text
    return float(re.search(r"Plasma memory usage (\d+) MiB", text)[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("settings", nargs="*", default=["train.max_staleness=1"])
    options = parser.parse_args()
    with closing(Nodes()) as nodes:
        project, run = make_project(nodes.shared / "project", make_model(nodes.shared / "model")), nodes.shared / "run"
        head = nodes.start_head(cpus=2)
        # All weights, so that each step sends 0.3 MB through the store, and one that was kept would show.
        settings = [f"train.steps={options.steps}", "model.lora=null", "train.lr=1e-5", "run.checkpoint_every=50"]
        command = [sys.executable, "-m", "verbatim", "train", project, f"run.dir={run}", *settings, *options.settings]
        driver = subprocess.Popen(command, env=nodes.environment, cwd="/", stdout=subprocess.DEVNULL)
        sizes = defaultdict(lambda: defaultdict(list))  # by process, then by fifth of the run
        while driver.poll() is None:
            if 0 < (step := len(RunStore(run).archive_steps())) < options.steps:
                fifth = 5 * step // options.steps
                for process in [*nodes.family(head), *nodes.family(driver)]:
                    with suppress(psutil.Error):  # without shared pages, of which the store's are counted apart
                        memory = process.memory_info()
                        sizes[name_of(process)][fifth].append((memory.rss - memory.shared) / 1e6)
                sizes["the object store"][fifth].append(store_mb(nodes))
            time.sleep(15)
        assert driver.returncode == 0
    print("median MB in each fifth of the run")
    for name, fifths in sorted(sizes.items()):
        if len(fifths) == 5:
            print(f"{name:36}", *(f"{median(values):7.1f}" for values in fifths.values()))


if __name__ == "__main__":
    main()
