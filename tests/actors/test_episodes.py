"""Episodes of several turns, with real tool and reward workers."""

import asyncio
import json
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest

import verbatim
from actors.engines import EngineSettings, Sample, create_engine
from actors.rewards.pool import RewardPool
from actors.rewards.worker import TrainerState
from actors.rollout.episodes import ToolLoop
from actors.rollout.groups import GroupRunner
from actors.rollout.tasks import GroupTask
from actors.tools.pool import Session, ToolPool
from actors.tools.worker import Toolkit
from common.chat.parsing import Parser
from common.chat.prefixes import TOOL
from common.config import EpisodeConfig
from common.config.loading import load_config
from common.errors import InputError
from common.groups import GroupId
from common.hardware import Hardware
from common.tokenizer.drift import Drift
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import from_table, to_table
from common.user_code import gather
from learner.model.packing import WeightedEpisode, pack
from tests.tiny import CHATML, FORGETFUL, ROOT, WITH_TOOLS, freeze, new_trainer, write_rows
from verbatim.inputs import read_inputs
from verbatim.monitoring.metrics import summarise

pytestmark = pytest.mark.usefixtures("ray_cluster")

TOOLS = "tools=[world.py:add, world.py:obey, world.py:nap]"


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Scripted:
    """Says each episode's lines in turn. The first requests come in the order of the episodes."""

    def __init__(self, tokenizer, scripts):
        self.tokenizer, self.unstarted, self.going = tokenizer, [list(script) for script in scripts], []
        self.requests = []

    async def generate(self, request):
        self.requests.append(request)
        heard = self.tokenizer.decode(request.prompt_ids)
        matches = [entry for entry in self.going if heard.startswith(entry[0]) or "Anew" in heard]
        if matches:
            self.going.remove(matches[0])
        script = matches[0][1] if matches else self.unstarted.pop(0)
        sample = Sample()
        for token in self.tokenizer.encode(script.pop(0) + "<|im_end|>"):
            if not sample.finish_reason:
                sample.append(token, -1.0, request, self.tokenizer.stop_ids)
                sample.versions.append(0)
        if script:
            self.going.append((heard + self.tokenizer.decode(sample.token_ids), script))
        return [sample]


class Recorded:
    def __init__(self, engine):
        self.engine, self.given = engine, Counter()

    async def generate(self, request):
        samples = await self.engine.generate(request)
        for ids in (sample.token_ids for sample in samples):
            self.given.update(((*request.prompt_ids, *ids[:index]), token) for index, token in enumerate(ids))
        return samples


@pytest.fixture
def play(project, tmp_path):
    def run(scripts, *overrides, template=WITH_TOOLS, max_tokens=200, length=512, **sampling):
        """With a number in place of scripts, so many episodes are sampled from the model."""
        (tmp_path / "template.jinja").write_text(template)
        write_rows(tmp_path / "train.jsonl", [{"prompt": "hi", "start": 5, "limit": 1}])
        config = load_config(project, ["model.chat_template=template.jinja", "data.eval=null", *overrides])
        inputs, tokenizer = read_inputs(config, tmp_path, "train"), Tokenizer(freeze(config.model))

        async def main():
            tools = ToolPool(inputs.tasks[""].toolkit, config.episode)
            rewards = RewardPool(inputs.tasks[""].rewards, ["limit", "environments"], config.scoring)
            await asyncio.gather(tools.start(), *[rewards.start() for _ in config.rewards[:1]])
            if isinstance(scripts, int):
                settings = EngineSettings(config.model, config.rollout, Hardware(), 270, tokenizer.stop_ids, length)
                engine, count = Recorded(create_engine(settings)), scripts
            else:
                engine, count = Scripted(tokenizer, scripts), len(scripts)
            loop = ToolLoop(config.episode, Parser(tokenizer), tools, rewards.reads_environments)
            row = replace(inputs.train[0], tools=[TOOL] * (template == WITH_TOOLS))
            task = GroupTask(
                GroupId(1, 0), row, tuple(range(count)), max_tokens, 1, TrainerState(0, 1, 0), wants_answers=True
            )
            task = replace(task, **sampling)
            group, report = await GroupRunner(inputs.tasks[""], tokenizer, engine, length, rewards, loop).run(task)
            return SimpleNamespace(config=config, tokenizer=tokenizer, engine=engine, group=group, report=report)

        return asyncio.run(main())

    return run


def replies(played):
    return [[m["content"] for m in answer.earlier if m["role"] != "assistant"] for answer in played.report.answers]


