import re
from collections import Counter


def f1(completions: list[str], answer: list[str], **kwargs: object) -> list[float]:
    """Word-level F1 against the `answer` column: 1 for the city alone, and less for each extra word."""
    scores = []
    for completion, truth in zip(completions, answer, strict=True):
        said, wanted = words(completion), words(truth)
        scores.append(2 * (said & wanted).total() / (said.total() + wanted.total()))
    return scores


def words(text: str) -> Counter[str]:
    return Counter(re.findall(r"\w+", text.lower()))
