# Teaches six tags and the form of an answer. docs/tags.md has the whole recipe.
# Sized for one GPU. These settings are a starting point: they have run only on a small random model of this kind.
# Its head is tied, and its embedding has no spare rows, so it grows. The model is gated: run `hf auth login` first.
model:
  name: meta-llama/Llama-3.2-3B-Instruct
  tags: ["<hypothesis>", "</hypothesis>", "<modification>", "</modification>", "<previous_attempts>", "</previous_attempts>"]
  lora: {rank: 16}
data: {train: train.jsonl, eval: eval.jsonl, system: You design materials.}
train: {steps: 100, groups_per_step: 16, lr: 2.0e-4, schedule: linear, warmup_steps: 3}
run: {dir: runs/tags/llama-3.2-3b/sft}
