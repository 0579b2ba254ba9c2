"""One reward function, on plain text."""

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

dataset = Dataset.from_dict({"prompt": [f"The number {n} is" for n in range(4)]})


def variety(completions, **kwargs):
    return [len(set(completion)) / 10 for completion in completions]


trainer = GRPOTrainer(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    reward_funcs=variety,
    args=GRPOConfig(output_dir="out", num_train_epochs=1, max_completion_length=8, logging_steps=2, use_cpu=True),
    train_dataset=dataset,
)
trainer.train()
trainer.save_model("trained")
