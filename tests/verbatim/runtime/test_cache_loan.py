"""The engine's cache goes to the learner while that computes. No test here frees a GPU's memory."""

import asyncio
from contextlib import closing
from dataclasses import replace

import pytest

import verbatim
from actors.engines import Request, create_engine
from common.hardware import Hardware
from tests.actors import test_engines
from tests.actors.test_engines import GAP, PROMPT, Pair
from tests.hooks import after, kill_rollouts
from tests.tiny import make_config
from verbatim.runtime.cache_loan import lends_cache
from verbatim.runtime.dispatch import Dispatcher
from verbatim.runtime.placement import Slot, Slots
from verbatim.runtime.supervisor import Supervisor


def slots_with(learners, rollouts):
    """Each number is an actor's share of GPUs."""
    sides = ([Slot({}, Hardware("cuda" if gpus else "cpu", None, gpus)) for gpus in s] for s in (learners, rollouts))
    return Slots(*sides, [], print)


@pytest.mark.parametrize(
    ("learners", "rollouts", "staleness", "lends"),
    [
        ([0.5], [0.5], 0, True),
        ([0.5], [0.5], 1, False),
        ([1], [0.5, 0.5], 0, False),
        ([1], [1], 0, False),
        ([0], [0], 0, False),
        ([], [0.5, 0.5], 0, False),
    ],
)
def test_the_cache_is_lent_only_in_a_synchronous_run_on_a_shared_gpu(learners, rollouts, staleness, lends):
    config = make_config("unused", train={"max_staleness": staleness})
    assert lends_cache(config, slots_with(learners, rollouts)) is lends


@pytest.mark.usefixtures("ray_cluster")
def test_the_learner_never_computes_while_an_engine_has_its_cache(project, monkeypatch):
    events, wait, read, spawn = [], Supervisor.wait, Dispatcher.read, Supervisor._spawn_rollout

    def noting(original, name=None):
        def patched(owner, first, *arguments, **options):
            events.append(name or first)
            return original(owner, first, *arguments, **options)

        return patched

    monkeypatch.setattr("verbatim.runtime.startup.lends_cache", lambda config, slots: True)
    monkeypatch.setattr(Supervisor, "wait", noting(wait))
    monkeypatch.setattr(Supervisor, "_spawn_rollout", noting(spawn, "an engine starts"))
    monkeypatch.setattr(Dispatcher, "read", noting(read, "sampling"))
    after(monkeypatch, "train", {2: kill_rollouts})
    result = verbatim.train(project, ["train.steps=3", "eval.every=1", "run.timeout_s=100"])
    assert len(result.metrics) == 3

    turns = {
        "releasing the cache": ("engines", "learner"),
        "releasing the learner's memory": ("learner", "nobody"),
        "restoring the cache": ("nobody", "engines"),
    }
    needs = dict.fromkeys(["an engine starts", "a probe", "sampling", "evaluation"], "engines")
    needs |= dict.fromkeys(
        ["storing the starting weights", "a weight update", "the probe of rollout actor 0"], "learner"
    )
    needs |= {f"step {step}": "learner" for step in (1, 2, 3)}
    holder = "engines"
    for event in events:
        before, then = turns.get(event, (needs.get(event, holder), holder))
        assert before == holder, (event, events)
        holder = then
    assert set(events) >= needs.keys()
    assert events.count("an engine starts") == 2


@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_an_engine_takes_weights_without_its_cache_and_goes_on_exactly(
    model_folder, frozen, tmp_path, monkeypatch, engine
):
    for name, value in {"NO_USAGE_STATS": "1", "HOST_IP": "127.0.0.1", "WORKER_MULTIPROC_METHOD": "spawn"}.items():
        monkeypatch.setenv(f"VLLM_{name}", value)
    monkeypatch.setattr(test_engines, "create_engine", lambda given: create_engine(replace(given, lends_cache=True)))
    with closing(Pair(engine, model_folder(), frozen, tmp_path)) as pair:
        assert pair.gap() < GAP  # which leaves the prompt in the prefix cache
        pair.learn()

        async def lend_and_update():
            await pair.engine.release_cache()
            early = asyncio.create_task(pair.engine.generate(Request(PROMPT, (1,), 2, 0.5)))
            await asyncio.sleep(0.1)
            await pair.engine.load(pair.export(), 1)
            assert not (await asyncio.wait([early], timeout=1))[0]
            await pair.engine.restore_cache()
            return await early

        [sample] = pair.runner.run(lend_and_update())
        assert set(sample.versions) == {1}
        assert pair.gap() < GAP
