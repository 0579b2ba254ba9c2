"""How fast the learner takes groups in from many rollout actors whose engines cost nothing. See docs/benchmarks.md."""

import argparse
import tempfile
import time
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import ray

from benchmarks.learner_step import SAMPLES, learner_config, random_groups
from benchmarks.measuring import describe_machine, freeze, spread
from common.groups import GroupId
from common.hardware import Hardware
from common.model.source import Source
from common.store import RunStore
from common.trajectory import from_table, to_table
from learner.actor import LearnerActor
from learner.guard import lags
from learner.model.packing import pack
from learner.objectives.advantages import with_advantages
from learner.objectives.policy_gradient import totals_of
from learner.settings import LearnerSettings
from tests.tiny import make_model
from verbatim.runtime import cluster

ACTORS, GROUPS_EACH, PROMPT_TOKENS, NEW_TOKENS = 16, 32, 512, 1536
TOKENS = SAMPLES * (PROMPT_TOKENS + NEW_TOKENS)


@ray.remote(num_cpus=0)
class Simulated:
    """Delivers as a rollout actor does: it builds each table, puts it, and waits for the learner's answer."""

    def __init__(self, tokenizer):
        self._fingerprint = tokenizer.fingerprint
        [self._group] = random_groups(1, tokenizer.id_count, 0, PROMPT_TOKENS, NEW_TOKENS)

    def deliver(self, learner, ids):
        tables = (to_table(replace(self._group, id=group), self._fingerprint) for group in ids)
        ray.get([learner.push.remote(ray.put(table)) for table in tables])


def rate(work, groups):
    started = time.perf_counter()
    work()
    return groups * TOKENS / (time.perf_counter() - started) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    describe_machine("ray", "pyarrow")
    count = ACTORS * GROUPS_EACH
    with tempfile.TemporaryDirectory() as folder, cluster.connected():
        model = {"name": str(make_model(folder))}
        config = learner_config(model, groups_per_step=count, max_staleness=repeats, micro_batch_tokens=16384)
        tokenizer, learner = freeze(config.model), LearnerActor.remote(Hardware(), 0, RunStore(config.run.dir))
        settings = LearnerSettings.of(config, "train", Source.of(config.model), 64)
        ray.get(learner.start.remote(settings, 0, None, tokenizer))
        actors = [Simulated.remote(tokenizer) for _ in range(ACTORS)]

        def deliver(step):
            shares = ([GroupId(step, slot) for slot in range(index, count, ACTORS)] for index in range(ACTORS))
            ray.get([actor.deliver.remote(learner, ids) for actor, ids in zip(actors, shares, strict=True)])

        rates = [rate(lambda step=step: deliver(step), count) for step in range(1, repeats + 2)][1:]
        print(f"intake: {spread(rates, '.2f')} million tokens a second")

        # What else the first rank does with every token, on the training thread.
        tables = [
            to_table(g, tokenizer.fingerprint)
            for g in random_groups(count, tokenizer.id_count, 0, PROMPT_TOKENS, NEW_TOKENS)
        ]
        groups = [from_table(table, tokenizer) for table in tables]

        def plan():
            lags(groups, 0, 0)
            totals_of(groups, settings)
            pack(with_advantages(groups, config.train), config.train.micro_batch_tokens, 64)

        def archive():
            pq.write_table(pa.concat_tables(tables), f"{folder}/step.parquet", compression="zstd")

        for work in (plan, archive):
            print(f"{work.__name__}: {spread([rate(work, count) for _ in range(repeats)])} million tokens a second")


if __name__ == "__main__":
    main()
