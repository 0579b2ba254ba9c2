# Teaches six tags and the form of an answer. docs/tags.md has the whole recipe.
# Sized for one GPU. These settings are a starting point: they have run only on a small random model of this kind.
# Its head is tied, and the tags take spare rows of its padded embedding.
model:
  name: microsoft/Phi-4-mini-instruct
  tags: ["<hypothesis>", "</hypothesis>", "<modification>", "</modification>", "<previous_attempts>", "</previous_attempts>"]
  lora: {rank: 16}
data: {train: train.jsonl, eval: eval.jsonl, system: You design materials.}
train: {steps: 100, groups_per_step: 16, lr: 2.0e-4, schedule: linear, warmup_steps: 3}
run: {dir: runs/tags/phi-4-mini/sft}
