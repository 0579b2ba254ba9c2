"""Kills a run's processes and nodes at seeded moments, and checks that it ends as if nothing had happened.

Run it with no network: .ci/isolated .venv/bin/python -m tests.faults [--agents] [--s3]
"""

import argparse
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from common.config.loading import load_config
from common.files import copy_folder
from common.store import RunStore
from common.tokenizer.frozen import FrozenTokenizer
from common.trajectory import from_table
from common.urls import Url
from tests.conftest import make_project
from tests.nodes import Nodes
from tests.s3 import Link, S3Server
from tests.tiny import make_model, new_trainer

TITLES = {
    "rollout": "ray::RolloutActor",
    "reward": "ray::RewardWorker",
    "agent": "ray::AgentWorker",
    "tokenizer": "ray::TokenizerActor",
    "learner": "ray::LearnerActor",
    "engine": "VLLM::EngineCore",
}
VICTIMS = ("rollout", "reward", "tokenizer", "learner", "rollout", "driver", "node", "head")
MOMENTS = ("a step", "a save", "a weight update", "recovery")
# Each entry is one fault at each moment. A "node" is replaced at once; one that is "away", after three steps.
WITH_AGENTS = Counter(agent=14, reward=13, tokenizer=11, rollout=6, learner=2, away=1, node=1, driver=1, head=1)
QUICK = "agent", "reward", "tokenizer"  # to recover from
SPREAD = ["train.ranks=2", "rollout.actors=2", "train.max_staleness=1"]
AGENTS = ["agent=players.py:branching", "train.streaming=true", "rollout.group_size=4", "rollout.max_tokens=4"]
HANG_S, OUTAGE_S = 400, 60


