def low_ids(completion_ids, limit, **_):
    """The share of a sample's IDs that are below the limit."""
    return [sum(token < limit for token in ids) / len(ids) for ids in completion_ids]
