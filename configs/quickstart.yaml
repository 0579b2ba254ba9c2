# Teaches a small model to find the right city among three facts, say it, and stop. It runs on two CPU cores.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}
data:
  train: quickstart/train.jsonl
  eval: quickstart/eval.jsonl
rewards: [{function: "quickstart/rewards.py:f1", max: 1}]
rollout: {group_size: 8, max_tokens: 12}
train: {steps: 60, groups_per_step: 4, lr: 4.0e-4, gradient_checkpointing: false}
run: {dir: runs/quickstart, checkpoint_every: 10}
