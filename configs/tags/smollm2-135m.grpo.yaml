# Teaches which substitution to choose. The tokenizer, the tags and the adapter come from the SFT run.
# It runs on two CPU cores.
model:
  name: runs/tags/smollm2-135m/sft
data: {train: train.jsonl, eval: eval.jsonl, system: You design materials.}
rewards:
  - function: tag_format
    options:
      tags: ["<hypothesis>", "</hypothesis>", "<modification>", "</modification>"]
      json: {"<modification>": list}
      text_outside: false
  - {function: "rewards.py:element_proxy", max: 1}  # a proxy: see rewards.py
rollout: {group_size: 8, max_tokens: 48}
train: {steps: 40, groups_per_step: 4, lr: 6.0e-4, gradient_checkpointing: false}
eval: {samples: 2, temperature: 1.0, pass_reward: 1.75}
run: {dir: runs/tags/smollm2-135m/grpo, checkpoint_every: 10}