class Trial:
    """A head that runs the driver alone, and nodes for the actors."""

    def __init__(self, nodes, seed, workers, settings):
        self.nodes, self.random, self.workers = nodes, random.Random(seed), workers
        self.model = make_model(nodes.shared / "model")
        self.project = make_project(nodes.shared / "project", self.model)
        self.run = self.place_run()
        # All weights, so that an update takes long enough to be hit.
        self.settings = [f"run.dir={self.run}", "model.lora=null", "train.lr=1e-4", "eval.every=7", *settings]
        self.settings += ["run.checkpoint_every=3", "run.max_restarts=5", "train.steps=100000"]
        # One node has room for the learner and one rollout actor.
        cpus = 100 // (load_config(self.project, self.settings).train.ranks + 1) / 100
        self.settings += [f"resources.learner.cpus={cpus}", f"resources.rollout.cpus={cpus}"]
        self.log, self.last_victim = nodes.shared / "log", None
        self.start_cluster()

    def place_run(self):
        return self.nodes.shared / "run"

    def start_cluster(self):
        self.nodes.start_head(cpus=0)
        for _ in range(self.workers):
            self.add_node()
        self.start_driver()

    def add_node(self):
        self.nodes.add(cpus=1)

    def start_driver(self, *overrides):
        with self.log.open("a") as log:
            command = [sys.executable, "-um", "verbatim", "train", self.project, *self.settings, *overrides]
            self.driver = subprocess.Popen(command, env=self.nodes.environment, cwd="/", stdout=log, stderr=log)

    def until(self, what, condition, pause=0.1):
        deadline = time.monotonic() + HANG_S
        while not (found := condition()):
            assert self.driver.poll() is None, f"the run ended with status {self.driver.returncode} before {what}"
            assert time.monotonic() < deadline, f"the run hung before {what}"
            time.sleep(pause)
        return found

    def until_shown(self, what, text, times=1, after=int):
        before = self.log.read_text().count(text)
        after()
        self.until(what, lambda: self.log.read_text().count(text) >= before + times)

    def make_progress(self):
        """Three more steps, as one or two may have been under way."""
        self.until_shown("its next steps", "/100000 ", 3)

    def processes(self, victim):
        found = []
        for process in (child for node in self.nodes.processes for child in psutil.Process(node.pid).children(True)):
            with suppress(psutil.Error):
                if " ".join(process.cmdline()).startswith(TITLES[victim]):
                    found.append(process)
        return sorted(found, key=lambda process: process.pid)

    def fault(self, victim, moment):
        if moment == "recovery":  # from the fault before
            time.sleep(self.random.uniform(0, 2) if self.last_victim in QUICK else self.random.uniform(1, 12))
        else:
            self.make_progress()
        choice, delay, self.last_victim = self.random.random(), self.random.random(), victim
        worker = [self.nodes.processes[1 + int(choice * self.workers)]]
        nodes = {"head": list(self.nodes.processes), "node": worker, "away": worker}.get(victim, [])
        while True:  # until one was hit, as a process may end while its moment is awaited
            if victim in TITLES:
                candidates = self.until(f"it had a {victim}", lambda: self.processes(victim))
                doomed = [candidates[int(choice * len(candidates))]]
            else:
                doomed = [psutil.Process(self.driver.pid)] * (victim in ("driver", "head"))
                doomed += [member for node in nodes[:1] for member in self.nodes.family(node)]
            self.until_moment(moment, delay)
            if sum(map(has_killed, doomed)):
                break

        # What KubeRay would do: a new pod for a lost worker, and a new cluster for a failed job.
        if victim in ("driver", "head"):
            self.driver.wait()
        for node in nodes:
            self.nodes.kill(node)
        if victim == "away":
            self.make_progress()
            self.until_shown("it took up the new node", "has joined; the run has 2 of 2", after=self.add_node)
        {"driver": self.start_driver, "head": self.start_cluster, "node": self.add_node}.get(victim, int)()

    def until_moment(self, moment, delay):
        signs = {
            "a save": (self.run, "checkpoints/.step-*/model*"),
            "a weight update": (self.nodes.base, "*/verbatim-rollout-*/tmp*"),
        }
        if moment in signs:
            folder, pattern = signs[moment]
            left = self.listed(folder, pattern)
            self.until(moment, lambda: self.listed(folder, pattern) - left, pause=0.001)
        elif moment == "a step":
            time.sleep(delay)

    def listed(self, folder, pattern):
        with suppress(OSError):  # a folder may go while it is read
            return set(folder.glob(pattern))
        return set()

    def finish(self):
        """SIGTERM must save every step that was logged. The run then ends by itself."""
        self.make_progress()
        self.driver.send_signal(signal.SIGTERM)
        assert self.driver.wait(HANG_S) == 143
        logged = len((self.run / "metrics.jsonl").read_bytes().splitlines())
        assert RunStore(self.run).checkpoint_steps()[-1] == logged
        self.start_driver(f"train.steps={logged + 2}")
        assert self.driver.wait(HANG_S) == 0
        return logged + 2

    def verify(self, steps):
        """The archive has each planned group once, and training on it once gives the run's last weights."""
        config, frozen = load_config(self.project, self.settings), FrozenTokenizer.read(self.run)
        metrics = [json.loads(line) for line in (self.run / "metrics.jsonl").read_text().splitlines()]
        assert RunStore(self.run).archive_steps() == [record["step"] for record in metrics] == list(range(1, steps + 1))
        assert len(RunStore(self.run).checkpoint_steps()) == len(list((self.run / "checkpoints").iterdir())) == 3
        trainer = new_trainer(config, frozen, "cpu", 512)
        start = torch.cat([weight.detach().flatten() for weight in trainer.policy.model.parameters()])
        for record in metrics:
            table = pq.read_table(RunStore(self.run).archive(record["step"]))
            planned = [f"{record['step']}-{slot}-0" for slot in range(config.train.groups_per_step)]
            episodes = table.filter(pc.equal(table["row_index"], 0))  # an agent's episode has a row for each branch
            assert Counter(episodes["group_id"].to_pylist()) == dict.fromkeys(planned, config.rollout.group_size)
            assert pc.mean(episodes["reward"]).as_py() == pytest.approx(record["reward"], abs=1e-9)
            trainer.step([from_table(table.filter(pc.equal(table["group_id"], name)), frozen) for name in planned])
        saved = load_file(RunStore(self.run).checkpoint(steps) / "model.safetensors")
        pairs = [
            (weight.detach().flatten(), saved[name].flatten())
            for name, weight in trainer.policy.model.named_parameters()
        ]
        replayed, found = map(torch.cat, zip(*pairs, strict=True))
        off = float((replayed - found).norm() / (found - start).norm())
        assert off < 0.1 / steps, f"the replay is off by {off:.1e} of the distance trained, more than rounding"
        return off


