# As grpo.yaml, but a script that knows nothing of training plays the episodes. Run sft.yaml first.
model: {name: runs/lookup/sft}
agent: {command: [python3, agent.py], reward: false}  # it prints a room's number
data: {train: train.jsonl, eval: eval.jsonl}
rewards: [exact_match]
episode: {max_turns: 3, max_tokens: 256}
rollout: {group_size: 8, max_tokens: 16}
train: {steps: 20, groups_per_step: 4, lr: 3.0e-4, gradient_checkpointing: false}
eval: {samples: 2, temperature: 1.0}
run: {dir: runs/lookup/agent, checkpoint_every: 10}
