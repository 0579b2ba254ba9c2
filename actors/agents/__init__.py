"""Users' agents, and the endpoint that records their calls of the model. See docs/agents.md."""