class TrialOnS3(Trial):
    """The run, its model and its data are in object storage, and the nodes have no folder in common."""

    def __init__(self, nodes, seed, workers, settings, server):
        os.environ.update(server.environment)
        self.link, self.bucket = Link(server.port), Url.parse(server.url)
        nodes.environment |= self.link.environment | {"XDG_CACHE_HOME": str(nodes.local / "cache")}
        settings = [f"model.name={self.bucket}/model", "run.lock_timeout_s=120", *settings]
        settings += [f"data.{name}={self.bucket}/{name}.jsonl" for name in ("train", "eval")]
        super().__init__(nodes, seed, workers, settings)

    def place_run(self):
        copy_folder(self.model, self.bucket / "model")
        for name in ("train.jsonl", "eval.jsonl"):
            (self.bucket / name).write_bytes(self.project.with_name(name).read_bytes())
        return self.bucket / "run"

    def add_node(self):
        self.nodes.add(cpus=1, shares=False)

    def fault(self, victim, moment):
        if victim != "store":
            super().fault(victim, moment)
        else:
            time.sleep(self.random.uniform(1, 12)) if moment == "recovery" else self.make_progress()
            self.until_moment(moment, self.random.random())
            self.link.go_down(OUTAGE_S, stalls=moment in ("a save", "recovery"))
            self.link.release()
            time.sleep(OUTAGE_S)
        self.link.release()

    def until_moment(self, moment, delay):
        if moment != "a save":
            return super().until_moment(moment, delay)
        self.link.catch(re.compile(rb"PUT /bucket/run/checkpoints/\S+\.safetensors"))
        return self.until("an upload", self.link.caught.is_set, pause=0.01)

    def verify(self, steps):
        copy_folder(self.run, self.nodes.shared / "run")
        self.run = self.nodes.shared / "run"
        return super().verify(steps)


def has_killed(process):
    with suppress(psutil.NoSuchProcess):
        is_alive = process.status() != psutil.STATUS_ZOMBIE
        process.kill()
        return is_alive
    return False


def play(seed, faults, workers, settings, keep=None, s3=False):
    """`faults` are pairs of a victim and a moment."""
    with closing(Nodes()) as nodes, ExitStack() as stack:
        server = s3 and stack.enter_context(closing(S3Server(nodes.base / "s3")))
        trial = TrialOnS3(nodes, seed, workers, settings, server) if s3 else Trial(nodes, seed, workers, settings)
        began = time.monotonic()
        try:
            for number, (victim, moment) in enumerate(faults, 1):
                trial.fault(victim, moment)
                print(f"{number}, at {time.monotonic() - began:.0f} s: {victim}, during {moment}", flush=True)
            steps = trial.finish()
            print(f"ended at {time.monotonic() - began:.0f} s, after {dict(Counter(victim for victim, _ in faults))}")
            print(f"{steps} steps, each group once; a replay of the archive is off by {trial.verify(steps):.1e}")
        except BaseException:
            print(trial.log.read_text()[-8000:])
            raise
        finally:
            trial.driver.kill()
            if keep:
                shutil.copytree(nodes.shared, keep)
        return trial.log.read_text()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--agents", action="store_true", help="with agents and streaming, and a mix of 200 faults")
    parser.add_argument("--s3", action="store_true", help="on SeaweedFS with no shared folder; the store is a victim")
    parser.add_argument("--kills", type=int, help="by default the whole mix, which has every victim at every moment")
    parser.add_argument("--keep", type=Path, help="a new folder for the run and its output")
    parser.add_argument("settings", nargs="*")
    options = parser.parse_args()
    victims, settings = (WITH_AGENTS.elements(), AGENTS) if options.agents else (VICTIMS, [])
    mix = [(victim, moment) for victim in [*victims, *["store"] * options.s3] for moment in MOMENTS]
    count = options.kills or len(mix)
    random.Random(options.seed).shuffle(faults := (mix * (count // len(mix) + 1))[: max(len(mix), count)])
    play(options.seed, faults[:count], 2, [*SPREAD, *settings, *options.settings], options.keep, options.s3)


if __name__ == "__main__":
    main()
