"""What becomes of a script's config, arguments and model, up to where the run would start."""

import inspect
import subprocess
import sys
from dataclasses import dataclass, fields
from operator import attrgetter
from pathlib import Path

import pytest
import torch
import trl
import yaml
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, GPTQConfig, TrainerCallback

from common.errors import InputError
from common.model.source import Source
from tests.tiny import ROOT, freeze, make_row, new_trainer, own_logprobs, written_groups
from tests.verbatim.trl.conftest import ROWS, low_ids
from verbatim.trl import GRPOConfig, GRPOTrainer
from verbatim.trl import fields as known
from verbatim.trl.models import load_checkpoint

TABLES = [known.HONOURED, known.IRRELEVANT, *known.REPLACED, *known.REFUSED, *known.CHOICES]


def test_each_field_of_trl_and_peft_is_in_exactly_one_table():
    """If this fails after an upgrade, decide what becomes of the new field in verbatim/trl/fields.py."""
    names = {field.name for kind in (GRPOConfig, LoraConfig) for field in fields(kind)}
    counts = {name: sum(known.is_among(name, table) for table in TABLES) for name in names}
    assert {name: count for name, count in counts.items() if count != 1} == {}
    # A pattern could take in a new field unseen.
    assert (len(fields(GRPOConfig)), len(fields(LoraConfig))) == (191, 43)
    assert [own for table in TABLES for own in table.split() if not any(known.is_among(n, own) for n in names)] == []


def test_the_constructor_has_trls_arguments():
    ours, theirs = (inspect.signature(kind.__init__).parameters.values() for kind in (GRPOTrainer, trl.GRPOTrainer))
    assert [(p.name, p.default) for p in ours][:-1] == [(p.name, p.default) for p in theirs]


def test_nothing_else_imports_trl():
    code = "import sys, verbatim.api, verbatim.cli; assert 'trl' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_trls_defaults_translate_and_are_printed(model_folder, config_of, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    config = config_of(GRPOTrainer(str(model_folder()), low_ids, train_dataset=ROWS))
    train = config.train
    assert (train.steps, train.groups_per_step, train.lr, train.schedule, train.loss) == (36, 1, 1e-6, "linear", "dapo")
    assert (config.model.name, config.model.lora, config.rollout.max_tokens) == (str(model_folder()), None, 512)
    assert config.run.dir == tmp_path / f"{model_folder().name}-GRPO" / "run-001"
    printed = yaml.safe_load(capsys.readouterr().out.partition("defaults:\n")[2])
    assert (printed["train"]["steps"], printed["rewards"][0]["name"]) == (36, "low_ids")


EVALUATED = {"eval_strategy": "steps", "eval_dataset": ROWS}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
EXPERTS = ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"gradient_accumulation_steps": 5}, {"train.groups_per_step": 5, "train.minibatches": 1, "train.steps": 6}),
        ({"gradient_accumulation_steps": 4, "steps_per_generation": 2}, {"train.groups_per_step": 4, "train.steps": 9}),
        (
            {"generation_batch_size": 32, "max_steps": 10, "save_steps": 8, "warmup_steps": 4},
            {"train.minibatches": 4, "train.steps": 3, "run.checkpoint_every": 2, "train.warmup_steps": 1},
        ),
        ({"warmup_steps": 0.25, "lr_scheduler_type": "constant_with_warmup"}, {"train.warmup_steps": 9}),
        ({"warmup_steps": 5, "lr_scheduler_type": "constant"}, {"train.warmup_steps": 0, "train.schedule": "constant"}),
        ({"save_strategy": "epoch", "save_total_limit": 2}, {"run.checkpoint_every": 12, "run.keep_checkpoints": 2}),
        ({"top_p": 0.9, "top_k": 20, "min_p": 0.0}, {"rollout.top_p": 0.9, "rollout.top_k": 20, "eval.top_k": 20}),
        ({"use_vllm": True, "bf16": True}, {"rollout.engine": "vllm", "model.dtype": "auto"}),
        ({"max_grad_norm": 0, "seed": 7}, {"train.max_grad_norm": None, "run.seed": 7, "model.dtype": "float32"}),
        (
            {"report_to": ["tensorboard", "wandb"], "run_name": "x"},
            {"metrics.tensorboard": True, "metrics.wandb.name": "x"},
        ),
        (
            {"chat_template_kwargs": {"a": 1}, "shuffle_dataset": False},
            {"model.template_options": {"a": 1}, "data.shuffle": False},
        ),
        ({"eval_dataset": ROWS}, {"data.eval": None}),
        (
            EVALUATED | {"eval_steps": 0.5, "num_generations_eval": 2, "metric_for_best_model": "reward"},
            {"eval.every": 18, "eval.samples": 2, "eval.temperature": 1, "eval.best": "eval_reward"},
        ),
        (EVALUATED | {"metric_for_best_model": "eval_x", "greater_is_better": False}, {"eval.best": "-eval_x"}),
        (
            {"quantization_config": BitsAndBytesConfig(**NF4), "peft_config": LoraConfig()},
            {"model.quantization": "nf4"},
        ),
        (
            {"model_init_kwargs": {"quantization_config": NF4}, "peft_config": LoraConfig()},
            {"model.quantization": "nf4"},
        ),
        ({"overrides": ["train.max_staleness=2", "train.lr=0.5"]}, {"train.max_staleness": 2, "train.lr": 0.5}),
    ],
)
def test_a_setting_is_honoured(make, config_of, given, expected):
    config = config_of(make(**given))
    assert {key: attrgetter(key)(config) for key in expected} == expected


