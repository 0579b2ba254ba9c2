# Teaches a small model to call a tool and repeat its result. It runs on two CPU cores; grpo.yaml comes next.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  tags: ["<call>", "</call>"]
  chat_template: template.jinja
tools: ["directory.py:room"]
data: {train: train.jsonl, eval: eval.jsonl, chat: true}
train: {steps: 25, groups_per_step: 8, lr: 1.0e-3, schedule: linear, warmup_steps: 3, gradient_checkpointing: false}
run: {dir: runs/lookup/sft}
