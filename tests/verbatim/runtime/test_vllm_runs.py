"""Whole trainings through Ray on vLLM. An engine takes long to start, so each run covers several things."""

import asyncio
from dataclasses import replace

import psutil
import pyarrow.parquet as pq
import pytest
from safetensors.torch import load_file

import verbatim
from common.store import RunStore
from common.tokenizer.frozen import FrozenTokenizer
from tests.actors.test_engines import GAP
from tests.hooks import after, in_each
from tests.tiny import TAGS
from tests.verbatim.runtime.test_supervisor import ADAPTER

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("ray_cluster")]

SMALL = ["rollout.engine=auto", "rollout.group_size=4", "train.steps=3", "guard.probe_every=1", "data.eval=null"]
SMALL += ["train.lr=2e-3"]  # at the project's own, the samples of a group soon stop differing


def kill_the_engine(actor):
    [engine] = [child for child in psutil.Process().children() if "EngineCore" in " ".join(child.cmdline())]
    engine.kill()


def hold_step_two_for_the_update(actor):
    """Step 2's group is paused after its first token. Only then does step 1's arrive, and so lead to an update."""
    engine, generate, loop = actor._engine, actor._engine.generate, actor._watch.get_loop()
    first_is_sampled, second_has_begun, sampled = asyncio.Event(), asyncio.Event(), []

    def watch(ids):
        loop.call_soon_threadsafe(second_has_begun.set)
        return False

    async def in_order(request):
        if request.step == 2:
            await first_is_sampled.wait()
            return await generate(replace(request, is_complete=watch))
        sampled.append(samples := await generate(request))
        if len(sampled) == 4:  # the last of its group
            first_is_sampled.set()
            await second_has_begun.wait()
            await engine.pause()
            engine.generate = generate
        return samples

    engine.generate = in_order


def assert_exact(result):
    """On the tokens that each step trained, and on a probe after its update. Returns the archive's rows."""
    assert [step["step"] for step in result.metrics] == [1, 2, 3]
    assert all(step["grad_norm"] > 0 for step in result.metrics)
    gaps = [step["sampling/sampling_logp_difference/max"] for step in result.metrics[:2]]  # the third may all lag
    gaps += [step["sampling/probe_logp_difference/max"] for step in result.metrics[1:]]  # the first may find no engine
    assert 0 < min(gaps) <= max(gaps) < GAP
    rows = pq.read_table(result.dir / "trajectories").to_pylist()
    assert max(token for row in rows for token in row["token_ids"]) < FrozenTokenizer.read(result.dir).id_count
    return rows


def test_lora_with_tags_and_spare_rows_over_several_turns_though_the_engine_is_killed(project, monkeypatch, capsys):
    after(monkeypatch, "train", {1: lambda supervisor: in_each(supervisor.rollouts, kill_the_engine)})
    turns = ["environment=world.py:Chaos", "episode.max_turns=3", "rollout.max_tokens=6", "train.groups_per_step=1"]
    result = verbatim.train(project, [*SMALL, *turns, f"model.tags={TAGS}"])
    shown = capsys.readouterr().out
    assert "1 x vllm" in shown
    assert shown.count("It is being replaced") == 1

    rows = assert_exact(result)
    assert result.metrics[-1]["sampling/sampling_logp_difference/max"] < GAP
    assert all(set(row["policy_versions"]) == {-1, row["step"] - 1} for row in rows)
    assert all(step["episodes/turns"] > 1 for step in result.metrics)
    before, last = (load_file(RunStore(result.dir).checkpoint(step) / ADAPTER) for step in (2, 3))
    [tag_rows] = [name for name in last if "trainable_tokens" in name]
    assert (last[tag_rows] - before[tag_rows]).abs().amax(1).min() > 0


def test_all_weights_with_an_update_in_mid_generation(project, monkeypatch, capsys):
    after(monkeypatch, "probe", {1: lambda supervisor: in_each(supervisor.rollouts, hold_step_two_for_the_update)})
    ahead = ["train.max_staleness=1", "train.groups_per_step=1", "rollout.max_tokens=24"]
    result = verbatim.train(project, [*SMALL, *ahead, "model.lora=null"])
    assert "1 x vllm" in capsys.readouterr().out

    second = [row for row in assert_exact(result) if row["step"] == 2]
    versions = [[version for version in row["policy_versions"] if version >= 0] for row in second]
    assert any(set(sample) == {0, 1} for sample in versions)
    assert all(sample == sorted(sample) for sample in versions)


@pytest.mark.slow
def test_reward_rises(project):
    result = verbatim.train(project, ["rollout.engine=vllm", "train.steps=16", "train.max_staleness=1"])
    assert result.evaluations[-1]["eval_reward"] > result.evaluations[0]["eval_reward"] + 0.1
    assert max(step["staleness/max"] for step in result.metrics) == 1
