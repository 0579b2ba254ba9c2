"""Users' agents in real workers, and whole runs that train them."""

import asyncio
import json
import sys
from collections import Counter
from types import SimpleNamespace
from urllib.error import HTTPError

import psutil
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

import verbatim
from actors.agents.rollout import AgentRollout
from actors.agents.worker import AgentWorker
from actors.engines import Sample
from actors.rewards.pool import RewardPool
from actors.rewards.worker import TrainerState
from actors.rollout.groups import GroupRunner
from actors.rollout.tasks import GroupTask
from actors.tools.pool import WorkerPool
from common.chat.parsing import Parser
from common.config.loading import load_config
from common.errors import InputError
from common.groups import GroupId
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import from_table, to_table
from tests.actors.test_engines import GAP
from tests.hooks import after, in_each
from tests.tiny import ROOT, make_model, make_tokenizer, write_rows
from tests.user_files import clients, players
from verbatim.inputs import read_inputs
from verbatim.monitoring.console import Console

pytestmark = pytest.mark.usefixtures("ray_cluster")

FUNCTION, COMMAND = "agent=players.py:obedient", f"agent={{command: [{sys.executable}, players.py]}}"
CALL = '<call>f {"a":1.50}</call>'


class Lines:
    """Each episode says its own line in every turn. It answers only once `together` of them have asked."""

    def __init__(self, tokenizer, lines, together):
        self.tokenizer, self.lines, self.together, self.asked = tokenizer, lines, together, 0
        self.all_here = asyncio.Event()

    async def generate(self, request):
        self.asked += 1
        if self.asked == self.together:
            self.all_here.set()
        await self.all_here.wait()
        sample = Sample()
        for token in self.tokenizer.encode(self.lines[request.episode] + "<|im_end|>")[: request.max_tokens]:
            sample.append(token, -1.0, request, self.tokenizer.stop_ids)
            sample.versions.append(0)
        return [sample]


@pytest.fixture
def play(project, frozen):
    def run(lines, *overrides, together=1, then=None, **row):
        write_rows(project.with_name("train.jsonl"), [{"prompt": "hi", "limit": 1} | row])
        config = load_config(project, ["data.eval=null", "rewards=[]", *overrides])
        inputs, tokenizer = read_inputs(config, project.parent, "train"), Tokenizer(frozen)
        settings, replaced = inputs.tasks[""], []

        async def main():
            workers = WorkerPool(config.episode, AgentWorker, "agent", [settings.agent], replaced)
            rewards = RewardPool(settings.rewards, ["limit", "results"], config.scoring)
            await asyncio.gather(workers.start(), *[rewards.start() for _ in config.rewards[:1]])
            rollout = await AgentRollout.serving(settings, Parser(tokenizer), workers)
            runner = GroupRunner(settings, tokenizer, Lines(tokenizer, lines, together), 512, rewards, rollout)
            task = GroupTask(GroupId(1, 0), inputs.train[0], tuple(range(len(lines))), 300, 1, TrainerState(0, 1, 0))
            group, report = await runner.run(task)
            if then:
                await asyncio.to_thread(then, group)
            await rollout.endpoint.close()
            from_table(to_table(group, frozen.fingerprint), frozen)  # as the learner checks it
            return SimpleNamespace(episodes=group.episodes, report=report, replaced=replaced)

        return asyncio.run(main())

    return run


def have_ended(*files):
    def check(_):
        pids = [int(file.read_text()) for file in files]
        children = [process for process in psutil.process_iter() if process.pid in pids]
        assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, timeout=20)[1])

    return check


@pytest.mark.parametrize("agent", [FUNCTION, COMMAND])
def test_an_agent_that_crashes_or_hangs_costs_only_its_episode(play, agent, tmp_path, capsys):
    files = tmp_path / "crashed", tmp_path / "hung"
    lines = ["give 0.25", "raise", f"raise+child {files[0]}", "exit", f"sleep+child {files[1]}", "pester", "give nan"]
    played = play([*lines, "give 2"], agent, "episode.timeout_s=5", then=have_ended(*files))
    assert played.report.rewards == [0.25, *[None] * 6, 2]
    assert [episode.trainable for episode in played.episodes] == [True, *[False] * 6, True]
    assert sum("episode.timeout_s" in cause for _, cause in played.report.errors) == 2
    assert "no such room" in played.episodes[1].extras["agent_error"]
    console = Console()
    for _ in range(2):
        console.reward_errors([played.report])
    shown = capsys.readouterr().out
    assert shown.count("LookupError: no such room") == 1
    assert ("time.sleep(600)" if agent == FUNCTION else "starting") in shown
    assert played.replaced == (["tool"] if agent == FUNCTION else [])


def test_the_children_of_a_worker_that_dies_end_with_it(play, tmp_path):
    played = play([f"die+child {tmp_path / 'pid'}"], FUNCTION, then=have_ended(tmp_path / "pid"))
    assert played.report.errors == [("agent", "the process of the agent died, or was blocked")]


