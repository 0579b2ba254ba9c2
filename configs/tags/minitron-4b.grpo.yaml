# Teaches which substitution to choose. The tokenizer, the tags and the adapter come from the SFT run.
# Sized for one GPU. These settings are a starting point: they have run only on a small random model of this kind.
model:
  name: runs/tags/minitron-4b/sft
data: {train: train.jsonl, eval: eval.jsonl, system: You design materials.}
rewards:
  - function: tag_format
    options:
      tags: ["<hypothesis>", "</hypothesis>", "<modification>", "</modification>"]
      json: {"<modification>": list}
      text_outside: false
  - {function: "rewards.py:element_proxy", max: 1}  # a proxy: see rewards.py
rollout: {group_size: 8, max_tokens: 48}
train: {steps: 100, groups_per_step: 16, lr: 4.0e-5}
eval: {samples: 8, temperature: 1.0, pass_reward: 1.75}
run: {dir: runs/tags/minitron-4b/grpo, checkpoint_every: 10}
