import re
from decimal import Decimal

NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")


def correct(completions: list[list[dict[str, str]]], answer: list[str], **kwargs: object) -> list[float]:
    """1 if the final number is the reference's."""
    said = (final_number(completion[0]["content"]) for completion in completions)
    return [float(n is not None and n == final_number(truth)) for n, truth in zip(said, answer, strict=True)]


def final_number(text: str) -> Decimal | None:
    """The first number after the last `####`, or with no such mark the last number of all."""
    _, mark, rest = text.rpartition("####")
    numbers = NUMBER.findall(rest)
    return Decimal(numbers[0 if mark else -1].replace(",", "")) if numbers else None