def test_rewards_get_what_an_agent_returns_also_after_a_limit_and_its_key_is_dead(play):
    def use_the_key(group):
        url, key = group.episodes[1].extras["result"]
        assert url.startswith("http://127.0.0.1:")
        with pytest.raises(HTTPError, match="401"):
            players.ask(url, key, [players.user("hi")])

    settings = FUNCTION, "rewards=[players.py:noted]", "episode.max_turns=3"
    played = play(["notes abc", "key", "give 2", "loop", "array -3"], *settings, then=use_the_key)
    assert played.report.rewards == [0.5, 0.5, 2.5, -2.5, -2.5]
    assert "400" in played.episodes[3].extras["agent_error"]
    assert [played.episodes[index].extras["result"] for index in (0, 2, 3)] == ["abc", 2, None]
    assert (played.episodes[3].finish_reason, len(played.episodes[3].sequences)) == ("max_turns", 3)


def test_a_number_from_a_command_beside_other_rewards_may_be_its_answer(play):
    played = play(["give 750"], COMMAND, "rewards=[players.py:noted]")
    assert (played.report.rewards, played.episodes[0].extras) == ([0.5], {"result": "a line of its log\n750.0"})
    assert "set agent.reward" in dict(played.report.tool_use.notices)["reward"]


def test_an_agent_that_never_calls_the_model_is_unscored(play):
    played = play(["a", "b"], FUNCTION, skip=True)
    assert played.report.errors == [("agent", "it ended without an answer from the model")] * 2


def test_a_result_that_is_no_number_is_told_if_nothing_reads_it(play):
    assert "result is a Notes" in dict(play(["notes 1"], FUNCTION).report.tool_use.notices)["result"]


@pytest.mark.cluster
def test_a_run_whose_agent_always_fails_says_so_and_exports_nothing(project):
    with pytest.raises(verbatim.RunError, match="the agent failed in every episode"):
        verbatim.train(
            project, [FUNCTION, "rewards=[]", "data.eval=null", "train.steps=2", "data.columns={skip: limit}"]
        )
    with pytest.raises(InputError, match="left out 48 that ended with a failure of the agent"):
        verbatim.export(project.with_name("run"), project.with_name("out.jsonl"), keep=["endings"])


@pytest.mark.cluster
def test_one_actor_holds_512_episodes_at_once(play):
    played = play(["0"] * 512, "agent=players.py:waiting", together=512)
    assert (played.report.rewards, played.replaced) == ([1] * 512, [])


@pytest.mark.cluster
def test_an_async_agent_that_hangs_is_cancelled_and_its_worker_kept(play):
    played = play(["0", "600"], "agent=players.py:waiting", "episode.timeout_s=10")
    assert (played.report.rewards, played.replaced) == ([1, None], [])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["agent=players.py:unfit"], "missing a required argument: 'url'"),
        (["agent={command: [no-such-program]}"], "there is no program 'no-such-program'"),
        (["agent=players.py"], "name a function as file.py:name, or a program"),
        ([FUNCTION, "tools=[world.py:add]"], "runs its own tools"),
        ([FUNCTION, "rewards=[{function: f1, name: agent}]"], "the agent's own reward"),
    ],
)
def test_a_mistake_is_named_before_any_episode(play, overrides, message):
    with pytest.raises(InputError, match=message):
        play(["a"], *overrides)


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """A model that has learned to call the tool in a spelling of its own, and then to answer at random."""
    tokenizer = make_tokenizer(template=(ROOT / "configs/lookup/template.jinja").read_text())
    folder = make_model(tmp_path_factory.mktemp("caller"), tokenizer=tokenizer)
    tools = [{"type": "function", "function": clients.ABOUT | {"parameters": clients.SCHEMA}}]
    turns = [players.user("go"), {"role": "assistant", "content": CALL}, {"role": "tool", "content": "3"}]
    start = tokenizer.encode(tokenizer.apply_chat_template(turns, tools, tokenize=False, add_generation_prompt=True))
    letters = tokenizer.convert_tokens_to_ids(["a", "b", "ab"])
    ids = torch.tensor([[*start, first, second, tokenizer.eos_token_id] for first in letters for second in letters])
    model = AutoModelForCausalLM.from_pretrained(folder)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, betas=(0.9, 0.9))
    for _ in range(120):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    return folder


