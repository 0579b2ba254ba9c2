model:
  name: /tmp/verbatim-example/base
  revision: null
  base: null
  tags: []
  lora: null
  dtype: auto
  chat_template: null
  response_template: null
  template_options: {}
  trust_remote_code: false
data:
  train:
    files:
    - /tmp/verbatim-example/prompts.jsonl
    dataset: null
    subset: null
    split: null
    revision: null
  eval:
    files:
    - /tmp/verbatim-example/prompts.jsonl
    dataset: null
    subset: null
    split: null
    revision: null
  encoding: null
  columns: {}
  chat: true
  system: null
  max_prompt_tokens: null
  max_tokens: null
  shuffle: true
rewards: []
tools: []
environment: null
teacher:
  name: /tmp/verbatim-example/teacher
  revision: null
  base: null
  dtype: auto
  chat_template: null
  template_options: {}
  trust_remote_code: false
  engine: torch
  actors: 1
  tensor_parallel: 1
  max_tokens: null
  cache_gb: null
  vllm: {}
distill:
  loss: reverse_kl
  weight: 1.0
  top_k: 64
episode:
  history: buffer
  max_turns: 8
  max_tokens: null
  max_reply_tokens: 1024
  timeout_s: 60.0
  max_reward: null
scoring:
  workers: 1
  timeout_s: 60.0
rollout:
  engine: torch
  actors: 1
  group_size: 4
  max_tokens: 6
  temperature: 1.0
  stop: []
  max_sequences: 128
  cache_gb: null
  tensor_parallel: 1
  weight_transfer: object_store
  vllm: {}
train:
  steps: 3
  lr: 0.01
  tag_lr: null
  groups_per_step: 2
  schedule: constant
  warmup_steps: 0
  weight_decay: 0.0
  max_grad_norm: 1.0
  loss: dapo
  clip_low: 0.2
  clip_high: null
  kl_coef: 0.0
  scale_rewards: auto
  mask_truncated: false
  micro_batch_tokens: 4096
  gradient_checkpointing: true
  fused_kernels: true
  max_staleness: 0
  max_refills: 0
  ranks: 1
eval:
  every: null
  samples: 1
  temperature: 1.0
  top_p: 1.0
  top_k: null
  max_tokens: null
  max_rows: null
  show: 3
  models: []
  pass_reward: null
guard:
  max_logprob_gap: null
  probe_every: 10
  dead_signal: stop
  dead_signal_steps: 10
resources:
  learner:
    cpus: null
    gpus: null
  rollout:
    cpus: null
    gpus: null
  teacher:
    cpus: null
    gpus: null
  gpu_memory_gb: null
  timeout_s: 300.0
metrics:
  host: 127.0.0.1
  port: null
  linger_s: 0.0
  tensorboard: false
  wandb: null
run:
  dir: /tmp/verbatim-example/distill
  seed: 0
  checkpoint_every: 2
  keep_checkpoints: 3
  max_restarts: 3
  timeout_s: 3600.0
