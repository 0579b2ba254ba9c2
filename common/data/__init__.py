"""Users' data: `places` finds the files, `records` and `delimited` read them, and `rows` makes prompts of them."""
