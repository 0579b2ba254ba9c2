# The GRPO stage with three attempts in an episode, each of which sees the earlier ones and their proxy scores.
# The best attempt counts. It runs on two CPU cores, after smollm2-135m.sft.yaml.
model:
  name: runs/tags/smollm2-135m/sft
data: {train: train.jsonl, eval: eval.jsonl, system: You design materials.}
environment: attempts.py:Attempts
episode: {max_turns: 3, max_tokens: 256, max_reward: 1}
rollout: {group_size: 8, max_tokens: 48}
train: {steps: 20, groups_per_step: 3, lr: 3.0e-4, tag_lr: 1.0e-4, warmup_steps: 3, gradient_checkpointing: false}
eval: {temperature: 1.0}
run: {dir: runs/tags/smollm2-135m/attempts, checkpoint_every: 10}
