"""`verbatim eval`: rollouts without a learner, for each of several models on the same prompts and seeds."""
