"""Users' tools and environments, and the worker process that runs them."""