def train_clients(project, model, rows, *overrides):
    def share_of_a(results, completions, **_):
        assert results == [completion[-1]["content"] for completion in completions]
        return [result.count("a") + len(result) / 10 for result in results]

    settings = yaml.safe_load(project.read_text()) | {"data": {"train": rows}, "rewards": [share_of_a]}
    settings |= {"agent": f"{project.parent}/clients.py:agent", "episode": {"max_tokens": 256, "timeout_s": 200}}
    sizes = ["rollout.max_tokens=32", "rollout.group_size=4", f"train.groups_per_step={len(rows)}", "train.lr=1e-4"]
    result = verbatim.train(settings, [f"model.name={model}", *sizes, *overrides])
    for step in result.metrics:
        assert (step["episodes/rows"], step["episodes/frac_spliced"], step["grad_norm"] > 0) == (1, 1, True)
        assert step["sampling/sampling_logp_difference/max"] < 1e-4
    return pq.read_table(result.dir / "trajectories").to_pylist()


@pytest.mark.cluster
def test_each_real_client_trains_with_tools_streamed_and_not(project, caller):
    rows = [{"prompt": "go", "client": name, "stream": stream} for name in clients.CLIENTS for stream in (False, True)]
    trained = train_clients(project, caller, rows, "train.steps=2")
    called = [row for row in trained if json.loads(row["messages"])["completion"][0]["content"] == CALL]
    scored = Counter(row["prompt_id"] for row in called if row["reward"] is not None and row["advantage"])
    assert len(scored) == len(rows)


@pytest.mark.vllm
def test_a_real_client_trains_on_vllm(project, caller, capsys):
    rows = [{"prompt": "go", "client": "openai_chat", "stream": True}]
    trained = train_clients(project, caller, rows, "train.steps=1", "rollout.engine=vllm")
    assert "1 x vllm" in capsys.readouterr().out
    assert any(json.loads(row["messages"])["completion"][0]["content"] == CALL for row in trained)


def die_in_the_next_turn(actor):
    import os

    async def die(request):
        if request.episode:
            os._exit(1)
        return await generate(request)

    generate, actor._engine.generate = actor._engine.generate, die


BRANCHING = ["agent=players.py:branching", "rewards=[]", "rollout.group_size=4", "train.groups_per_step=2"]


@pytest.mark.cluster
def test_a_run_that_branches_outlives_a_killed_actor_and_resumes_ahead_of_the_learner(project, monkeypatch, capsys):
    after(monkeypatch, "train", {1: lambda supervisor: in_each(supervisor.rollouts, die_in_the_next_turn)})
    verbatim.train(project, [*BRANCHING, "train.steps=2"])
    shown = capsys.readouterr().out
    assert shown.count("the agent asks for temperature 0.1") == shown.count("It is being replaced") == 1
    result = verbatim.train(
        project,
        [
            *BRANCHING,
            "train.steps=4",
            "train.max_staleness=1",
            "agent={function: players.py:branching, max_concurrency: 3}",
        ],
    )
    assert [step["step"] for step in result.metrics] == [1, 2, 3, 4]
    assert all(step["sampling/sampling_logp_difference/max"] < GAP for step in result.metrics[:3])
    for step in result.metrics:
        assert (step["episodes/turns"], step["episodes/rows"], step["episodes/frac_spliced"]) == (3, 2, 0.5)
        assert (step["frac_unscored"], step["reward"]) == (0, step["rewards/agent/mean"])
    assert result.evaluations[-1]["eval_episodes/frac_spliced"] == 0.5
    [model] = verbatim.evaluate(project, [*BRANCHING, f"eval.models=[{result.dir}]"]).models
    assert 0 < model["reward"] < 1
    with pytest.raises(InputError, match=r"agent\.function: was 'players\.py:branching'"):
        verbatim.train(project, [*BRANCHING, FUNCTION, "train.steps=5"])


@pytest.mark.cluster
def test_check_names_each_break(project, capsys):
    verbatim.check(project, BRANCHING, prompts=1)
    shown = capsys.readouterr().out
    assert "4 of 8 later turns were spliced onto the sampled IDs (50%); an episode has 2 row(s)" in shown
    assert "4 time(s): message 1 (user) came back with a change in its content" in shown


@pytest.mark.cluster
def test_a_teacher_that_equals_the_student_agrees_with_it_on_every_branch(project, model_folder):
    def agent(example, base_url, api_key):
        messages = [players.user("hi")]
        messages.append(players.ask(base_url, api_key, messages))
        players.ask(base_url, api_key, [players.user("aside")])
        for reply in "ab":
            players.ask(base_url, api_key, [*messages, players.user(reply)])

    settings = yaml.safe_load(project.read_text()) | {"data": {"train": [{"prompt": "hi"}]}, "rewards": []}
    settings |= {"agent": agent, "teacher": {"name": str(model_folder()), "engine": "torch"}}
    small = ["train.steps=1", "train.groups_per_step=2", "rollout.group_size=1", "rollout.max_tokens=4"]
    [step] = verbatim.distill(settings, small).metrics
    assert (step["episodes/rows"], step["distill/frac_masked"] < 0.5) == (3, True)
    assert abs(step["distill/reverse_kl_per_byte"]) < 1e-4
