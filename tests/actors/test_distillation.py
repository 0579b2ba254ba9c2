import asyncio
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import ray
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import verbatim
from actors.engines import EngineSettings, Sample, create_engine
from actors.rollout.recorder import Recorder
from actors.rollout.tasks import TeacherPool
from actors.teacher.scorer import TeacherScorer
from common.chat.prompts import prompt_ids
from common.config.loading import load_config
from common.data.examples import Example
from common.errors import FingerprintError, InputError, RunError
from common.groups import GroupId
from common.hardware import Hardware
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import Episode, Group, from_table, to_sequences, to_table
from learner.objectives.tokens import Totals
from tests import tiny
from tests.hooks import after
from tests.tiny import assistant, freeze, gradient, make_config, make_row, new_trainer, own_logprobs, user
from tests.verbatim.test_identity import require_same_run, write_marker
from verbatim.inputs import read_inputs
from verbatim.monitoring.console import Console
from verbatim.monitoring.signal_guard import SignalGuard
from verbatim.runtime.placement import bundles

ROW = Example(0, "row", [user("hello")], {})
ANSWERS = ["hello abc 你好<|im_end|>", "abd你...he<|im_end|>"]


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """A teacher with another tokenizer and another template."""
    return tiny.make_model(tmp_path_factory.mktemp("teacher"), "gpt2", tiny.make_sentencepiece(), seed=1, spare=3)


class School:
    """A learner, and a scorer whose teacher is an engine in this process."""

    def __init__(self, student, teacher, room=256, **sections):
        sections["train"] = {"gradient_checkpointing": False} | sections.get("train", {})
        self.config = config = make_config(student, teacher={"name": str(teacher)}, **sections)
        self.student, self.teacher = (Tokenizer(freeze(model)) for model in (config.model, config.teacher.model))
        self.trainer = new_trainer(config, self.student.frozen, "cpu", 256)
        count, self.asked = self.teacher.frozen.id_count, []
        rollout = config.teacher.rollout.model_copy(update={"engine": "torch"})
        engine = create_engine(
            EngineSettings(config.teacher.model, rollout, Hardware(), count, (), 256, 0, config.distill.top_k_needed)
        )
        actor = SimpleNamespace(
            score=SimpleNamespace(remote=lambda rows, _: self.asked.extend(rows) or engine.score(rows))
        )
        self.scorer = TeacherScorer(self.student, self.teacher, TeacherPool([actor], room, config.distill.top_k_needed))

    def play(self, *texts):
        """An episode of these turns, as a faithful sampler would have it."""
        config, tokenizer, unsaid = self.config, self.student, list(texts)

        async def sample(context, *_):
            row = make_row(context, ids := tokenizer.encode(unsaid.pop(0)))
            logprobs = own_logprobs(
                self.trainer.policy.model, row, tokenizer.frozen.id_count, config.rollout.temperature
            )
            return Sample(ids, logprobs.tolist(), [0] * len(ids))

        recorder = Recorder(ROW, tokenizer, prompt_ids(tokenizer, ROW), sample, config.episode.history, 256)
        for _ in texts:
            recorder.reply(assistant(tokenizer.text(asyncio.run(recorder.generate()).ids)), [user("abc</s>")])
        return recorder

    def group(self, plays, rewards=(None, None)):
        self.distance = asyncio.run(self.scorer.score(plays))
        episodes = tuple(Episode(to_sequences(p.turns), reward) for p, reward in zip(plays, rewards, strict=False))
        self.table = to_table(
            Group(GroupId(1, 0), 0, episodes), *(t.frozen.fingerprint for t in (self.student, self.teacher))
        )
        return from_table(self.table, self.student.frozen, self.teacher.frozen)

    def backward(self, group):
        tokens = sum(episode.sampled_tokens for episode in group.episodes)
        metrics = self.trainer.backward([group], Totals(tokens, len(group.episodes), 16)).metrics
        return metrics, gradient(self.trainer.policy.model)


def logits_of(model, ids, count):
    before = model.config._attn_implementation
    model.set_attn_implementation("eager")
    logits = model(input_ids=torch.tensor([list(ids)])).logits[..., :count]
    model.set_attn_implementation(before)
    return logits


