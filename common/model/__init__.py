"""A model's files, and how the learner and the torch engine both load and compute it."""
