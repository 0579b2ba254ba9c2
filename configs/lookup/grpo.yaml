# After sft.yaml the model looks up either person in the question. This teaches it which.
model: {name: runs/lookup/sft}
tools: ["directory.py:room"]
data: {train: train.jsonl, eval: eval.jsonl, chat: true}
rewards: [exact_match]
episode: {max_turns: 3, max_reply_tokens: 32}
rollout: {group_size: 8, max_tokens: 16}
train: {steps: 20, groups_per_step: 4, lr: 3.0e-4, gradient_checkpointing: false}
eval: {samples: 2, temperature: 1.0}
run: {dir: runs/lookup/grpo, checkpoint_every: 10}
