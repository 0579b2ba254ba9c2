# Teaches six tags and the form of an answer. docs/tags.md has the whole recipe.
# Sized for one GPU. These settings are a starting point: they have run only on a small random model of this kind.
# Its head is not tied, so each tag has two rows, and both matrices grow. As a base model it is given a template.
# Pickled weights are never loaded: if the hub has no others, convert them to safetensors and name that folder.
model:
  name: nvidia/Minitron-4B-Base
  tags: ["<hypothesis>", "</hypothesis>", "<modification>", "</modification>", "<previous_attempts>", "</previous_attempts>"]
  lora: {rank: 16}
  chat_template: minitron.jinja
data: {train: train.jsonl, eval: eval.jsonl, system: You design materials.}
train: {steps: 100, groups_per_step: 16, lr: 2.0e-4, schedule: linear, warmup_steps: 3}
run: {dir: runs/tags/minitron-4b/sft}
