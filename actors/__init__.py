"""The sampling side: the tokenizer actor, rollout actors, engines and reward workers."""