def test_only_the_teacher_sees_its_context(model_folder, tmp_path):
    settings = {
        "model": {"name": str(model_folder())},
        "teacher": {"context": "It is {answer}."},
        "data": {"train": [{"prompt": ROW.prompt, "answer": "abc"}]},
        "train": {"steps": 1, "lr": 1},
        "run": {"dir": tmp_path},
    }
    inputs = read_inputs(load_config(settings, kind="distill"), tmp_path, "distill")
    assert inputs.config.teacher.name == inputs.config.model.name
    school = School(model_folder(), model_folder())
    played = replace(school.play(ANSWERS[0]), example=inputs.train[0])
    group = school.group([played])
    [asked], [trained] = school.asked, group.episodes[0].sequences
    hint = school.teacher.encode("<|im_start|>system\nIt is abc.<|im_end|>\n")
    assert [*asked.prompt, *asked.sampled] == [*hint, *trained.token_ids]
    assert school.backward(group)[0]["distill/abs_advantage"] > 1e-3
    with pytest.raises(InputError, match=r"row 1: teacher.context needs 'solution'"):
        read_inputs(load_config(settings, ["teacher.context='{solution}'"], "distill"), tmp_path, "distill")


@pytest.mark.parametrize("loss", ["reverse_kl", "uld"])
@pytest.mark.parametrize(("temperature", "history"), [(1, "buffer"), (0.5, "template")])
def test_a_teacher_equal_to_the_student_gives_no_advantage(model_folder, loss, temperature, history):
    sections = {"rollout": {"temperature": temperature}, "episode": {"history": history}, "distill": {"loss": loss}}
    school = School(model_folder(), model_folder(), **sections)
    plays = [school.play(*ANSWERS), school.play("ab", "c<|end|>")]
    metrics, found = school.backward(school.group(plays))
    assert [(*row.prompt, *row.sampled) for row in school.asked] == [
        tuple(row.token_ids) for played in plays for row in to_sequences(played.turns)
    ]
    assert school.distance.masked == 0
    assert metrics["distill/abs_advantage"] < 1e-5
    assert abs(metrics["loss"]) < 1e-5
    assert found.norm() < 1e-4 or loss == "uld"  # the slope of an absolute value is not small near 0


@pytest.mark.parametrize("budget", [1, 1000])
def test_the_gradient_is_that_of_each_chunks_advantage_at_temperature_one(model_folder, other, budget):
    school = School(model_folder(), other, rollout={"temperature": 0.5}, train={"micro_batch_tokens": budget})
    group = school.group([school.play(answer) for answer in ANSWERS])
    _, found = school.backward(group)
    model, teacher, tokenizer = school.trainer.policy.model, AutoModelForCausalLM.from_pretrained(other), school.teacher
    prompt = tokenizer.transformers.apply_chat_template(ROW.prompt, add_generation_prompt=True)["input_ids"]
    for [row] in (episode.sequences for episode in group.episodes):
        pairs = verbatim.align(school.student.transformers, row.token_ids[row.loss_mask == 1], tokenizer.transformers)
        theirs = own_logprobs(teacher, make_row(prompt, pairs.teacher_ids), tokenizer.frozen.id_count)
        plain, sampled = (own_logprobs(model, row, 270, temperature) for temperature in (1, 0.5))
        assert pairs.masked == 0 and any(s1 - s0 > 1 for (s0, s1), _ in pairs.chunks)
        terms = [
            (theirs[t0:t1].sum() - plain[s0:s1].sum()).item() * sampled[s0:s1].sum()
            for (s0, s1), (t0, t1) in pairs.chunks
        ]
        (-sum(terms) / school.distance.tokens).backward()
    torch.testing.assert_close(found, gradient(model), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(("ratio_mask", "trains"), [(None, True), ([0.5, 2], False)])
def test_the_ratio_mask_holds_for_the_teachers_loss(model_folder, other, ratio_mask, trains):
    school = School(model_folder(), other, train={"ratio_mask": ratio_mask})
    [turn] = (played := school.play(ANSWERS[0])).turns
    turn.columns["logprobs"][:] -= 1
    turn.columns["policy_versions"][:], school.trainer.version = 0, 1  # the guard leaves stale tokens alone
    _, found = school.backward(school.group([played]))
    assert found.any() == trains


@pytest.mark.parametrize("lora", [{"rank": 4}, None], ids=["lora", "all-weights"])
def test_uld_on_the_whole_vocabulary_equals_trls(model_folder, other, lora):
    from trl.experimental.gold.gold_trainer import ULDLoss

    school = School(model_folder(), other, model={"lora": lora}, distill={"loss": "uld", "top_k": 300})
    group = school.group([school.play(answer) for answer in ANSWERS])
    metrics, found = school.backward(group)

    settings = {f"uld_{name}": 1.0 for name in ("distillation_weight", "student_temperature", "teacher_temperature")}
    settings |= {"uld_crossentropy_weight": 0, "uld_skip_student_eos": False, "uld_skip_teacher_eos": False}
    uld = ULDLoss(SimpleNamespace(**settings, use_extended_uld=True, uld_token_merge_strategy="bayesian"))
    models = school.trainer.policy.model, AutoModelForCausalLM.from_pretrained(other)
    expected = 0
    for [row], asked in zip((episode.sequences for episode in group.episodes), school.asked, strict=True):
        sampled = row.token_ids[row.loss_mask == 1].tolist()
        pairs = verbatim.align(school.student.transformers, sampled, school.teacher.transformers)
        sides = []
        for model, tokenizer, ids, pieces in zip(
            models,
            (school.student, school.teacher),
            (row.token_ids.tolist(), [*asked.prompt, *asked.sampled]),
            (pairs.student_pieces, pairs.teacher_pieces),
            strict=True,
        ):
            start, ends = len(ids) - len(pieces), np.cumsum([len(piece) or 1 for piece in pieces]).tolist()
            labels, offsets = [-100] * start + ids[start:], [(0, end) for end in [0] * start + ends]
            sides.append(
                [logits_of(model, ids, tokenizer.frozen.id_count), *map(torch.tensor, ([labels], [ids], [offsets]))]
            )
        expected += uld(*(part for pair in zip(*sides, strict=True) for part in pair)) / 2
    expected.backward()
    assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-4)
    torch.testing.assert_close(found, gradient(models[0]), atol=1e-5, rtol=1e-3)


