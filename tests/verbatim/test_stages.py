"""SFT, GRPO, merge, eval and check as whole commands, on the shared Ray cluster."""

import asyncio
import io
import json
import shutil
from contextlib import redirect_stdout
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

import verbatim
from actors.rewards.pool import RewardPool
from actors.rewards.worker import TrainerState
from actors.rollout.groups import GroupRunner
from actors.rollout.tasks import GroupTask
from common.config.loading import load_config
from common.errors import InputError, RunError
from common.groups import GroupId
from common.store import RunStore
from common.tokenizer.frozen import FrozenTokenizer
from common.tokenizer.tokenizer import Tokenizer
from tests.actors.test_episodes import Scripted
from tests.conftest import make_project
from tests.elsewhere import greedy
from tests.tiny import ANSWER, CHATML, ROOT, TAGS, freeze, make_model, make_tokenizer, write_rows
from verbatim.commands.eval.figures import interval, pass_at
from verbatim.inputs import read_inputs

pytestmark = pytest.mark.usefixtures("ray_cluster")

RECIPES = ROOT / "configs" / "tags"
SFT = [
    f"model.tags=[{', '.join(TAGS)}, <asked>]",
    "rewards=[]",
    "train.steps=30",
    "run.checkpoint_every=28",
    "train.lr=0.01",
]


def printed(function, *arguments, **options):
    with redirect_stdout(io.StringIO()) as output:
        return function(*arguments, **options), output.getvalue()


