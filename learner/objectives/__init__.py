"""What the learner minimises: advantages, and the losses of GRPO, distillation and SFT."""
