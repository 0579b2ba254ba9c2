"""Prints the verdicts on the chat templates in the installed TRL package, as a Markdown table.

    python -m benchmarks.templates [NAME ...]

The models' own tokenizers are not downloaded. Each template gets a byte-level one in which its markers are tokens.
"""

import json
import re
import sys
from collections import Counter
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import tokenizers

from common.chat.parsing import Parser
from common.chat.prefixes import probes, verify
from common.chat.template import RenderError
from common.tokenizer.freezing import date_parts
from common.tokenizer.frozen import FrozenTokenizer
from common.tokenizer.tokenizer import Tokenizer

MARKER = re.compile(r"<[^<>\s='\"{}]+>|\[/?[A-Z_]{4,}\]")


def trl_templates() -> dict[str, str]:
    """The originals, without the variants that TRL has patched for training."""
    folder = Path(find_spec("trl").origin).with_name("chat_templates")
    return {p.stem: p.read_text() for p in sorted(folder.glob("*.jinja")) if not p.stem.endswith("_training")}


def stand_in(template: str) -> Tokenizer:
    """Its stop tokens are the markers that end the template's answers and its calls."""
    draft = _tokenizer(template, MARKER.findall(template), [])
    texts = {}
    for kind, probe in probes(draft.template).items():
        answer, reply = probe.turns[0]
        with suppress(RenderError):
            texts[kind] = draft.template.render([*probe.opening, answer], probe.tools, to_be_answered=False)
            texts[f"after {kind}"] = draft.template.render([*probe.opening, answer, reply], probe.tools)
    stops = MARKER.findall(texts.get("user", "").partition("Answer 1")[2])[-1:]
    stops += MARKER.findall(texts.get("tool", "").partition("Word 1")[2])[-1:] if stops else []
    return _tokenizer(template, MARKER.findall(" ".join([template, *texts.values()])), stops)


def _tokenizer(template: str, markers: list[str], stops: list[str]) -> Tokenizer:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(dict.fromkeys(["<s>", "</s>", *markers])))
    fields = {
        "backend": backend.to_str(),
        "stop_ids": [backend.token_to_id(stop) for stop in stops],
        "special_tokens": {"bos_token": "<s>", "eos_token": "</s>"},
        "chat_template": template,
        "template_options": {},
        "date": date_parts(),
        "tags": {},
        "probes": [],
    }
    return Tokenizer(FrozenTokenizer.of(json.dumps(fields).encode()))


if __name__ == "__main__":
    templates, totals = trl_templates(), Counter()
    print("| Template | tool | user | reasoning | system | Calls are read |\n" + "| --- " * 6 + "|")
    for name in sys.argv[1:] or templates:
        tokenizer = stand_in(templates[name])
        verdicts = {kind: verdict.status for kind, verdict in verify(tokenizer.template).items()}
        verdicts["calls"] = "yes" if Parser(tokenizer).reads_calls else "no"
        print(f"| {name} | {' | '.join(verdicts.values())} |")
        totals.update(verdicts.items())
    print("\n" + ", ".join(f"{kind} {status}: {count}" for (kind, status), count in sorted(totals.items())))
