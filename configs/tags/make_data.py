"""Writes the recipe's data. The written answers substitute at random: SFT teaches the form, and GRPO the choice."""

import json
import random
import re
from pathlib import Path

from rewards import ELEMENTS, GOALS, score

COMPOUNDS = """
NiO NiTi NiAl NiAs NiS TiC TiN TiO TiAl ZrC ZrN HfC HfN VC VN NbC NbN TaC TaN WC MoC CrN MnO MnS MnTe FeO FeS FeAl FeSi
FePt CoO CoSi CoAl CoPt CuO CuS CuCl CuBr CuI CuZn ZnO ZnS ZnSe ZnTe CdO CdS CdSe CdTe HgS HgTe AlN AlP AlAs AlSb GaN
GaP GaAs GaSb InN InP InAs InSb SiC GeTe SnS SnSe SnTe PbO PbS PbSe PbTe LiF LiCl LiH NaF NaCl NaBr NaI KF KCl KBr KI
RbCl CsCl CsI BeO MgO MgS CaO CaS SrO SrS BaO BaS AgCl AgBr AgI BN BP ScN YN
"""
HELD_OUT = 16  # compounds, which no training row has


def make_row(compound, goal, rng):
    elements = re.findall("[A-Z][a-z]?", compound)

    def propose():
        return ["substitute", rng.choice(elements), rng.choice([e for e in ELEMENTS if e not in elements])]

    tried = [propose()] if rng.random() < 0.3 else []
    prompt = f"Propose one substitution that makes {compound} {goal}."
    for attempt in tried:
        result = f"{attempt[1]} to {attempt[2]}: {score(attempt, elements, goal, []):.1f}"
        prompt += f"<previous_attempts>{result}</previous_attempts>"
    while (answer := propose()) in tried:
        pass
    completion = (
        f"<hypothesis>To be {goal}, swap {answer[1]} for {answer[2]}.</hypothesis>"
        f"<modification>{json.dumps(answer)}</modification>"
    )
    return {"prompt": prompt, "completion": completion, "elements": elements, "goal": goal, "tried": tried}


if __name__ == "__main__":
    rng = random.Random(0)
    compounds = COMPOUNDS.split()
    rng.shuffle(compounds)
    for name, part in {"train.jsonl": compounds[HELD_OUT:] * 2, "eval.jsonl": compounds[:HELD_OUT]}.items():
        rows = [make_row(compound, goal, rng) for compound in part for goal in GOALS]
        Path(__file__).with_name(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