def test_rewards_keep_trls_names_and_weights(make, config_of, model_folder):
    functions = [lambda **_: [], lambda **_: [], str(model_folder())]
    config = config_of(make(reward_funcs=functions, reward_weights=[1, 2, 3]))
    assert config.reward_weights == {"<lambda>": 1, "<lambda>_2": 2, model_folder().name: 3}
    assert (config.rewards[2].function, config.rewards[2].options["model"]) == ("reward_model", str(model_folder()))


class Meddler(TrainerCallback):
    def on_pre_optimizer_step(self, *arguments, **keywords):
        pass


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"num_iterations": 2, "adam_beta2": 0.99}, r"(?s)adam_beta2=0.99 .*num_iterations=2 .* steps_per_generation"),
        ({"off_policy_mask_threshold": 0.0}, "off_policy_mask_threshold"),
        ({"loss_type": "sapo"}, "loss_type='sapo' is not supported; use one of 'dapo'"),
        ({"optim": "adafactor"}, "optim='adafactor'"),
        ({"loss_type": "bnpo", "gradient_accumulation_steps": 2}, "use 'dapo'"),
        ({"importance_sampling_level": "sequence"}, "needs loss_type='grpo'"),
        ({"steps_per_generation": 3, "gradient_accumulation_steps": 2}, "multiple or a divisor"),
        ({"max_completion_length": None}, "max_completion_length"),
        ({"report_to": "mlflow"}, "report_to='mlflow'"),
        (EVALUATED | {"load_best_model_at_end": True}, "set metric_for_best_model"),
        ({"eval_strategy": "epoch"}, "eval_dataset"),
        (EVALUATED | {"eval_dataset": {"a": ROWS}}, "eval_dataset must be one"),
        ({"train_dataset": ROWS.to_iterable_dataset()}, "train_dataset"),
        ({"reward_weights": [1, 2]}, "reward_weights has 2"),
        ({"optimizers": (object(), None)}, "optimizers"),
        ({"model_init_kwargs": {"quantization_config": {"load_in_4bit": True}}}, "quantization_config"),
        ({"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}, "bnb_4bit_quant_type='nf4'"),
        ({"quantization_config": GPTQConfig(4)}, "bnb_4bit_quant_type='nf4'"),
        ({"quantization_config": NF4 | {"llm_int8_skip_modules": ["q_proj"]}}, "no modules to skip"),
        ({"quantization_config": NF4}, "needs the model's name and a peft_config"),
        ({"peft_config": LoraConfig(target_parameters=EXPERTS[:1])}, "use .'experts.gate_up_proj', 'experts.down_proj"),
        ({"rollout_func": print}, "rollout_func"),
        ({"callbacks": [Meddler()]}, "Meddler.on_pre_optimizer_step"),
        ({"peft_config": IA3Config()}, "IA3Config"),
        ({"peft_config": LoraConfig(use_dora=True)}, "LoraConfig: use_dora"),
        ({"peft_config": LoraConfig(init_lora_weights="pissa")}, "init_lora_weights='pissa'"),
        ({"peft_config": LoraConfig(target_modules=["q_proj", "embed_tokens"])}, "embedding or head"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(make, tmp_path, given, named):
    with pytest.raises(InputError, match=named):
        make(**given).train()
    assert not list(tmp_path.glob("out/*"))


def test_what_is_replaced_is_warned_of(make):
    with pytest.warns(UserWarning, match="lora_dropout=0.05 has no effect"):
        make(peft_config=LoraConfig(lora_dropout=0.05))
    with pytest.warns(UserWarning, match="double_quant has no effect"):
        make(peft_config=LoraConfig(), quantization_config=BitsAndBytesConfig(**NF4, bnb_4bit_use_double_quant=True))


@pytest.mark.parametrize("modules", [["q_proj"], []])
def test_an_adapter_on_experts_reaches_the_learner_and_comes_back(make, config_of, model_folder, tmp_path, modules):
    adapter = LoraConfig(target_modules=modules, target_parameters=EXPERTS, init_lora_weights=False)
    trainer, row = (
        make(str(folder := model_folder("moe")), peft_config=adapter, learning_rate=0.01),
        make_row([5, 9], [6, 7]),
    )
    config = config_of(trainer)
    assert (config.model.lora.experts, Path(Source.of(config.model).base.name)) == (True, folder)
    learner = new_trainer(config, frozen := freeze(config.model), "cpu", 64, supervised=True)
    for _ in range(2):
        found, expected = (own_logprobs(model, row, 270) for model in (learner.policy.model, trainer.model))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
        learner.step(written_groups(frozen))
        learner.save(saved := tmp_path / f"step-{learner.version}")
        load_checkpoint(trainer.model, saved)


@pytest.mark.parametrize("modules", ["all-linear", ["gate_proj", "up_proj", "down_proj"]])
def test_what_peft_makes_of_experts_among_the_modules_is_refused_with_that_cause(make, model_folder, modules):
    with pytest.raises(InputError, match="Keep experts and routers out of target_modules"):
        make(str(model_folder("moe")), peft_config=LoraConfig(target_modules=modules)).train()


def test_an_unknown_field_is_refused_only_if_it_is_trls_and_set(make, monkeypatch):
    @dataclass
    class Later(GRPOConfig):
        novelty: int = 0

    known.review(Later(use_cpu=True, novelty=1), None)
    monkeypatch.setattr(known, "GRPOConfig", Later)
    known.review(Later(use_cpu=True), None)
    with pytest.raises(InputError, match=r"novelty=1 .* newer than Verbatim"):
        known.review(Later(use_cpu=True, novelty=1), None)


def test_a_subclass_cannot_override_what_never_runs():
    type("Fine", (GRPOTrainer,), {"train": lambda self: None, "helper": lambda self: None})
    with pytest.raises(InputError, match=r"Mine\.compute_loss"):
        type("Mine", (GRPOTrainer,), {"compute_loss": lambda self: None})


def test_a_resume_needs_one_of_our_checkpoints(make, tmp_path):
    (tmp_path / "checkpoint-5").mkdir()
    for given in (True, tmp_path / "checkpoint-5"):
        with pytest.raises(InputError, match="has no checkpoint that Verbatim saved"):
            make().train(given)


def nudge(model, tokenizer):
    model.model.layers[1].mlp.up_proj.weight.data[3, 5] += 1


def add_token(model, tokenizer):
    tokenizer.add_tokens(["<new>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)


CHANGES = {
    "nothing": lambda model, tokenizer: setattr(tokenizer, "pad_token", tokenizer.eos_token),
    "weight": nudge,
    "vocabulary": add_token,
    "template": lambda model, tokenizer: setattr(tokenizer, "chat_template", "{{ messages[0].content }}"),
    "end": lambda model, tokenizer: setattr(model.generation_config, "eos_token_id", 7),
}


@pytest.mark.parametrize("has_adapter", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_the_learner_gets_the_model_as_it_is_in_memory(make, config_of, model_folder, change, has_adapter):
    folder = model_folder(spare=0)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    if change == "vocabulary":
        add_token(model, tokenizer)
    given = get_peft_model(model, LoraConfig(init_lora_weights=False)) if has_adapter else model
    trainer = make(given, processing_class=tokenizer)
    if change != "vocabulary":  # even after the trainer was made
        CHANGES[change](model, tokenizer)

    config = config_of(trainer)
    learner = new_trainer(config, frozen := freeze(config.model), "cpu", 64)
    row, count = make_row([5, len(tokenizer) - 1], [6, 7]), len(tokenizer)
    torch.testing.assert_close(own_logprobs(learner.policy.model, row, count), own_logprobs(given, row, count))
    assert (frozen.id_count, frozen.fields()["chat_template"]) == (len(tokenizer), tokenizer.chat_template)
    assert (7 in frozen.stop_ids) == (change == "end")
    assert (Path(Source.of(config.model).base.name) == folder) == (change == "nothing"), "only a change needs a copy"


def test_a_model_that_files_cannot_describe_is_refused(make, model_folder, tmp_path):
    frozen, replaced, plain = (AutoModelForCausalLM.from_pretrained(model_folder()) for _ in range(3))
    frozen.model.layers[0].requires_grad_(False)
    replaced.model.norm = torch.nn.LayerNorm(64)
    get_peft_model(AutoModelForCausalLM.from_pretrained(model_folder()), LoraConfig()).save_pretrained(tmp_path / "a")
    for model, named in (
        (frozen, "requires_grad of model.layers.0"),
        (replaced, "model.norm is not what"),
        (PeftModel.from_pretrained(plain, tmp_path / "a"), "requires_grad of .*lora_A"),
    ):
        with pytest.raises(InputError, match=named):
            make(model).train()