def test_uld_on_the_top_k_is_a_lower_bound(model_folder, other):
    schools = [School(model_folder(), other, distill={"loss": "uld", "top_k": k}) for k in (2, 50, 300)]
    losses = [school.backward(school.group([school.play(ANSWERS[0])]))[0]["loss"] for school in schools]
    assert 0 < losses[0] <= losses[1] + 1e-6 <= losses[2] + 2e-6


def test_rewards_and_the_teacher_add_up(model_folder, other, make_trainer):
    school = School(model_folder(), other, distill={"weight": 0.25})
    mixed, taught = (school.group([school.play(a) for a in ANSWERS], rewards) for rewards in ([0, 1], [None] * 2))
    grpo = make_trainer()
    grpo.backward(
        [from_table(to_table(mixed, grpo.tokenizer.fingerprint, "any"), grpo.tokenizer)],
        Totals(school.distance.tokens, 2, 16),
    )
    torch.testing.assert_close(school.backward(mixed)[1], school.backward(taught)[1] + gradient(grpo.policy.model))
    unweighted = School(model_folder(), other)
    torch.testing.assert_close(school.backward(taught)[1] * 4, unweighted.backward(taught)[1])


def test_each_turn_is_retold_in_the_teachers_template(model_folder, other):
    school = School(model_folder(), other)
    group = school.group([school.play(*ANSWERS)])
    [asked], [row] = school.asked, group.episodes[0].sequences
    ids = [*asked.prompt, *asked.sampled]
    assert school.teacher.decode(ids) == "<s> [hello] hello abc 你好</s> [abc</s>] abd你...he</s>"
    assert ids.count(school.teacher.stop_ids[0]) == 2
    assert ((row.columns["teacher_chunks"] > 0) == row.loss_mask).all()


def test_own_tags_and_what_exceeds_the_teachers_room_are_masked(model_folder, other):
    school = School(model_folder(), other, model={"tags": ["<mod>"]})
    [row] = school.group([school.play("d<mod>d")]).episodes[0].sequences
    assert row.columns["teacher_chunks"][-3:].tolist() == [1, 0, 1]
    assert school.teacher.decode(school.asked[0].sampled) == "d<mod>d"
    short = School(model_folder(), other, room=len(school.asked[0].prompt) + 2)
    short.group([short.play("d.d.d.")])
    assert (short.distance.tokens, short.distance.masked) == (6, 5)
    none = School(model_folder(), other, room=1)
    assert none.trainer.step([none.group([none.play("d")])]).skipped == "the teacher could score no token"


def test_another_teachers_scores_and_broken_ones_are_refused(model_folder, other):
    school = School(model_folder(), other)
    group, student, teacher = school.group([school.play("abd")]), school.student.frozen, school.teacher.frozen
    with pytest.raises(FingerprintError, match="a batch's teacher"):
        from_table(school.table, student, student)
    with pytest.raises(RunError, match="lacks the teacher's scores"):
        from_table(school.table.drop_columns("teacher_logprobs"), student, teacher)
    [row] = group.episodes[0].sequences
    on_the_prompt = replace(row, columns=row.columns | {"teacher_chunks": np.ones_like(row.token_ids)})
    table = to_table(replace(group, episodes=(Episode((on_the_prompt,)),)), student.fingerprint, teacher.fingerprint)
    with pytest.raises(RunError, match="not a run of sampled tokens"):
        from_table(table, student, teacher)


