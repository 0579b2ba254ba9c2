# distilgpt2 learns to continue stories as SmolLM2 would. Their tokenizers differ. It runs on two CPU cores.
model:
  name: distilbert/distilgpt2
  lora: {rank: 16}
teacher: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: train.jsonl, eval: eval.jsonl}
rollout: {group_size: 2, max_tokens: 32}
train: {steps: 24, groups_per_step: 16, lr: 4.0e-4, warmup_steps: 4, gradient_checkpointing: false}
eval: {samples: 2}
run: {dir: runs/distill, checkpoint_every: 10}
