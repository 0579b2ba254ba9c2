"""Chat templates: rendering prompts, appending turns to sampled IDs, and reading tool calls back."""
