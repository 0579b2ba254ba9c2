# Teaches six tags and the form of an answer. docs/tags.md has the whole recipe.
# It runs on two CPU cores.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  tags: ["<hypothesis>", "</hypothesis>", "<modification>", "</modification>", "<previous_attempts>", "</previous_attempts>"]
  lora: {rank: 16}
data: {train: train.jsonl, eval: eval.jsonl, system: You design materials.}
train: {steps: 60, groups_per_step: 8, lr: 1.0e-3, schedule: linear, warmup_steps: 3, gradient_checkpointing: false}
run: {dir: runs/tags/smollm2-135m/sft}
