"""Reward functions in real worker processes."""

import asyncio
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
from ray.exceptions import OutOfMemoryError

from actors.rewards import builtin
from actors.rewards.pool import RewardPool
from actors.rewards.retries import Limits
from actors.rewards.worker import Call, Score, TrainerState
from actors.rollout.groups import total_reward
from common.config import ScoringConfig
from common.errors import InputError
from common.user_code import UserCode, gather
from tests.tiny import ROOT

FILES = ROOT / "tests/user_files"


@pytest.fixture
def score(ray_cluster, tmp_path):
    def run(name, *groups, timeout=30, code=None, limits=None, **columns):
        async def main():
            rewards = {name: code or gather(f"{FILES / 'rewards.py'}:{name}", FILES)}
            config = ScoringConfig(workers=1, timeout_s=timeout)
            pool = RewardPool(rewards, list(columns), config, None, limits and {name: limits})
            await pool.start()
            calls = [Call(name, {"completions": group, **columns}, TrainerState(0, 1, 0)) for group in groups]
            return [outcome.scores for outcome in await asyncio.gather(*map(pool.score, calls))]

        return asyncio.run(main())

    return run


def test_an_exception_or_nan_costs_one_row_and_is_never_zero(score):
    [scores] = score("obedient", ["1", "raise", "nan", "none", "0"])
    assert [s.value for s in scores] == [1, None, None, None, 0]
    assert [bool(s.error) for s in scores] == [False, True, True, False, False]
    assert "ZeroDivisionError" in scores[1].error
    assert "rewards.py:" in scores[1].error
    [(_, loads)] = {tuple(s.extras["process"]) for s in scores if s.extras}
    assert loads == "1"


def test_a_reward_that_would_overflow_is_unscored(score):
    [scores] = score("obedient", ["1e200", "0", "-1e30", "1e12"])
    assert [s.value for s in scores] == [None, 0, None, 1e12]
    assert "1e+200" in scores[0].error


def scored_together(folder, names, columns, prepare=lambda pool: None):
    """By several rewards in one worker. Also returns the workers that were replaced."""

    async def main():
        rewards, replaced = {name: gather(f"{FILES / 'rewards.py'}:{name.strip()}", FILES) for name in names}, []
        await (pool := RewardPool(rewards, list(columns), ScoringConfig(workers=1), replaced)).start()
        prepare(pool)
        outcomes = await asyncio.gather(*(pool.score(Call(name, columns, TrainerState(0, 1, 0))) for name in names))
        return [outcome.scores for outcome in outcomes], replaced

    return asyncio.run(main())


@pytest.mark.usefixtures("ray_cluster")
def test_each_completion_and_each_reward_has_its_own_copy_of_a_row(tmp_path):
    columns = {"completions": ["a"] * 4, "steps": [[1, 2, 3, 4]] * 4}
    scores, _ = scored_together(tmp_path, ["popping", "popping_later", "popping_later "], columns)
    assert scores == [[Score(4)] * 4] * 3


@pytest.mark.usefixtures("ray_cluster")
def test_an_exit_or_an_interrupt_is_a_failed_call(tmp_path):
    columns = {"completions": ["exit", "interrupt", "cancel", "fine"]}
    outcomes, replaced = scored_together(tmp_path, ["leaving", "leaving_later", "leaving_from_a_task"], columns)
    for *failed, fine in outcomes:
        assert [s.error.partition(":")[0] for s in failed] == ["SystemExit", "KeyboardInterrupt", "CancelledError"]
        assert fine == Score(1)
    assert not replaced


@pytest.mark.usefixtures("ray_cluster")
def test_a_worker_that_the_memory_monitor_kills_is_replaced(tmp_path):
    """Filling the machine's memory is not safe, so the real worker's next call raises what Ray would."""

    async def killed(*_):
        raise OutOfMemoryError("the node is low on memory")

    def prepare(pool):
        pool._idle[0].score = SimpleNamespace(remote=killed)

    assert scored_together(tmp_path, ["zero"], {"completions": ["a", "b"]}, prepare) == ([[Score(0)] * 2], ["reward"])


def test_calls_keep_to_their_limit_and_the_wait_is_not_timed(score):
    scores = score("patient", *[["0.2"]] * 7, timeout=1, limits=Limits(max_concurrency=1))
    assert [s.value for [s] in scores] == [1] * 7
    assert all(first[1] <= second[0] for first, second in pairwise(sorted(s.extras["span"] for [s] in scores)))


def test_a_failed_call_is_tried_as_often_as_the_settings_say(score):
    [twice], [thrice] = score("flaky", ["2"], ["3"], limits=Limits(retries=2, backoff_s=0.01))
    assert twice == Score(3)
    assert "not yet" in thrice.error


