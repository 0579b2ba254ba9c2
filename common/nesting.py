"""How deep JSON may be nested. Python parses far more levels than it can then copy, pickle or render."""

MAX_DEPTH = 64


def is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (outer := [item for item in level if isinstance(item, dict | list)]):
            return False
        level = [item for own in outer for item in (own.values() if isinstance(own, dict) else own)]
    return True
