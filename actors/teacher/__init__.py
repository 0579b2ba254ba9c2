"""Distillation's teacher: its actor, and the alignment of sampled turns with its tokens."""
