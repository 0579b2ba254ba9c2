# Grade-school mathematics (GSM8K, Cobbe et al. 2021), sized for one 80 GB GPU.
# These settings are a starting point: they have not been run on a GPU.
model:
  name: Qwen/Qwen3-4B
  lora: {rank: 32}
  template_options: {enable_thinking: false}
data:
  train: {dataset: openai/gsm8k, subset: main}
  eval: {dataset: openai/gsm8k, subset: main}
  columns: {prompt: question}
  system: "Solve the problem step by step. End with a line of the form: #### <number>"
  max_prompt_tokens: 512
rewards: [{function: "gsm8k/rewards.py:correct", max: 1}]
rollout: {group_size: 8, max_tokens: 768, max_sequences: 256}
train: {steps: 200, groups_per_step: 32, lr: 2.0e-5, warmup_steps: 10, clip_high: 0.28, micro_batch_tokens: 16384}
eval: {every: 25}
run: {dir: runs/gsm8k, checkpoint_every: 25}
