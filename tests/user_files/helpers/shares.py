def share_below(ids, limit):
    return sum(token < limit for token in ids) / len(ids)