def test_results_and_failures_go_back_to_the_model_and_are_counted(play):
    scripts = [
        [call("add", a=1, b=2) + call("nap", seconds=0), "3"],
        [call("obey", order="raise"), call("add", a=1), call("subtract"), "<tool_call>{oops", "sorry"],
        [call("obey", order="hang"), call("nap", seconds=99), call("add", a=2, b=2), "4"],
        [call("obey", order="say " + "x" * 50), "long"],
    ]
    played = play(scripts, TOOLS, "episode={timeout_s: 1, max_reply_tokens: 45}", length=2000)
    good, bad, slow, [long] = replies(played)
    assert good == ["3", "awake"]
    for reply, cause in zip(bad, ["division by zero", "missing 1", "no tool called", "cannot be read"], strict=True):
        assert cause in reply
    assert slow == [*["{'error': 'no answer within 1 s'}"] * 2, "4"]
    assert long.startswith("x" * 45 + "\n[cut")
    metrics = summarise([played.report], None)
    assert (metrics["tools/call_frequency"], metrics["tools/failure_frequency"]) == (10 / 4, 6 / 10)

    [row] = played.group.episodes[0].sequences
    end = row.token_ids.tolist().index(266, row.loss_mask.argmax())
    assert played.tokenizer.decode(row.token_ids[end : end + 3]) == "<|im_end|>\n<|im_start|>"
    assert row.loss_mask[end : end + 3].tolist() == [1, 0, 0]


def test_a_slow_tool_holds_up_only_its_own_episode(play, tmp_path):
    # The first can finish only after the second has had three more turns.
    other = [call("add", a=1, b=1), call("nap", seconds=0), call("obey", order=f"touch {tmp_path / 'go'}"), "done"]
    played = play([[call("obey", order=f"await {tmp_path / 'go'}"), "done"], other], TOOLS, length=2000)
    assert replies(played) == [[str(tmp_path / "go")], ["2", "awake", "None"]]


def test_a_tool_that_kills_its_process_is_an_error_and_the_next_call_works(play):
    script = [call("obey", order="die"), call("obey", order="overflow"), call("add", a=1, b=1), "2"]
    [[lost, unprintable, result]] = replies(play([script], TOOLS, length=2000))
    assert ("was lost" in lost, "4300 digits" in unprintable, result) == (True, True, "2")


def test_a_tool_that_spins_is_stopped_and_one_that_cannot_be_ends_with_its_process(tmp_path):
    async def main():
        toolkit = Toolkit([gather(f"{ROOT}/tests/user_files/world.py:obey", ROOT)])
        await (pool := ToolPool(toolkit, EpisodeConfig(timeout_s=1), replaced := [])).start()

        async def episode(*orders, session=None):
            own = session or Session(pool)
            answers = [await own.ask("call", "obey", {"order": order}) for order in orders]
            if not session:
                await own.close(False)
            return [answer["content"] if isinstance(answer, dict) else answer.message for answer in answers]

        pid, *failures = await episode("pid", f"spin {tmp_path / 'busy'}", "interrupt")
        assert failures == ["no answer within 1 s", "KeyboardInterrupt()"]
        (tmp_path / "busy").unlink()
        assert (await episode("pid"), replaced, (tmp_path / "busy").exists()) == ([pid], [], False)

        await episode("pid", session=(bystander := Session(pool)))
        await episode("hang")
        assert (await episode("pid") != [pid], replaced) == (True, ["tool"])
        assert await episode("pid", session=bystander) == [pid]
        process = psutil.Process(int(pid))
        await bystander.close(False)
        process.wait(30)

    asyncio.run(main())


def test_episodes_are_spread_over_the_tool_workers_and_each_stays_in_one(play):
    script = [call("obey", order="pid"), call("obey", order="pid"), "done"]
    played = play(
        [[call("nap", seconds=seconds), *script] for seconds in (0.1, 0.2)], TOOLS, "episode.workers=2", length=2000
    )
    [[_, first, first_again], [_, second, second_again]] = replies(played)
    assert first == first_again != second == second_again


def test_an_episode_is_cut_if_any_of_its_turns_was(play):
    settings = "environment=world.py:Patient", "rewards=[]", "train.mask_truncated=true"
    played = play([["a long answer", "a"]], *settings, max_tokens=3)
    assert [(episode.finish_reason, episode.trainable) for episode in played.group.episodes] == [("length", False)]
    assert (played.report.tool_use.turns, played.report.truncated) == (2, [True])


def test_limits_on_turns_and_tokens(play):
    scripts = [[call("add", a=1, b=1)] * 9, [call("obey", order="say " + "x" * 100)] * 9]
    played = play(scripts, TOOLS, "episode.max_turns=2", "train.mask_truncated=true", length=250, top_p=0.9, top_k=5)
    assert [episode.finish_reason for episode in played.group.episodes] == ["max_turns", "length"]
    assert all(len(e.sequences[0].token_ids) <= 250 and e.sequences[0].loss_mask[-1] for e in played.group.episodes)
    assert [episode.trainable for episode in played.group.episodes] == [True, False]
    metrics, (whole, cut) = summarise([played.report], None), played.report.lengths
    assert (metrics["completions/clipped_ratio"], metrics["completions/mean_terminated_length"]) == (0.5, whole)
    assert whole != cut
    requests = played.engine.requests
    assert len({request.seeds for request in requests}) == len(requests) > 2
    assert {(request.top_p, request.top_k) for request in requests} == {(0.9, 5)}


