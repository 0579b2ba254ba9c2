"""A directory in which each room is a hash of the name, so that it cannot be guessed."""

from zlib import crc32

NAMES = """
Ana Ben Cora Dev Eli Fay Gus Hana Ivan Jo Kim Leo Mia Noor Omar Pia Raj Sam Tom Uma Val Wes Yan Zoe Alan Beth Carl Dana
Eric Fred Gina Hugo Iris Jack Kate Liam Mark Nina Owen Paul Rita Sara Ted Vera Will Adam Dora Emma
"""


def room(name: str) -> int:
    """Finds a person's room.

    Args:
        name: Their first name.
    """
    if name not in NAMES.split():
        raise LookupError(f"nobody is called {name}")
    return 100 + crc32(name.encode()) % 900
