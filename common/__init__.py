"""What every process shares: config, tokenizer, trajectories, models and errors."""
