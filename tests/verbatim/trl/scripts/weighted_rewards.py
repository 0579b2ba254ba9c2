"""Several weighted rewards, of which each task's own applies, and one comes with TRL."""

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from trl.rewards import get_soft_overlong_punishment

rows = [{"prompt": "Count: one, two,", "task": "numbers"}, {"prompt": "Once upon a time", "task": "story"}]


def digits(completions, task, **kwargs):
    return [sum(map(str.isdigit, c)) if t == "numbers" else None for c, t in zip(completions, task, strict=True)]


async def letters(completions, task, **kwargs):
    return [sum(map(str.isalpha, c)) if t == "story" else None for c, t in zip(completions, task, strict=True)]


args = GRPOConfig(
    output_dir="out",
    reward_weights=[2.0, 0.5, 1.0],
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    num_generations=4,
    max_completion_length=12,
    max_steps=2,
    learning_rate=1e-3,
    beta=0.04,
    loss_type="dr_grpo",
    scale_rewards=False,
    logging_steps=1,
    use_cpu=True,
)
trainer = GRPOTrainer(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    reward_funcs=[digits, letters, get_soft_overlong_punishment(max_completion_len=12, soft_punish_cache=4)],
    args=args,
    train_dataset=Dataset.from_list(rows),
)
trainer.train()
trainer.save_model("trained")
