"""Gathers the facts about a model's added tokens, and draws the findings from them."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

from common.chat.demonstrations import demonstration
from common.chat.prefixes import verify
from common.config import ModelConfig
from common.data.examples import Example
from common.messages import LOW_TAG_PROBABILITY, Likelihood
from common.model.loading import Model
from common.model.source import Source
from common.tokenizer.freezing import as_it_is, freeze, from_files, is_structural
from common.tokenizer.frozen import FrozenTokenizer
from common.tokenizer.tokenizer import Tokenizer
from verbatim.commands.audit import code
from verbatim.commands.audit.added_tokens import added_tokens, differences, paired, pieces
from verbatim.commands.audit.drift import Sampling, measure_drift
from verbatim.commands.audit.report import AuditResult, Finding, Token
from verbatim.commands.audit.rows import Vocabulary
from verbatim.commands.plain_model import load_plain
from verbatim.text import printable

RETRAIN = (
    "Train the rows: with `verbatim sft` and model.tags, or in PEFT with trainable_token_indices, as a dict that "
    "also names the head if it is not tied"
)
ONE_TOKENIZER = (
    "Add tags in one place, save that tokenizer beside the weights, and load it from there in every script. "
    "A Verbatim stage inherits its tokenizer through model.name"
)


def audit(
    settings: ModelConfig,
    named: Sequence[str],
    rows: Sequence[Example],
    against: str | None,
    folder: Path | None,
    sampling: Sampling | None,
) -> AuditResult:
    hits, unread = code.scan(folder) if folder else ([], [])
    source = Source.of(settings)
    source.verify()
    frozen = as_it_is(source)
    tokenizer, added = Tokenizer(freeze(source)), added_tokens(frozen)  # the first has --template
    structural = partial(is_structural, frozen.fields(), {text for text, token in added.items() if token.special})
    # A model has pairs of its own, such as for tool calls, so data narrows the guess to those that it uses.
    written = "".join(str((row.prompt, row.completion)) for row in rows)
    guessed = [text for text in paired(added) if (text in written or not rows) and not structural(text)]
    wanted = dict.fromkeys([*frozen.tags, *named] or guessed)
    tags = {text: added[text].id for text in wanted if text in added}

    vocabulary, parts = Vocabulary(source, tags.values()), pieces(frozen, added)
    fits = all(token < vocabulary.rows for token in tags.values())
    device = "cuda" if torch.cuda.is_available() else "cpu"
    load = cache(partial(load_plain, source, tokenizer.frozen, getattr(torch, settings.compute_dtype(device)), device))
    found = _measure(load(), tokenizer, rows, tags) if rows and rows[0].completion and tags and fits else Likelihood()
    tokens = [
        Token(
            text,
            token.id,
            token.special,
            text in tags,
            {side: asdict(vocabulary.state(side, token.id, parts[text])) for side in vocabulary.sides},
            found.probability(text),
            found.tag_counts[text],
        )
        for text, token in sorted(added.items(), key=lambda item: item[1].id)
    ]
    new = set(frozen.tags)  # a tag that the base model knew has no need to be in the adapter
    findings = [
        *_tag_findings([token for token in tokens if token.is_tag], new, bool(found.tokens)),
        *_drift_findings(source, frozen, [text for text in named if text not in added], vocabulary, against),
        *_code_findings(hits, unread, any(token.special and token.is_tag for token in tokens), folder),
    ]
    if vocabulary.tie_is_false:
        message = "the config ties the head to the embedding, but the files hold two different matrices"
        findings.append(
            Finding("tying", True, message, "Set tie_word_embeddings to false: some programs drop the head")
        )
    if not tokenizer.stop_ids:
        findings.append(Finding("stopping", True, "the model has no end token", "Set eos_token_id in its config"))
    measured = any(token.count for token in tokens)
    return AuditResult(
        model=source.model.name,
        base=source.base.name if source.is_adapter else None,
        verdict="fail" if any(finding.fails for finding in findings) else "pass" if measured else "unknown",
        ids=frozen.id_count,
        rows=vocabulary.rows,
        spare_rows=max(0, vocabulary.rows - frozen.id_count),
        tied=vocabulary.is_tied,
        stop_ids={token: tokenizer.piece(token) for token in tokenizer.stop_ids},
        tokens=tokens,
        findings=findings,
        template=verify(tokenizer.template) if tokenizer.transformers.chat_template else None,
        drift=measure_drift(load(), tokenizer, rows, sampling) if sampling and fits else None,
    )


@torch.no_grad()
def _measure(model: Model, tokenizer: Tokenizer, rows: Sequence[Example], tags: dict[str, int]) -> Likelihood:
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    sequences = [part for row in rows for part in demonstration(tokenizer, row).sequences]
    device = model.device
    total = Likelihood()
    for row in sequences:
        # A tag beyond the model's context is not measured; those before it see all that they would.
        places = np.flatnonzero(row.loss_mask & np.isin(row.token_ids, list(tags.values())))
        if len(places := places[places <= (context or np.inf)]):
            ids, sources = (torch.as_tensor(a, device=device).long() for a in (row.token_ids[: places[-1]], places - 1))
            logits = model(input_ids=ids[None], use_cache=False, logits_to_keep=sources).logits[0]
            logprobs = logits[:, : tokenizer.frozen.id_count].float().log_softmax(-1).cpu().numpy()
            targets = row.token_ids[places]
            total += Likelihood.of(targets, logprobs[np.arange(len(places)), targets], tags)
    return total


def _tag_findings(tags: Sequence[Token], new: set[str], has_data: bool) -> Iterator[Finding]:
    def names(tokens: Sequence[Token]) -> str:
        return printable(", ".join(token.text for token in tokens))

    def is_excused(token: Token) -> bool:
        """A measurement outranks the weights: the tag is written well, or is never meant to be."""
        return has_data and (token.probability is None or token.probability >= LOW_TAG_PROBABILITY)

    if special := [token for token in tags if token.special]:
        yield Finding(
            "special_tags",
            True,
            f"{names(special)}: special, so decoding with skip_special_tokens=True erases them before a reward reads "
            "the text. That is what vLLM and TRL do by default",
            'Add them with add_tokens, not as special tokens; in a saved tokenizer.json set "special": false. '
            "Listing them in model.tags does that",
        )
    if missing := [token for token in tags if any(row["origin"] == "missing" for row in token.rows.values())]:
        message = f"{names(missing)}: the tokenizer has them, but the weights have no rows for them"
        yield Finding("frozen_rows", True, message, RETRAIN)
    for side in tags[0].rows if tags else []:
        # A tag that was in no training row keeps its input row. Its output row moves all the same.
        decides = side == list(tags[0].rows)[-1]
        rows = f"{side} rows" if len(tags[0].rows) > 1 else "rows"
        left_out = [t for t in tags if t.rows[side]["origin"] == "left out" and t.text in new]
        if left_out:
            message = f"{names(left_out)}: their {rows} were left out of the adapter, so LoRA kept them frozen"
            yield Finding("frozen_rows", not all(map(is_excused, left_out)), message, RETRAIN)
        for start in dict.fromkeys(filter(None, (token.rows[side]["start"] for token in tags))):
            same = [token for token in tags if token.rows[side]["start"] == start]
            message = f"{names(same)}: their {rows} still equal {start}, so they were never trained"
            fails = decides and not all(map(is_excused, same))
            yield Finding("frozen_rows", fails, message, RETRAIN if fails else "")
    if low := [token for token in tags if token.probability is not None and not is_excused(token)]:
        figures = printable(", ".join(f"{token.text} {token.probability:.2g}" for token in low))
        message = f"the probability where the tag belongs is below {LOW_TAG_PROBABILITY} for {figures}"
        remedy = "Check that the rows are read as in training (--chat, --system, --template). If so, train for longer"
        yield Finding("low_probability", True, message, remedy)


def _drift_findings(
    source: Source, frozen: FrozenTokenizer, absent: Sequence[str], vocabulary: Vocabulary, against: str | None
) -> Iterator[Finding]:
    def finding(headline: str, details: Sequence[str] = ()) -> Finding:
        return Finding("tokenizer_drift", True, "\n".join(map(printable, [headline, *details])), ONE_TOKENIZER)

    if absent:
        yield finding(f"{', '.join(absent)}: not among this tokenizer's added tokens, so they are split into pieces")
    if lost := [token for token in vocabulary.trained_ids if token >= frozen.id_count]:
        yield finding(f"the adapter has trained rows for IDs from {min(lost)} on, which its tokenizer lacks")
    elif vocabulary.rows > vocabulary.base_rows and frozen.id_count <= vocabulary.base_rows:
        yield finding(f"the adapter grew the embedding to {vocabulary.rows} rows, but its tokenizer adds no token")
    if (stored := source.frozen()) and (found := differences(from_files(source), stored)):
        yield finding("the tokenizer files (here) are no longer the tokenizer that was trained with (there):", found)
    if against:
        other = as_it_is(Source.of(ModelConfig(name=against, trust_remote_code=source.model.trust_remote_code)))
        if found := differences(frozen, other):
            yield finding(f"this tokenizer (here) differs from that of {against} (there):", found)
        else:
            yield Finding("tokenizer_drift", False, printable(f"{against} has the same tokenizer"))


def _code_findings(
    hits: Sequence[code.Hit], unread: Sequence[str], has_special_tags: bool, folder: Path | None
) -> Iterator[Finding]:
    if hits:
        effect = "erase this model's tags" if has_special_tags else "erase special tokens, which no tag here is"
        lines = [f"these places {effect}:", *(printable(f"{hit.place}: {hit.what}") for hit in hits)]
        remedy = "Pass skip_special_tokens=False at each, and take the end token off yourself"
        yield Finding("code", has_special_tags, "\n".join(lines), remedy if has_special_tags else "")
    elif folder:
        yield Finding("code", False, printable(f"nothing that was read in {folder} erases special tokens"))
    if unread:
        yield Finding("code", False, "\n".join(["these files could not be read:", *map(printable, unread)]))
