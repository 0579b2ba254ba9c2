"""Checks `verbatim.align` on texts in many scripts, and times it beside TRL's and beside decoding prefixes."""

import argparse
import json
import time
from collections import defaultdict
from itertools import permutations
from pathlib import Path
from types import SimpleNamespace

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from trl.experimental.gold.gold_trainer import GOLDTrainer, ULDLoss, encode_with_byte_offsets

import verbatim
from benchmarks.measuring import MODEL, describe_machine, ratio, spread

TOKENS, REPEATS = 4096, 7


def byte_fallback(texts):
    """Built as Llama 2's is, from a tenth of the texts, so that many characters fall back to bytes."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(texts[::10], trainers.BpeTrainer(vocab_size=8000, show_progress=False))
    model = json.loads(trained.to_str())["model"]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    vocabulary, merges = {name: index for index, name in enumerate(names)}, list(map(tuple, model["merges"]))
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>")


def encode(tokenizer, text):
    return tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids


def aligned(student, text, teacher):
    found = verbatim.align(student, encode(student, text), teacher)
    for (s0, s1), (t0, t1) in found.chunks:
        assert b"".join(found.student_pieces[s0:s1]) == b"".join(found.teacher_pieces[t0:t1]), text
    return found


def check(rows, tokenizers, normalising):
    for (name, student), (other, teacher) in permutations(tokenizers.items(), 2):
        chunks = longest = 0
        for text in (row["text"] for row in rows):
            found = aligned(student, text, teacher)
            assert b"".join(found.student_pieces) == b"".join(found.teacher_pieces) == text.encode(), text
            assert found.teacher_ids == encode(teacher, text) and not found.masked, text
            chunks, longest = chunks + len(found.chunks), max(longest, *(s1 - s0 for (s0, s1), _ in found.chunks))
        print(f"{name} to {other}: {len(rows)} texts in {chunks} exact chunks of at most {longest} tokens, none masked")
    for label, pair in {
        "to": (tokenizers["SmolLM2"], normalising),
        "from": (normalising, tokenizers["SmolLM2"]),
    }.items():
        counts = defaultdict(lambda: [0, 0])
        for row in rows:
            found = aligned(pair[0], row["text"], pair[1])
            counts[row["language"]][0] += found.masked
            counts[row["language"]][1] += len(found.student_pieces)
        print(f"masked, SmolLM2 {label} XLM-R:", ", ".join(f"{k} {a / b:.2%}" for k, (a, b) in counts.items()))


def by_decoding(student, ids, teacher):
    """Each token's end is the length of the text that all tokens up to it decode to."""
    theirs = encode(teacher, student.decode(ids))
    ends = [
        [(0, len(t.decode(own[: n + 1]))) for n in range(len(own))] for t, own in ((student, ids), (teacher, theirs))
    ]
    return ULDLoss._align_by_byte_offsets(*ends)


def by_trl(student, ids, teacher):
    """The calls that GOLDTrainer makes for one sampled answer."""
    trainer = SimpleNamespace(
        use_uld_loss=True,
        teacher_tokenizer=teacher,
        uld_loss_fn=SimpleNamespace(use_extended_uld=True),
        _tokenizer=student,
    )
    batch = {"input_ids": torch.tensor([ids]), "labels": torch.tensor([ids])}
    GOLDTrainer._maybe_add_completion_byte_offsets(trainer, batch)
    [(_, offsets)] = encode_with_byte_offsets(teacher.backend_tokenizer, [student.decode(ids)])
    return ULDLoss._align_by_byte_offsets(batch["byte_offsets"][0].tolist(), offsets)


def seconds(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def measure(texts, student, teacher):
    ids = encode(student, " ".join(texts))
    ids *= -(-10 * TOKENS // len(ids))
    pieces = [ids[start : start + TOKENS] for start in range(0, 10 * TOKENS, TOKENS)]
    times = defaultdict(list)
    for repeat in range(REPEATS + 1):
        times["Verbatim"].append(seconds(verbatim.align, student, pieces[0], teacher))
        times["TRL"].append(seconds(by_trl, student, pieces[0], teacher))
        # The long text is these ten together, so both lengths have the same words.
        times["a tenth"].append(sum(seconds(verbatim.align, student, piece, teacher) for piece in pieces) / 10)
        times["ten times"].append(seconds(verbatim.align, student, ids[: 10 * TOKENS], teacher))
        if repeat < 4:
            times["decoding prefixes"].append(seconds(by_decoding, student, pieces[0], teacher))
    ours = times["Verbatim"][1:]
    for name in ("Verbatim", "TRL", "decoding prefixes"):
        own = times[name][1:]
        print(f"{name}: {spread([1000 * s for s in own])} ms for {TOKENS} tokens, {ratio(own, ours)} times ours")
    print(f"ten times the length takes {ratio(times['ten times'][1:], times['a tenth'][1:])} times as long")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help='JSONL with "language" and "text". The first language is timed')
    rows = [json.loads(line) for line in parser.parse_args().texts.read_bytes().splitlines()]
    describe_machine("tokenizers", "transformers", "trl")
    names = MODEL, "openai-community/gpt2", "FacebookAI/xlm-roberta-base"
    smol, gpt2, xlmr = map(AutoTokenizer.from_pretrained, names)
    check(rows, {"SmolLM2": smol, "GPT-2": gpt2, "byte fallback": byte_fallback([row["text"] for row in rows])}, xlmr)
    measure([row["text"] for row in rows if row["language"] == rows[0]["language"]], gpt2, smol)


if __name__ == "__main__":
    main()