@pytest.fixture(scope="module")
def taught(ray_cluster, tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("stages")
    config = make_project(folder, model_folder(spare=0))
    for name in ("train", "eval"):
        rows = [{"prompt": f"<asked>hello {name} {i}", "completion": ANSWER, "answer": "abc"} for i in range(6)]
        write_rows(folder / f"{name}.jsonl", rows)
    sft, output = printed(verbatim.sft, config, [*SFT, f"run.dir={folder / 'sft'}"])
    form = {"function": "tag_format", "options": {"tags": TAGS}}
    rewards = json.dumps([form, {"function": "f1", "options": {"inside": "<hypothesis>"}}])
    grpo = [f"model.name={sft.dir}", "model.lora={}", f"rewards={rewards}", "rollout.max_tokens=16", "train.lr=1e-3"]
    return SimpleNamespace(folder=folder, config=config, sft=sft, output=output, grpo=grpo)


def test_sft_teaches_the_tags_and_says_how_well(taught):
    before, after = taught.sft.evaluations
    assert after["eval_loss"] < before["eval_loss"] / 4
    assert all(before[f"eval_tags/{tag}/probability"] < 0.5 < after[f"eval_tags/{tag}/probability"] for tag in TAGS)
    assert "<asked>        in no answer" in taught.output
    assert "warning" not in taught.output
    rows = pq.read_table(taught.sft.dir / "trajectories").to_pylist()
    assert taught.sft.metrics[-1]["num_tokens"] == sum(len(row["token_ids"]) for row in rows)
    assert verbatim.audit(taught.sft.dir, data=taught.folder / "eval.jsonl").verdict == "pass"


def test_sft_resumes_to_the_same_weights_and_is_no_grpo_run(taught, tmp_path):
    run = shutil.copytree(taught.sft.dir, tmp_path / "run")
    shutil.rmtree(RunStore(run).checkpoint(30))
    resumed, name = verbatim.sft(taught.config, [*SFT, f"run.dir={run}"]), "adapter_model.safetensors"
    assert (resumed.checkpoint / name).read_bytes() == (taught.sft.checkpoint / name).read_bytes()
    with pytest.raises(InputError, match="command: was 'sft', is now 'train'"):
        verbatim.train(taught.config, [f"run.dir={run}"])


def test_the_wrong_command_and_a_missing_stage_are_named(taught):
    with pytest.raises(InputError, match="For GRPO use `verbatim train`"):
        verbatim.sft(taught.config, taught.grpo)
    with pytest.raises(InputError, match="there is no folder runs/sfft"):
        verbatim.train(taught.config, [*taught.grpo, "model.name=runs/sfft"])
    with pytest.raises(InputError, match="did you mean <hypothesis>"):
        verbatim.train(taught.config, [*taught.grpo, "rewards=[{function: f1, options: {inside: <hypotesis>}}]"])


def test_sft_warns_when_a_tag_is_still_unlikely(taught, tmp_path, capsys):
    verbatim.sft(taught.config, [*SFT, "train.steps=1", "data.eval=null", f"run.dir={tmp_path}"])
    assert f"warning: {', '.join(TAGS)}: below 0.5" in capsys.readouterr().out


def test_one_tokenizer_goes_through_grpo_merge_and_eval(taught, model_folder):
    grpo = verbatim.train(taught.config, [*taught.grpo, "train.kl_coef=0.01", "rollout.temperature=1.5"])
    first = grpo.metrics[0]
    assert first["kl"] == pytest.approx(0, abs=1e-9)
    assert first["tags/<mod>/rate"] > 0.3
    assert first["rewards/f1/mean"] > 0
    merged = verbatim.merge(grpo.dir, taught.folder / "merged").dir
    assert len({FrozenTokenizer.read(folder) for folder in (taught.sft.dir, grpo.dir, grpo.checkpoint, merged)}) == 1
    tokenizer = AutoTokenizer.from_pretrained(merged)
    ids = greedy(AutoModelForCausalLM.from_pretrained(merged), tokenizer, "<asked>hello eval 0")
    assert tokenizer.decode(ids, skip_special_tokens=True) == ANSWER

    models = f"eval.models=[{model_folder(spare=0)}, {grpo.dir}, {merged}]"
    result, output = printed(verbatim.evaluate, taught.config, [*taught.grpo, models, "train=null", "eval.samples=4"])
    base, adapter, whole = result.models
    rows = [json.loads(line) for line in (result.dir / "rows.jsonl").read_text().splitlines()]
    assert len(rows) == 3 * 6 * 4
    assert [row["completion_ids"] for row in rows[24:48]] == [row["completion_ids"] for row in rows[48:]]
    assert whole["reward"] == pytest.approx(sum(row["reward"] for row in rows[48:]) / 24)
    assert whole["pass@1"] == pytest.approx(sum(row["reward"] == 2 for row in rows[48:]) / 24)
    assert (base["well_formed"], base["tags/<mod>/rate"], sum(base["format_errors"].values())) == (0, 0, 24)
    assert (
        0 < adapter["gain_over_first_interval"][0] <= adapter["gain_over_first"] == adapter["reward"] - base["reward"]
    )
    assert json.loads((result.dir / "summary.json").read_text())["models"] == result.models
    assert "cut off at the token limit" in output
    with pytest.raises(InputError, match=r"(?s)model\.name: was 'adapter .*model\.name=.*start"):
        verbatim.train(taught.config, [*taught.grpo, f"model.name={RunStore(taught.sft.dir).checkpoint(28)}"])


def test_grpo_trains_inherited_tags_slowly_and_sft_fast(taught, tmp_path):
    def rate(kind, *settings):
        config = load_config(taught.config, [*settings, f"run.dir={tmp_path}"], kind)
        return read_inputs(config, taught.folder, kind).config.train.tag_lr

    assert rate("train", *taught.grpo) == 1e-4
    assert rate("train", *taught.grpo, "train.tag_lr=0.5") == 0.5
    assert rate("train", "model.tags=[<new>]") is None
    assert rate("sft", *taught.grpo, "rewards=[]") is None


def test_pass_at_k_and_the_interval():
    assert [pass_at(k, 4, 1) for k in (1, 2, 4)] == [0.25, 0.5, 1]
    assert interval([0, 1] * 200) == pytest.approx([0.5 - 1.96 * 0.025, 0.5 + 1.96 * 0.025], abs=0.005)
    assert interval([1]) is None


def test_check_tries_the_rewards_shows_the_mask_and_writes_nothing(taught, tmp_path, capsys):
    verbatim.check(taught.config, [*taught.grpo, f"run.dir={tmp_path / 'run'}", "resources.learner.gpus=1"])
    output = capsys.readouterr().out
    assert "mask 1   268:'<hypothesis>'" in output
    assert "rewards    tag_format" in output
    assert "needs a larger cluster" in output
    verbatim.check(taught.config, [*SFT, f"run.dir={tmp_path / 'run'}"], prompts=0)
    assert "271:'</mod>' 266:'<|im_end|>'\n" in capsys.readouterr().out.replace("\n  mask 1  ", "")
    assert not list(tmp_path.iterdir())


def test_an_always_zero_reward_stops_the_run_with_the_diagnosis(project):
    with pytest.raises(RunError, match="learned nothing in 10 step") as caught:
        verbatim.train(project, ["rewards=[rewards.py:zero]", "model.tags=[<a>]", "train.steps=50", "data.eval=null"])
    for part in ("Likeliest cause: ", "were cut off", "no reward failed", "have <a> (ID 270)", "reward 0: ", "  IDs "):
        assert part in str(caught.value)
    assert RunStore(project.parent / "run").archive_steps() == list(range(1, 11))


@pytest.mark.parametrize(
    ("name", "architecture", "traits", "text"),
    [
        ("qwen3-4b", "qwen3", {"tie_word_embeddings": True}, {}),
        pytest.param("llama-3.2-3b", "llama", {"spare": 0}, {"bos": True}, marks=pytest.mark.slow),
        pytest.param("phi-4-mini", "longrope", {"tie_word_embeddings": True}, {}, marks=pytest.mark.slow),
        ("minitron-4b", "nemotron", {"spare": 0}, {"bos": True, "template": None}),
    ],
)
@pytest.mark.cluster
def test_each_recipe_runs_on_a_small_model_of_its_architecture(tmp_path, name, architecture, traits, text):
    base = make_model(tmp_path / "base", architecture, make_tokenizer(**{"template": CHATML} | text), **traits)
    short = ["train.steps=2", "train.groups_per_step=2", "eval.max_rows=2", "metrics.port=null", "scoring.workers=1"]
    sft = verbatim.sft(RECIPES / f"{name}.sft.yaml", [*short, f"model.name={base}", f"run.dir={tmp_path / 'sft'}"])
    assert sft.evaluations[1]["eval_loss"] < sft.evaluations[0]["eval_loss"]
    assert sft.evaluations[1]["rows"] == 2
    # Two steps teach a random model no form, so the recipe's rewards are all 0, and one more must give the signal.
    (tmp_path / "first.py").write_text("def first_id(completion_ids):\n    return [ids[0] for ids in completion_ids]\n")
    recipe = RECIPES / f"{name}.grpo.yaml"
    rewards = json.dumps([*yaml.safe_load(recipe.read_text())["rewards"], f"{tmp_path / 'first.py'}:first_id"])
    overrides = [f"model.name={sft.dir}", f"run.dir={tmp_path / 'grpo'}", f"rewards={rewards}", "guard.probe_every=1"]
    grpo = verbatim.train(recipe, [*short, *overrides])
    assert [(step["frac_unscored"], step["grad_norm"] > 0) for step in grpo.metrics] == [(0, True)] * 2
    assert max(step["sampling/probe_logp_difference/max"] for step in grpo.metrics) < 1e-3
    assert len(FrozenTokenizer.read(verbatim.merge(grpo.dir, tmp_path / "merged").dir).tags) == 6


@pytest.mark.parametrize(
    "name",
    [
        "qwen3-4b",
        "smollm2-135m",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("llama-3.2-3b", "phi-4-mini", "minitron-4b")),
    ],
)
def test_each_recipes_rewards_pay_for_what_its_sft_teaches(model_folder, tmp_path, name):
    """The first row asks for a lighter CdTe, has tried V for Cd, and answers with Al."""
    tags = json.dumps(yaml.safe_load((RECIPES / f"{name}.sft.yaml").read_text())["model"]["tags"])
    config = load_config(RECIPES / f"{name}.grpo.yaml", [f"model.name={model_folder()}", f"model.tags={tags}"])
    config = config.changed(scoring={"workers": 1})
    inputs, tokenizer = read_inputs(config, RECIPES, "train"), Tokenizer(freeze(config.model))
    good = json.loads((RECIPES / "train.jsonl").read_text().splitlines()[0])["completion"]
    answers = [good, good.replace('"Al"', '"Au"'), good.replace('"Al"', '"V"'), f"So: {good}", good + " " * 200]

    async def play():
        rewards = RewardPool(inputs.tasks[""].rewards, inputs.tasks[""].columns, config.scoring)
        await rewards.start()
        engine = Scripted(tokenizer, [[answer] for answer in answers])
        task = GroupTask(GroupId(1, 0), inputs.train[0], tuple(range(len(answers))), 200, 1, TrainerState(0, 1, 0))
        return await GroupRunner(inputs.tasks[""], tokenizer, engine, 512, rewards).run(task)

    _, report = asyncio.run(play())
    assert report.reward_values["tag_format"] == [1, 1, 1, 0, 0]
    lighter, heavier, tried, *_ = report.reward_values["element_proxy"]
    assert 1 > lighter > 0.5 > heavier > tried == 0