@pytest.mark.parametrize(
    ("command", "overrides", "message"),
    [
        ("distill", [], "`verbatim distill` needs one"),
        ("train", ["teacher.name=t"], "run `verbatim distill`"),
        ("distill", ["teacher.name=t", "rewards=[]", "train.max_refills=1"], "has no rewards"),
        ("distill", ["teacher.name=./gone"], "teacher.name: there is no folder"),
    ],
)
def test_a_config_for_another_command_is_refused(project, command, overrides, message):
    with pytest.raises(InputError, match=message):
        load_config(project, overrides, command)


def test_rewards_do_not_hide_a_teacher_that_scores_nothing(project, other):
    config = load_config(project, [f"teacher.name={other}"], "distill")
    guard = SignalGuard(read_inputs(config, project.parent, "distill"), Console())
    guard.after_step(
        {"step": 1, "skipped": None, "grad_norm": 1, "reward_variance_within_groups": 1, "distill/frac_masked": 1}
    )
    with pytest.raises(RunError, match="the teacher could score no token"):
        guard.at_end()


def test_a_resume_knows_a_teacher_by_its_weights(project, tmp_path):
    folders = [tiny.make_model(tmp_path / name / "final", seed=seed) for name, seed in {"a": 0, "b": 0, "c": 1}.items()]
    first, same, another = (load_config(project, [f"teacher.name={folder}"], "distill") for folder in folders)
    write_marker(first, "distill")
    require_same_run(same, "distill")
    with pytest.raises(InputError, match=r"teacher\.name: was"):
        require_same_run(another, "distill")


@pytest.mark.parametrize(("gpus", "shares"), [(1, [0.33] * 3), (2, [0.5, 0.5, 1]), (3, [1, 1, 1])])
def test_the_teacher_is_the_first_to_get_a_whole_gpu(project, gpus, shares):
    sides = bundles(load_config(project, ["teacher.name=t"], "distill"), "distill", 8, gpus)
    assert [bundle["GPU"] for [bundle] in sides] == shares


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.cluster
def test_a_run_of_several_turns_nears_its_teacher_though_that_dies(project, other, monkeypatch, capsys):
    after(monkeypatch, "train", {3: lambda supervisor: ray.kill(supervisor.teachers["teacher 0"])})
    settings = [f"teacher={{name: {other}, engine: torch}}", "rewards=[]", "environment=world.py:Chaos"]
    result = verbatim.distill(project, [*settings, "episode.max_turns=2", "train.steps=12", "train.lr=5e-3"])
    assert "the teacher was lost" in capsys.readouterr().out
    assert [step["step"] for step in result.metrics] == list(range(1, 13))
    first, last = (evaluation["eval_distill/reverse_kl_per_byte"] for evaluation in result.evaluations)
    assert last < first - 2 * result.evaluations[0]["eval_distill/reverse_kl_per_byte_error"]

    step, table = result.metrics[0], pq.read_table(result.dir / "trajectories" / "step-000001.parquet")
    assert step["episodes/turns"] > 1
    chunks, mask = (np.concatenate(table[name].to_numpy()) for name in ("teacher_chunks", "loss_mask"))
    assert 0 < step["distill/frac_masked"] == (chunks[mask == 1] == 0).mean() < 1
    stored = verbatim.load_tokenizer(result.dir / "teacher")
    assert stored.get_vocab() == AutoTokenizer.from_pretrained(other).get_vocab()
    assert json.loads((result.dir / "run.json").read_text())["identity"]["command"] == "distill"
    with pytest.raises(InputError, match=r"distill\.loss: was"):
        verbatim.distill(result.dir / "config.yaml", ["distill.loss=uld"])


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
def test_a_run_with_its_own_start_as_the_teacher_on_vllm(project, model_folder):
    model = model_folder(spare=0)
    settings = [f"model.name={model}", f"teacher={{name: {model}, engine: vllm}}", "distill.loss=uld", "data.eval=null"]
    first, _, third = verbatim.distill(project, [*settings, "train.steps=3"]).metrics
    assert first["distill/abs_advantage"] < 1e-4 < third["distill/abs_advantage"]  # the reward moves it away
