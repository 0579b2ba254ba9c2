"""What enters and leaves the learner: groups, weights for the engines, and checkpoints."""
