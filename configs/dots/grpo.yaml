# Teaches a small vision model to name the colour of which a picture has the fewest dots. Run make_data.py first.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  image_processor: {do_image_splitting: false}  # one tile of 64 tokens, where its default makes 17
data: {train: data/train.jsonl, eval: data/eval.jsonl, chat: true}
rewards: [exact_match]
rollout: {group_size: 8, max_tokens: 4}
train: {steps: 30, groups_per_step: 4, lr: 3.0e-4, gradient_checkpointing: false}
run: {dir: runs/dots, checkpoint_every: 10}
