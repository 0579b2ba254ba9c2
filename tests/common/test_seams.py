"""Seeded properties of the seam between turns: it never crashes, keeps what was sampled, and does linear work."""

import random

import pytest

from common.chat.conversation import Conversation
from common.chat.demonstrations import demonstration
from common.chat.prefixes import TOOL
from common.chat.template import RenderError, Template, tool_call, tool_reply
from common.data.examples import Example
from common.errors import InputError
from common.tokenizer.tokenizer import Tokenizer
from tests.common.test_templates import CALL, as_sampled, of
from tests.common.test_tokenizer import thaw
from tests.tiny import WITH_TOOLS, assistant, user

NAMES = "qwen2_5", "qwen3", "llama3_1", "gptoss", "gemma4_v10", "mistral_large_4", "deepseekv3", "nemotron_3_nano"
PIECES = "a", "word ", " ", "\n", "\0", "你", "\ud83d", '"', "\\", "{", "}}", "{%", "<", "<think>", "</think>", "7" * 30


def random_turns(rng, tokenizer, count):
    pieces = [*PIECES, *tokenizer.added.values()]

    def text():
        return "".join(rng.choices(pieces, k=rng.choice([0, 1, 3, 12])))

    for _ in range(count):
        calls = [tool_call("look_up", {"word": text()}, n) for n in range(rng.choice([0, 0, 1, 2]))]
        answer = assistant(text()) | ({"tool_calls": calls} if calls else {})
        others = [[user(text())], [user(text()), user(text())], [], [tool_reply(CALL["tool_calls"][0], text())]]
        yield answer, [tool_reply(call, text()) for call in calls] or rng.choice(others)


@pytest.mark.parametrize("history", ["buffer", "template"])
@pytest.mark.parametrize("name", NAMES)
def test_any_turn_is_taken_or_refused_and_the_buffer_keeps_what_was_sampled(name, history):
    tokenizer, taken = of(name), 0
    for seed in range(20):
        rng = random.Random(seed)
        conversation = Conversation(tokenizer, [user("Hi")], [TOOL], history)
        for answer, replies in random_turns(rng, tokenizer, 4):
            ids = rng.choices(range(256 + len(tokenizer.added)), k=rng.randrange(1, 9))
            before = conversation.context + ids
            try:
                conversation.extend(ids, answer, replies)
            except RenderError:  # which ends that episode, with a message
                break
            assert history == "template" or conversation.context[: len(before)] == before, seed
            taken += 1
    assert taken >= 10


@pytest.mark.parametrize("name", NAMES)
def test_any_written_episode_trains_or_is_refused_by_its_place(name):
    tokenizer, refusals = of(name), []
    for seed in range(40):
        rng = random.Random(seed)
        turns = [message for answer, replies in random_turns(rng, tokenizer, 2) for message in (answer, *replies)]
        row = Example(0, "rows.jsonl:1", [user("Hi"), *[assistant("So")][: seed % 2]], {}, turns, [TOOL])
        try:
            sequences = demonstration(tokenizer, row, rng.choice(["buffer", "template"])).sequences
        except InputError as error:
            refusals.append(str(error))
        else:
            assert all(part.loss_mask[-1] and part.token_ids[-1] in tokenizer.stop_ids for part in sequences), seed
    assert len(refusals) < 40
    assert all(message.startswith("rows.jsonl:1: ") for message in refusals)


@pytest.fixture
def work(monkeypatch):
    """Counts the characters that are rendered and encoded."""
    sizes, render = [], Template.render

    def counted(method):
        return lambda self, text, *rest: sizes.append(len(text)) or method(self, text, *rest)

    def rendering(*given, **named):
        sizes.append(len(text := render(*given, **named)))
        return text

    monkeypatch.setattr(Template, "render", rendering)
    for name in ("encode", "encode_continuation", "spans"):
        monkeypatch.setattr(Tokenizer, name, counted(getattr(Tokenizer, name)))

    def work(tokenizer, turns):
        sizes.clear()
        conversation = Conversation(tokenizer, [user("Hi")], (), "buffer")
        for answer, replies in turns:
            conversation.extend(tokenizer.encode("a<|im_end|>"), answer, replies)
        return sum(sizes)

    return work


@pytest.mark.parametrize("piece", ["a", "\n", "<|im_end|>", "<|im_", "<think>", "7"])
def test_work_is_linear_in_the_length_of_a_reply(work, piece):
    short, long = (work(of("qwen3"), [(assistant("a"), [user(piece * count)])]) for count in (200, 2000))
    assert short < long <= 11 * short


def test_work_is_linear_in_the_number_of_replies(work):
    reply = tool_reply(CALL["tool_calls"][0], "b")
    few, many = (work(of("qwen3"), [(CALL, [reply] * count)]) for count in (30, 300))
    assert few < many <= 11 * few


def test_work_is_linear_in_the_number_of_turns(work):
    turns = [(assistant("a"), [user("b" * 50)]), (CALL, [tool_reply(CALL["tool_calls"][0], "c" * 50)])]
    few, many = (work(of("qwen3"), turns * count) for count in (10, 100))
    assert few < many <= 13 * few


@pytest.mark.parametrize("role", ["user", "tool"])
def test_a_template_that_numbers_its_turns_keeps_its_count(tmp_path, role):
    number = "{{ loop.index if m.role == 'ROLE' }}".replace("ROLE", role)
    tokenizer = thaw(tmp_path, template=WITH_TOOLS.replace("{{ m.role }}", "{{ m.role }}" + number))
    messages, plain = [user("Hi")], (assistant("a"), user("b"))
    conversation = Conversation(tokenizer, messages, (), "buffer")
    for answer, reply in [plain] * 9 + [(CALL, tool_reply(CALL["tool_calls"][0], "c")), plain] * 4:
        conversation.extend(as_sampled(tokenizer, [*messages, answer], ()), answer, [reply])
        messages += [answer, reply]
    assert tokenizer.decode(conversation.context) == tokenizer.template.render(messages)


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "mistral_medium_3_5", "deepseekv3_v4"])
def test_a_seam_from_recent_turns_equals_that_from_all_turns(name):
    tokenizer, rng, messages = of(name), random.Random(0), [user("Hi")]
    conversation = Conversation(tokenizer, messages, [TOOL], "buffer")
    whole = Conversation(tokenizer, messages, [TOOL], "buffer")
    for number in range(20):
        call = tool_call("look_up", {"word": "x"}, number)
        turns = [(assistant("a"), user("b")), (assistant("") | {"tool_calls": [call]}, tool_reply(call, "c"))]
        answer, reply = rng.choice(turns)
        conversation.extend(tokenizer.encode("a"), answer, [reply])
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("common.chat.conversation.counts_turns", lambda _: True)
            whole.extend(tokenizer.encode("a"), answer, [reply])
    assert conversation.context == whole.context
