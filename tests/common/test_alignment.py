import random
from itertools import pairwise, product

import pytest
import torch
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

import verbatim
from tests.tiny import make_sentencepiece, make_tokenizer


def make_other_byte_level():
    """It has tokens that hold part of a character, and one that holds parts of two."""
    backend = Backend.from_str(make_tokenizer().backend_tokenizer.to_str())
    backend.train_from_iterator(["你好世界 hello 👩\u200d🔬 abd"] * 9, trainers.BpeTrainer(vocab_size=268, **ALL_BYTES))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>", bos_token="<|endoftext|>")


ALL_BYTES = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
EXACT = {"bytes": make_tokenizer(), "other bytes": make_other_byte_level(), "fallback": make_sentencepiece()}
ALL = EXACT | {"no fallback": make_sentencepiece(False), "normalising": make_sentencepiece(False, nfkc=True)}
TEXTS = ["hello abc...", " two  spaces\n\nabc ", "你好世界", "مرحبا 👩\u200d🔬 สวัสดี", "a", "\ufffd"]


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def spelt(found):
    """Each chunk's bytes, once it is known that both sides have the same."""
    ours, theirs = found.student_pieces, found.teacher_pieces
    pairs = [(b"".join(ours[s0:s1]), b"".join(theirs[t0:t1])) for (s0, s1), (t0, t1) in found.chunks]
    assert all(a == b for a, b in pairs)
    assert all(s0 < s1 and t0 < t1 for (s0, s1), (t0, t1) in found.chunks)
    assert all(a[0][1] <= b[0][0] and a[1][1] <= b[1][0] for a, b in pairwise(found.chunks))
    return [text for text, _ in pairs]


def assert_smallest(found):
    for (s0, s1), (t0, t1) in found.chunks:
        ours = {len(b"".join(found.student_pieces[s0:end])) for end in range(s0 + 1, s1)}
        theirs = {len(b"".join(found.teacher_pieces[t0:end])) for end in range(t0 + 1, t1)}
        assert not ours & theirs - {0}


@pytest.mark.parametrize(("student", "teacher"), list(product(EXACT, repeat=2)))
def test_chunks_cover_all_of_a_text(student, teacher):
    student, teacher = EXACT[student], EXACT[teacher]
    for text in TEXTS:
        found = verbatim.align(student, encode(student, text), teacher)
        assert found.teacher_ids == encode(teacher, text)
        assert b"".join(spelt(found)) == text.encode()
        assert found.masked == 0
        assert_smallest(found)


@pytest.mark.parametrize(("student", "teacher"), list(product(ALL, repeat=2)))
def test_random_ids(student, teacher):
    rng, is_exact = random.Random(student + teacher), student in EXACT and teacher in EXACT
    student, teacher = ALL[student], ALL[teacher]
    common = encode(student, "hello abc 你好世界 ...")
    aligned = 0
    for _ in range(150):
        ids = [rng.choice(common) if rng.random() < 0.7 else rng.randrange(len(student) + 1) for _ in range(20)]
        found = verbatim.align(student, ids, teacher)
        aligned += len(b"".join(spelt(found)))
        assert_smallest(found)
        assert (len(found.student_pieces), len(found.teacher_pieces)) == (20, len(found.teacher_ids))
        for (s0, s1), (t0, t1) in found.chunks:  # by the tokenizers' own account
            ours, theirs = student.decode(ids[s0:s1]), teacher.decode(found.teacher_ids[t0:t1])
            assert ours.strip() == theirs.strip() or "\ufffd" in ours + theirs or ids[s0] == student.eos_token_id
        plain = [token for token in ids if token < len(student) and student.decode([token]).isascii()]
        if is_exact and plain[0] != student.bos_token_id:
            assert verbatim.align(student, plain, teacher).masked == 0
    assert aligned > 300


