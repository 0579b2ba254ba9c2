"""A tool that the model may call, and a reward that reads its replies."""

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return a * b


def found_it(completions, answer, **kwargs):
    replies = [[message["content"] for message in chat if message["role"] == "tool"] for chat in completions]
    return [float(right in said) for said, right in zip(replies, answer, strict=True)]


dataset = Dataset.from_list([{"prompt": [{"role": "user", "content": "What is 3 times 4?"}], "answer": "12"}] * 2)
args = GRPOConfig(
    output_dir="out",
    max_steps=2,
    max_completion_length=128,
    max_tool_calling_iterations=1,
    learning_rate=1e-3,
    logging_steps=1,
    use_cpu=True,
)
trainer = GRPOTrainer("Qwen/Qwen2.5-0.5B-Instruct", found_it, args, dataset, tools=[multiply])
trainer.train()
trainer.save_model("trained")
