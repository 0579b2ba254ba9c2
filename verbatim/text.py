"""Keeps text from users and models from acting on the terminal."""


def printable(text: str) -> str:
    """Spells out escapes, line breaks and direction overrides."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
