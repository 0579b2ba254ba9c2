"""Whole runs through the trainer: resuming, the best model, environments and reward models."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    EarlyStoppingCallback,
    TrainerCallback,
)

from common.errors import InputError, RunError
from common.store import RunStore
from tests.verbatim.trl.conftest import ROWS
from tests.verbatim.trl.test_scripts import calling_model
from verbatim.trl.models import load_checkpoint

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("ray_cluster")]

BRIEF = {"max_steps": 4, "max_completion_length": 6, "learning_rate": 1e-2, "logging_steps": 1, "save_steps": 1}


def weights(trainer):
    return {name: weight.detach().clone() for name, weight in trainer.model.named_parameters()}


def history(trainer):
    return [(entry["step"], entry["reward"]) for entry in trainer.state.log_history if "reward" in entry]


class Crash(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        assert state.global_step < 2, "on purpose"


@pytest.mark.parametrize("has_adapter", [True, False])
def test_a_resume_goes_on_exactly_and_no_run_is_overwritten(make, model_folder, tmp_path, has_adapter):
    def new(model=None, **given):
        return make(model, **BRIEF, **given, peft_config=LoraConfig() if has_adapter else None)

    start = weights(crashed := new(callbacks=[Crash()]))
    with pytest.raises(RunError, match="on purpose"):
        crashed.train()
    assert any(not torch.equal(weight, start[name]) for name, weight in weights(crashed).items())

    resumed, again = new(), new()
    assert resumed.train(resume_from_checkpoint=True).global_step == 4
    again.train(RunStore(tmp_path / "out/run-001").checkpoint(1))
    assert [RunStore(run).saved_step for run in sorted(tmp_path.glob("out/run-???"))] == [4, 4]
    assert history(resumed) == history(again) and len(history(again)) == 4
    torch.testing.assert_close(weights(resumed), weights(again))

    if has_adapter:
        other = AutoModelForCausalLM.from_pretrained(model_folder(spare=0, seed=1))
        with pytest.raises(InputError, match="whose weights or tokenizer differ"):
            new(other).train(resume_from_checkpoint=True)


def test_early_stopping_leaves_the_best_model(make, tmp_path):
    def peaks(completion_ids, trainer_state, **kwargs):
        return [ids[0] / 1e6 - abs(trainer_state.global_step - 2) for ids in completion_ids]

    best = {"load_best_model_at_end": True, "metric_for_best_model": "eval_reward", "save_total_limit": 1}
    held_out = {"eval_strategy": "steps", "eval_steps": 1, "eval_dataset": ROWS.select(range(2))}
    trainer = make(**BRIEF | {"max_steps": 9}, **best, **held_out, reward_funcs=peaks)
    trainer.add_callback(EarlyStoppingCallback(early_stopping_patience=2))
    assert trainer.train().global_step == 4

    store, left = RunStore(tmp_path / "out/run-001"), weights(trainer)
    assert (trainer.state.best_global_step, trainer.state.best_model_checkpoint) == (2, str(store.checkpoint(2)))
    load_checkpoint(trainer.model, store.checkpoint(2))
    torch.testing.assert_close(left, weights(trainer), rtol=0, atol=0)


def test_an_environment_and_a_reward_model(make, model_folder, tmp_path):
    class Calculator:
        def reset(self, **row):
            self.last = None

        def multiply(self, a: int, b: int) -> int:
            """Multiplies two numbers.

            Args:
                a: The first number.
                b: The second number.
            """
            self.last = a * b
            return self.last

        def get_reward(self):
            return float(self.last == 12)

    options = {"num_labels": 1, "max_position_embeddings": 2048}
    AutoModelForSequenceClassification.from_pretrained(model_folder(), **options).save_pretrained(tmp_path / "judge")
    AutoTokenizer.from_pretrained(model_folder()).save_pretrained(tmp_path / "judge")
    trainer = make(
        str(calling_model(tmp_path / "model")),
        **BRIEF | {"max_steps": 1, "max_tool_calling_iterations": 1},
        train_dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": "3 times 4?"}]}]),
        reward_funcs=str(tmp_path / "judge"),
        environment_factory=Calculator,
    )
    trainer.train()
    log = trainer.state.log_history[0]
    assert 0 < log["rewards/environment/mean"] < 1 and log["rewards/judge/mean"] != 0
    assert log["reward"] == pytest.approx(log["rewards/environment/mean"] + log["rewards/judge/mean"])
