"""A PROXY reward. It says nothing of whether the new compound exists, is stable, or has the property.

It looks only at the two elements, in elements.csv: atomic weight (Da), Pauling electronegativity and density (g/cm³).
Those values are from the database of mendeleev 1.4.0, by Łukasz Mentel (MIT licence).
"""

import csv
import json
import re
from pathlib import Path

with Path(__file__).with_name("elements.csv").open() as file:
    ELEMENTS = {row["symbol"]: row for row in csv.DictReader(file)}
# A goal's column, and the direction in which it is better.
GOALS = {"lighter": ("atomic_weight", -1), "denser": ("density", 1), "more electronegative": ("electronegativity", 1)}


def element_proxy(completions, elements, goal, tried, **kwargs):
    rows = zip(completions, elements, goal, tried, strict=True)
    return [score(modification(completion[0]["content"]), *facts) for completion, *facts in rows]


def modification(text):
    match = re.search(r"<modification>(.*?)</modification>", text, re.DOTALL)
    try:
        return json.loads(match[1]) if match else None
    except ValueError:
        return None


def score(proposal, elements, goal, tried):
    """0.5 for no change, and up to 1 as the new element ranks further ahead of the old. 0 if invalid or a repeat."""
    match proposal:
        case ["substitute", str(old), str(new)] if old in elements and new in ELEMENTS:
            if new not in elements and proposal not in tried:
                return (1 + rank(new, goal) - rank(old, goal)) / 2
    return 0.0


def rank(symbol, goal):
    """The share of the other elements that serve the goal worse."""
    column, sign = GOALS[goal]
    own = sign * float(ELEMENTS[symbol][column])
    return sum(sign * float(other[column]) < own for other in ELEMENTS.values()) / (len(ELEMENTS) - 1)