def test_verls_compute_score_runs_unchanged(score):
    columns = {"data_source": ["gsm8k"] * 2, "reward_model": [{"ground_truth": "007"}] * 2}
    chats = [[{"role": "assistant", "content": text}] for text in ("007", "7")]
    columns["reward_model"][1] = '{"ground_truth": "007"}'  # as a CSV file has it
    [scores] = score("compute_score", chats, extra_info=[{"index": 3}, "{'index': 3}"], **columns)
    assert scores == [Score(value, extras={"from": "gsm8k", "index": 3}) for value in (1, 0)]
    code = replace(gather(f"{FILES / 'rewards.py'}:compute_later", FILES), options={"bonus": 0.5})
    assert score("later", ["007", "7"], code=code, **columns) == [[Score(1.5), Score(0.5)]]
    with pytest.raises(InputError, match="needs a ground_truth"):
        score("compute_score", chats)


def test_a_worker_that_hangs_or_dies_is_replaced(score):
    before, hung, died = score("obedient", ["1"], ["hang", "2"], ["die"], timeout=1)
    assert [s.value for s in before + hung + died] == [1, None, 2, None]
    assert (hung[0].error, died[0].error) == ("no answer within 1 s", "its process died")
    assert before[0].extras["process"] != hung[1].extras["process"]


def test_async_calls_overlap_in_one_worker_and_time_out_alone(score):
    first, second, slow = score("patient", ["0.3"], ["0.3"], ["1000", "0"], timeout=2)
    assert second[0].extras["span"][0] < first[0].extras["span"][1]
    assert [(s.value, s.error) for s in slow] == [(None, "no answer within 2 s"), (1, None)]


@pytest.mark.parametrize(
    ("name", "message"),
    [("scalar", "must return a list"), ("needs_solution", "argument 'solution'"), ("gone", "no function called gone")],
)
def test_a_function_that_breaks_the_contract_is_bad_input(score, name, message):
    with pytest.raises(InputError, match=message):
        score(name, ["a"])


@pytest.mark.parametrize("reference", ["{folder}/rewards.py:low_ids", "rewards:low_ids"])
def test_code_reaches_a_node_that_lacks_the_files(score, tmp_path, reference):
    folder = shutil.copytree(FILES, tmp_path / "elsewhere")
    code = gather(reference.format(folder=folder), folder)
    shutil.rmtree(folder)
    [[result]] = score("low_ids", ["a"], code=code, completion_ids=[[1, 9]], limit=[5])
    assert result.value == 0.5


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize(
    ("parameters", "are_copied"), [("environments", True), ("completions, **kwargs", True), ("completions", False)]
)
def test_environments_are_copied_only_for_a_users_reward_that_can_take_them(tmp_path, parameters, are_copied):
    (tmp_path / "mine.py").write_text(f"def own({parameters}): ...\ndef verls(solution_str, ground_truth, **_): ...\n")
    rewards = {name: gather(f"{tmp_path / 'mine.py'}:{name}", tmp_path) for name in ("own", "verls")}
    rewards["f1"] = UserCode(builtin.__name__, "f1", tmp_path, {}, {}, is_built_in=True)
    columns = ["answer", "ground_truth", "environments"]
    pool = RewardPool(rewards, columns, ScoringConfig(workers=1))
    asyncio.run(pool.start())
    assert pool.reads_environments is are_copied


def test_a_local_module_with_one_of_our_names_is_refused(tmp_path):
    (tmp_path / "common.py").touch()
    (tmp_path / "rewards.py").write_text("from common import helper")
    with pytest.raises(InputError, match="rename it"):
        gather(f"{tmp_path / 'rewards.py'}:f", tmp_path)


def test_weights_abstentions_and_failures():
    def total(a, b):
        return total_reward({"a": 2, "b": -1}, {"a": a, "b": b})

    assert total(Score(3), Score(1)) == 5
    assert total(Score(3), Score()) == 6
    assert total(Score(), Score()) is None
    assert total(Score(3), Score(error="failed")) is None


def test_the_gsm8k_reward():
    code = """
from rewards import correct
said = ["so 1,200.0\\n#### $1,200", "#### 12", "It is 1200.", "#### -1200", "no idea", "#### 1200 for 3 days"]
print(correct(completions=[[{"content": text}] for text in said], answer=["work\\n#### 1200"] * 6))
"""
    folder = FILES.parent.parent / "configs" / "gsm8k"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=folder) == b"[1.0, 0.0, 1.0, 0.0, 0.0, 1.0]\n"