def test_the_sampled_ids_give_the_offsets():
    student, teacher = ALL["bytes"], ALL["fallback"]
    sampled = student.convert_tokens_to_ids(["h", "e", "l", "l", "o"])
    assert len(encode(student, "hello")) == 1
    assert verbatim.align(student, torch.tensor(sampled), teacher).chunks == [((0, 3), (0, 1)), ((3, 5), (1, 2))]


def test_equal_tokenizers_pass_the_ids_through():
    student = make_tokenizer()
    student.add_tokens(["<mod>"])
    ids = [*random.Random(0).choices(range(270), k=200), 270, 5]
    found = verbatim.align(student.backend_tokenizer, ids, make_tokenizer().backend_tokenizer)
    assert found.teacher_ids == [*ids[:200], *encode(ALL["bytes"], "<mod>"), 5]
    assert found.chunks[:200] == [((n, n + 1), (n, n + 1)) for n in range(200)]


def test_a_start_token_on_one_side_and_differing_end_tokens():
    student, teacher = ALL["fallback"], ALL["other bytes"]
    ids = [*student.encode("你好世界"), student.eos_token_id]
    found = verbatim.align(student, ids, teacher)
    assert (ids[0], found.masked) == (student.bos_token_id, 1)
    assert found.teacher_ids == [*encode(teacher, "你好世界"), teacher.eos_token_id]
    assert found.chunks[-1] == ((len(ids) - 1, len(ids)), (len(found.teacher_ids) - 1, len(found.teacher_ids)))
    assert b"".join(spelt(found)) == "你好世界".encode()
    assert verbatim.align(teacher, [teacher.eos_token_id], student).teacher_ids == [student.eos_token_id]


def test_a_tag_is_spelt_and_text_never_becomes_a_control_token():
    student, teacher = ALL["bytes"], ALL["other bytes"]
    ids = encode(student, "a<hypothesis>b<|endoftext|>")
    found = verbatim.align(student, ids, teacher)
    assert b"<hypothesis>" in spelt(found)
    assert teacher.eos_token_id not in found.teacher_ids
    assert (
        ALL["fallback"].eos_token_id
        not in verbatim.align(student, encode(student, "a</s>"), ALL["fallback"]).teacher_ids
    )


def test_a_tag_that_is_special_for_the_teacher_is_that_token():
    student, teacher = make_sentencepiece(), ALL["bytes"]
    student.add_tokens(["<hypothesis>"])
    assert verbatim.align(student, [len(student) - 1], teacher).teacher_ids == encode(teacher, "<hypothesis>")


def test_alignment_picks_up_after_invalid_bytes():
    student, teacher = ALL["bytes"], ALL["fallback"]
    ids = [*encode(student, "abc"), *encode(student, "好")[:2], *encode(student, " hello好"), encode(student, "好")[0]]
    found = verbatim.align(student, ids, teacher)
    assert (b"".join(spelt(found)), found.masked) == ("abc hello好".encode(), 3)


def test_what_a_normaliser_changes_or_a_vocabulary_lacks_is_masked():
    student = ALL["bytes"]
    found = verbatim.align(student, encode(student, "hello \ufb01 abc\n\n好 d."), ALL["normalising"])
    assert b"".join(spelt(found)) == b"hello  abc d."
    assert found.masked == 3 + 2 + 3


def test_bad_arguments_are_named():
    words = Backend(models.WordPiece({"a": 0, "[UNK]": 1}, unk_token="[UNK]"))
    words.decoder = decoders.WordPiece()
    for arguments, message in [
        ((ALL["bytes"], [1], words), "WordPiece cannot be aligned"),
        (("gpt2", [1], ALL["bytes"]), "expected a tokenizer"),
        ((ALL["bytes"], [[1]], ALL["bytes"]), "one sequence of integers"),
    ]:
        with pytest.raises(verbatim.InputError, match=message):
            verbatim.align(*arguments)
    assert verbatim.align(ALL["bytes"], [], ALL["fallback"]).chunks == []