def test_an_environment_as_in_trl(play):
    scripts = [[call("increment", by=2), call("increment", by=3), "done"], ["done"]]
    played = play(scripts, "environment=world.py:Counter", "rewards=[world.py:from_environment]")
    assert sorted(replies(played)) == [[], ["7", "10"]]
    assert sorted(episode.reward for episode in played.group.episodes) == [55, 110]
    assert summarise([played.report], 110)["frac_reward_max"] == 0.5
    assert "hi Start at 5.<|im_end|>" in played.tokenizer.decode(played.group.episodes[0].sequences[0].token_ids)


def test_a_reset_that_leaves_no_room_is_unscored_whatever_the_environment_pays(play):
    played = play([["done"]], "environment=world.py:Counter", "rewards=[]", length=30)
    [episode], [(_, error)] = played.group.episodes, played.report.errors
    assert (episode.reward, episode.finish_reason) == (None, "stop")
    assert "leaves no room for an answer" in error


def test_user_turns_rewards_compaction_and_failures(play):
    scripts = [["right", "wrong", "right", "forget", "right", "done"], ["oops"], ["nan"]]
    played = play(scripts, "environment=world.py:Quiz", "rewards=[]", template=CHATML)
    *failed, whole = sorted(played.group.episodes, key=lambda episode: len(episode.sequences))
    assert (whole.reward, len(whole.sequences), [episode.reward for episode in failed]) == (3, 2, [None, None])
    assert played.tokenizer.decode(whole.sequences[1].token_ids).startswith("<|im_start|>user\nAnew<|im_end|>")
    errors = " ".join(error for _, error in played.report.errors)
    assert "KeyError: 'oops' (" in errors
    assert "not a finite number" in errors


@pytest.mark.parametrize("history", ["buffer", "template"])
def test_the_learners_context_for_each_token_is_what_the_engine_was_given(play, history):
    rewriting = FORGETFUL.replace("split('</think>')[-1]", "lower()")
    overrides = ["environment=world.py:Chaos", "rewards=[]", f"episode.history={history}", "rollout.stop=[e, é]"]
    played = play(48, *overrides, template=rewriting, max_tokens=12, length=170)
    frozen = played.tokenizer.frozen
    group = from_table(to_table(played.group, frozen.fingerprint), frozen)
    trained = Counter()
    for batch in pack([[WeightedEpisode(episode, 1) for episode in group.episodes]], 600):
        ids, contexts = batch.input_ids[0].tolist(), []  # what each place attends to, from the segments alone
        whole = {None: []}
        for number, segment in enumerate(batch.segments):
            before, own = whole[segment.parent], ids[len(contexts) :][: segment.length]
            contexts += [before + own[: index + 1] for index in range(segment.length)]
            whole[number] = contexts[-1]
        trained.update((tuple(contexts[s]), t) for s, t in zip(batch.sources, batch.targets.tolist(), strict=True))
    assert trained == played.engine.given
    assert new_trainer(played.config, frozen, "cpu", 170).probe([group], "it").max < 1e-3

    # The hard cases did occur.
    sampled = [answer.token_ids for answer in played.report.answers]
    assert any("\ufffd" in played.tokenizer.decode(ids) for ids in sampled)
    assert Drift.of(played.tokenizer, sampled).changed_completions > 24
    assert {episode.finish_reason for episode in group.episodes} >= {"stop", "length"}
    use = played.report.tool_use
    assert 48 < use.sequences < use.turns
    assert (use.sequences > 0.7 * use.turns) == (history == "template")


def test_a_whole_run_with_an_environment_learns_and_resumes(project):
    overrides = ["environment=world.py:Chaos", "rewards=[]", "episode.max_turns=3", "train.steps=10"]
    result = verbatim.train(project, overrides)
    before, after = (evaluation["eval_rewards/environment/mean"] for evaluation in result.evaluations)
    assert after > before + 0.2
    assert all(step["episodes/turns"] > 1 and 0 < step["drift/tokens"] < 1 for step in result.metrics[:3])
    rows = pq.read_table(result.dir / "trajectories").to_pylist()
    assert max(row["row_index"] for row in rows) > 0
    assert result.metrics[-1]["num_tokens"] == sum(len(row["token_ids"]) for row in rows)
    assert np.sum([step["sampled_tokens"] for step in result.metrics]) == sum(sum(row["loss_mask"]) for row in rows)
    assert verbatim.train(result.dir / "config.yaml") == result


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["tools=[world.py:undocumented]"], "tool undocumented: .*type hints"),
        ([TOOLS, "data.chat=false"], r"train\.jsonl:1: .*data\.chat"),
        (["environment={quiz: world.py:Quiz}"], '"environment" is None, and must be quiz'),
        (["environment=world.py:Counter"], "Counter.reset is given prompt, limit, but missing .*'start'"),
        (["tools=[add]"], "names nothing"),
    ],
)
def test_mistakes_are_named_before_the_model_loads(project, overrides, message):
    with pytest.raises(InputError, match=message):
        verbatim.train(project, overrides)
