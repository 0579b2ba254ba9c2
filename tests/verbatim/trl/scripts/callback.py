"""A callback that listens, asks for a checkpoint and stops the run."""

from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class Watcher(TrainerCallback):
    def __init__(self):
        self.heard = []

    def on_step_end(self, args, state, control, **kwargs):
        control.should_save = state.global_step in (1, 3)
        control.should_training_stop = state.global_step == 3

    def on_log(self, args, state, control, logs=None, **kwargs):
        if "reward" in logs:
            self.heard.append(("log", state.global_step))

    def on_evaluate(self, args, state, control, metrics=None, **kwargs):
        self.heard.append(("evaluate", state.global_step))

    def on_save(self, args, state, control, **kwargs):
        self.heard.append(("save", state.global_step))

    def on_train_end(self, args, state, control, **kwargs):
        self.heard.append(("end", state.global_step))


dataset = Dataset.from_dict({"prompt": [f"Line {n}:" for n in range(8)]})
watcher = Watcher()
trainer = GRPOTrainer(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    reward_funcs=lambda completion_ids, **kwargs: [sum(ids) / len(ids) for ids in completion_ids],
    args=GRPOConfig(
        output_dir="out",
        max_completion_length=6,
        learning_rate=1e-2,
        eval_strategy="steps",
        eval_steps=3,
        eval_on_start=True,
        logging_steps=2,
        use_cpu=True,
    ),
    train_dataset=dataset,
    eval_dataset=dataset.select(range(2)),
    peft_config=LoraConfig(task_type="CAUSAL_LM"),
    callbacks=[watcher],
)
trainer.train()
trainer.save_model("trained")
