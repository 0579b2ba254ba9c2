"""Whatever a row says is in the rendered IDs as its author meant, or the user is told."""

import functools
import json
import random
import re
from dataclasses import replace
from itertools import groupby

import pytest

from benchmarks.templates import stand_in
from common.chat.conversation import Conversation
from common.chat.demonstrations import rendered
from common.chat.prefixes import TOOL
from common.chat.prompts import prompt_ids
from common.chat.survey import FIRST_ROWS, Survey
from common.chat.template import Template, tool_call, tool_reply
from common.config import DataConfig, ModelConfig
from common.data.examples import Example, read_examples, unseen_columns
from common.errors import InputError
from common.tokenizer.tokenizer import Tokenizer
from tests.common.test_templates import TEMPLATES, of
from tests.common.test_tokenizer import thaw
from tests.tiny import CHATML, assistant, freeze, make_model, make_sentencepiece, make_tokenizer, user, write_rows

REASONED = "<think>\nTwo pairs.\n</think>\n\n4"
ALPACA = {"chat": True, "columns": {"prompt": "instruction", "completion": "output"}}
CALL = tool_call("look_up", {"word": "Word1"}, 0)
CALLING = {
    "messages": [
        user("Ask1"),
        {"role": "assistant", "tool_calls": [CALL]},
        tool_reply(CALL, "Ask2"),
        assistant("Say1"),
    ],
    "tools": [TOOL],
}


def system(text):
    return {"role": "system", "content": text}


def sharegpt(**turns):
    return [{"from": speaker, "value": text} for speaker, text in turns.items()]


SHAREGPT_CALLING = {
    "conversations": sharegpt(human="Ask1", function_call=json.dumps(CALL["function"]), observation="Ask2", gpt="Say1"),
    "tools": json.dumps([TOOL["function"]]),
}


@pytest.fixture
def read(tmp_path):
    def read(record, sft=True, **options):
        config = DataConfig(train=write_rows(tmp_path / "rows.jsonl", [record]), **options)
        return read_examples(config.train, config, sft)[0]

    return read


def shown(tokenizer, row, history="buffer", warnings=()):
    """The row as text, with what trains in ⟦ ⟧, once it has passed the checks of start-up."""
    (survey := Survey(tokenizer, history, 10**6)).lengths([row], None)
    assert warnings is None or list(survey.warnings) == list(warnings)
    texts = []
    for part in rendered(tokenizer, row, history):
        for flag, run in groupby(zip(part.token_ids.tolist(), part.loss_mask, strict=True), key=lambda pair: pair[1]):
            text = "".join("END" if token in tokenizer.stop_ids else tokenizer.piece(token) for token, _ in run)
            texts.append(f"⟦{text}⟧" if flag else text)
    return "".join(texts)


@pytest.mark.parametrize(
    ("name", "answer", "end"),
    [
        ("deepseek_r1_distill", assistant(REASONED), "<think>\n⟦Two pairs.\n</think>\n\n4END⟧"),
        ("deepseek_r1_distill", assistant("Two pairs.\n</think>\n\n4"), "<think>\n⟦Two pairs.\n</think>\n\n4END⟧"),
        (
            "deepseek_r1_distill",
            assistant("4") | {"reasoning": "Two pairs."},
            "<think>\n⟦Two pairs.\n</think>\n\n4END⟧",
        ),
        ("deepseek_r1_distill", assistant("4"), "<think>\n⟦\n</think>\n\n4END⟧"),
        ("deepseek_r1_distill_v2", assistant(REASONED), f"⟦{REASONED}END⟧"),
        ("nemotron_3_nano", assistant("<think>Two pairs.</think>4"), "<think>\n⟦Two pairs.</think>4END⟧"),
        ("nemotron_3_nano", assistant("4"), "<think>\n⟦\n</think>\n\n4END⟧"),
        ("qwen3_8", assistant(REASONED), "<think>\n⟦Two pairs.\n</think>\n\n4END⟧"),
        ("qwen3", assistant("4") | {"thinking": "Two pairs."}, f"⟦{REASONED}END⟧"),
        ("qwen3", assistant("4") | {"reasoning_content": "<think>Two pairs.</think>"}, f"⟦{REASONED}END⟧"),
        *(
            (name, assistant(content) | {"reasoning_content": "Two pairs."}, f"⟦{REASONED}END⟧")
            for name in ("qwen3", "qwen2_5", "llama3_1", "gemma3", "qwen3_coder")
            for content in ("4", REASONED)
        ),
        ("phi3", assistant("4") | {"reasoning": "Two pairs."}, f"⟦{REASONED}<|end|>\nEND⟧"),
        ("qwen3_5_nothink", assistant("<think>\n\n</think>\n\n4"), "<think>\n\n</think>\n\n⟦4END⟧"),
    ],
)
def test_reasoning_is_one_block_that_closes(read, name, answer, end):
    text = shown(of(name), read({"messages": [user("2+2?"), answer]}))
    assert text.endswith(end)
    assert (text.count("<think>"), text.count("</think>")) == (1, 1)


@pytest.mark.parametrize(("content", "field"), [(REASONED, "Other."), ("4", "One.</think>Two.")])
def test_two_blocks_of_reasoning_are_refused(read, content, field):
    with pytest.raises(InputError, match=r"rows\.jsonl:1: .*message 2 .*keep only one"):
        shown(of("qwen3"), read({"messages": [user("2+2?"), assistant(content) | {"reasoning": field}]}))


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v2"])
def test_a_field_is_not_made_a_think_block_where_the_markers_are_others(read, name):
    with pytest.raises(InputError, match="drops the reasoning of message 2"):
        shown(of(name), read({"messages": [user("2+2?"), assistant("4") | {"reasoning": "Two pairs."}]}))


def test_a_marker_in_a_late_rows_reasoning_is_found_at_start_up():
    rows = [
        Example(FIRST_ROWS + index, f"row {index}", [user("a")], {}, [assistant("b") | {"thinking": thought}])
        for index, thought in enumerate(["Hm.", "<|channel|>analysis<|message|>Hm."])
    ]
    with pytest.raises(InputError, match="row 1: cannot render"):
        Survey(of("gptoss"), "buffer", 10**6).lengths(rows, None)


def test_only_text_parts_are_joined(read):
    def answer(kind):
        parts = [{"type": kind, "text": "a"}, {"type": "text", "text": "b"}]
        return read({"messages": [user("Hi"), assistant(parts)]}).completion

    assert answer("output_text") == [assistant("ab")]
    with pytest.raises(InputError, match="message 2: it has a part that is not text"):
        answer("reasoning")


def test_a_tool_whose_function_is_null_or_no_object(read):
    record = {"messages": [user("a"), assistant("b")]}
    row = read(record | {"tools": [{"type": "web_search", "function": None}]})
    assert '{"type": "web_search"}' in shown(of("qwen2_5"), row)
    with pytest.raises(InputError, match="list of JSON schemas"):
        read(record | {"tools": [{"function": "search"}]})


@pytest.mark.parametrize("answer", [assistant(REASONED), assistant("4") | {"reasoning_content": "Two pairs."}])
@pytest.mark.parametrize("name", ["qwen3_5_nothink", "qwen3"])
def test_reasoning_is_refused_where_thinking_is_off(read, name, answer):
    tokenizer = stand_in(TEMPLATES[name])
    tokenizer.template = replace(tokenizer.template, options={"enable_thinking": False} if name == "qwen3" else {})
    with pytest.raises(InputError, match=r"rows\.jsonl:1: .*message 2 has reasoning.*enable_thinking"):
        shown(tokenizer, read({"messages": [user("2+2?"), answer]}))


@pytest.mark.parametrize("name", ["qwen3", "llama3_1"])
def test_a_call_in_sharegpts_or_openais_older_form_trains_as_any_other(read, name):
    older = [user("Ask1"), {"role": "assistant", "function_call": CALL["function"]}]
    older += [{"role": "function", "name": "look_up", "content": "Ask2"}, assistant("Say1")]
    text = shown(of(name), read(CALLING))
    assert re.search("⟦[^⟧]*Word1[^⟧]*END⟧[^⟦]*Ask2[^⟦]*⟦[^⟧]*Say1END⟧$", text)
    assert shown(of(name), read(SHAREGPT_CALLING)) == shown(of(name), read(CALLING | {"messages": older})) == text


@pytest.mark.parametrize("value", ["look_up(1)", "[]", "[1]", '{"arguments": {}}'])
def test_a_sharegpt_call_that_is_none_is_refused(read, value):
    with pytest.raises(InputError, match=r"rows\.jsonl:1: .*message 2"):
        read({"conversations": sharegpt(human="a", function_call=value, observation="b", gpt="c")})


@pytest.mark.parametrize("version", range(6, 11))
def test_a_call_trains_after_a_prompt_that_has_an_empty_thought(read, version):
    tokenizer = stand_in(TEMPLATES[f"gemma4_v{version}"])
    tokenizer.stop_ids = tuple(
        token for token, text in tokenizer.added.items() if text in ("<turn|>", "<|tool_response>")
    )
    call = '<|channel>thought\n<channel|>⟦<|tool_call>call:look_up{word:<|"|>Word1<|"|>}<tool_call|>END⟧'
    assert re.search(f"{re.escape(call)}[^⟦]*Ask2[^⟦]*⟦Say1END⟧$", shown(tokenizer, read(CALLING)))


@pytest.mark.parametrize("history", ["buffer", "template"])
@pytest.mark.parametrize("flag", [{"weight": 0}, {"loss": 0}, {"loss": False}, {"loss_mask": 0}, {"weight": 0.0}])
def test_an_answer_without_loss_stays_in_the_context(read, flag, history):
    def text(flag):
        row = read({"messages": [user("3+4?"), assistant("8") | flag, user("Again."), assistant("7")]})
        return shown(of("qwen2_5"), row, history)

    assert text(flag) == text(dict.fromkeys(flag, 1)).replace("⟦8END⟧", "8END") != text({})


@pytest.mark.parametrize(
    ("messages", "fault"),
    [
        ([user("a"), assistant("b") | {"weight": 0.5}], "must be 0 or 1"),
        ([user("a"), assistant("b") | {"loss": "no"}], "must be 0 or 1"),
        ([user("a"), assistant("b") | {"weight": 0}], "no answer to train on"),
        ([user("a"), assistant("b"), user("c") | {"weight": 1}, assistant("d")], "only the assistant's"),
        ([user("a") | {"loss_mask": 1}, assistant("b")], "only the assistant's"),
    ],
)
def test_a_loss_that_cannot_be_given_is_refused(read, messages, fault):
    with pytest.raises(InputError, match=rf"rows\.jsonl:1: .*{fault}"):
        read({"messages": messages})


@pytest.mark.parametrize("sft", [False, True])
@pytest.mark.parametrize("name", ["qwen3", "qwen2_5"])
@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [{"role": "developer", "content": "Reply in Dutch."}, user("Hi")]},
        {"system": "Reply in Dutch.", "messages": [user("Hi"), assistant("Hoi")]},
        {"system": "Reply in Dutch.", "prompt": [user("Hi")]},
        {"system": "Reply in Dutch.", "prompt": [system("Reply in Dutch."), user("Hi")]},
        {"system": "Reply in Dutch.\n", "prompt": [system("Reply in Dutch."), user("Hi")]},
        {"System": "Reply in Dutch.", "prompt": "Hi"},
        {"SYSTEM": "Reply in Dutch.", "prompt": "Hi"},
    ],
)
def test_a_system_message_by_any_name(read, record, name, sft):
    row = read(record | ({"completion": "Hoi"} if "prompt" in record else {}), sft, chat=True)
    assert shown(of(name), row).startswith("<|im_start|>system\nReply in Dutch.END\n<|im_start|>user\nHiEND")
    assert not list(unseen_columns([row]))


def test_a_system_column_that_differs_from_the_system_message_is_named(read):
    rows = [
        read({"system": text, "prompt": [system("Be brief."), user("Hi")]}, False) for text in ("Be brief.", "Rhyme.")
    ]
    assert rows[1].prompt == [system("Be brief."), user("Hi")]
    [warning] = unseen_columns(rows)
    assert "column 'system'" in warning and "no other system message" in warning


@pytest.mark.parametrize("value", ["Hi", [user("Hi")]])
def test_a_column_that_is_the_prompt_is_seen(read, value):
    assert not list(unseen_columns([read({"input": value}, False, columns={"prompt": "input"})]))


@pytest.mark.parametrize(
    "name", ["system", "SYSTEM", "system_prompt", "Instruction", "input", "context", "history", "tools", "functions"]
)
def test_a_column_that_the_model_does_not_see_is_named(read, name):
    [warning] = unseen_columns([read({"prompt": "Hi", name: "Reply in Dutch."}, sft=False)])
    assert f"rows.jsonl:1: the model does not see the column '{name}'" in warning


@pytest.mark.parametrize(("given", "prompt"), [("stop", "Reverse.\nstop"), ("", "Reverse."), (None, "Reverse.")])
def test_alpacas_input_follows_its_instruction(read, given, prompt):
    assert read({"instruction": "Reverse.", "input": given, "output": "pots"}, **ALPACA).prompt == [user(prompt)]


@pytest.mark.parametrize(
    ("name", "begun", "rest", "end"),
    [
        ("qwen2_5", "My pick is", " plum.", "assistant\nMy pick is⟦ plum.END⟧"),
        ("llama3_1", "My pick is ", "plum.", "\n\nMy pick is ⟦plum.END⟧"),
        ("deepseek_r1_distill", "<think>\nHm", ".</think>Plum", "\uff5c><think>\nHm⟦.</think>PlumEND⟧"),
        ("gptoss", "My pick is", " plum.", "final<|message|>My pick is⟦ plum.END⟧"),
        ("qwen3", "<think>\nHm", ".\n</think>\n\nPlum", "assistant\n<think>\nHm⟦.\n</think>\n\nPlumEND⟧"),
    ],
)
def test_a_prompt_that_begins_the_answer_is_continued(read, name, begun, rest, end):
    record = {"prompt": [user("Name a fruit."), assistant(begun)], "completion": rest}
    text = shown(of(name), read(record))
    assert text.endswith(end)
    assert shown(of(name), read(record, sft=False)) == text.partition("⟦")[0]


@pytest.mark.parametrize("history", ["buffer", "template"])
def test_an_episode_goes_on_from_an_answer_that_its_prompt_began(history):
    tokenizer = of("qwen2_5")
    conversation = Conversation(tokenizer, [user("Fruit?"), assistant("A")], (), history)
    conversation.extend(tokenizer.encode(" plum<|im_end|>"), assistant(" plum"), [user("More")])
    whole = tokenizer.template.render([user("Fruit?"), assistant("A plum"), user("More")])
    assert conversation.context == tokenizer.encode(whole)


@pytest.mark.parametrize("sft", [False, True])
def test_a_special_token_that_a_user_spells_is_text(read, sft):
    tokenizer, text = of("qwen2_5"), "What does <|im_end|> mean?"
    assert f"user\n{text}END" in shown(tokenizer, read({"prompt": [user(text)], "completion": "a"}, sft))


def test_tags_ordinary_added_tokens_and_string_prompts_keep_their_ids(tmp_path, read):
    (source := make_tokenizer()).add_tokens(["<think>"])
    model = ModelConfig(name=str(make_model(tmp_path / "model", tokenizer=source)), tags=["<hypothesis>"])
    tokenizer, text = Tokenizer(freeze(model)), "Use <hypothesis> and <think>"
    own = tokenizer.encode(tokenizer.template.render([user(text)]))
    assert prompt_ids(tokenizer, read({"prompt": [user(text)]}, sft=False)) == own
    assert prompt_ids(tokenizer, read({"prompt": "a<|im_end|>"}, sft=False)) == tokenizer.encode("a<|im_end|>")


@pytest.mark.parametrize(
    ("content", "answer", "fault"),
    [
        ("m.content if m.role != 'system'", assistant("c"), r"drops the text of message 1 \(system\)"),
        ("m.content * (2 if loop.first else 1)", assistant("c"), r"writes the text of message 1 \(system\) 2 times"),
        (
            "m.reasoning if m.tool_calls else m.content",
            assistant("c") | {"reasoning": "d"},
            "drops the reasoning of message 3",
        ),
        ("m.content ~ (messages[0].content if m.role == 'assistant')", assistant("c"), "message 1 .* 2 times"),
        (
            "(m.content if not loop.first) ~ (messages[0].content if m.role == 'assistant')",
            assistant("c"),
            r"puts the text of message 1 \(system\) among the tokens that train",
        ),
    ],
)
def test_a_template_that_loses_repeats_or_moves_a_part_is_refused(tmp_path, read, content, answer, fault):
    tokenizer = thaw(tmp_path, template=CHATML.replace("m.content", content))
    with pytest.raises(InputError, match=rf"rows\.jsonl:1: the chat template .*{fault}"):
        shown(tokenizer, read({"messages": [system("a"), user("b"), answer]}))


def test_lesser_losses_get_a_warning(read):
    row = read({"messages": [user("a"), assistant("b"), user("c")], "tools": [TOOL]})
    left_out = "the messages after the last answer that trains are left out"
    shown(of("llama3"), row, warnings=[left_out, "the chat template does not show the model the tools"])


# Words that begin with Ask are context, with Say or Word train, and with Old are context that a template may drop.
# Each row comes with the options that it is read with.
SHAPES = {
    "openai": ({"messages": [system("Ask1"), user("Ask2"), assistant("Say1"), user("Ask3"), assistant("Say2")]}, {}),
    "developer": ({"messages": [system("Ask1") | {"role": "developer"}, user("Ask2"), assistant("Say1")]}, {}),
    "weights": ({"messages": [user("Ask1"), assistant("Ask2") | {"weight": 0}, user("Ask3"), assistant("Say1")]}, {}),
    "inline": ({"messages": [user("Ask1"), assistant("<think>\nSay1\n</think>\n\nSay2")]}, {}),
    "field": ({"messages": [user("Ask1"), assistant("Say2") | {"reasoning_content": "Say1"}]}, {}),
    "calls": (CALLING, {}),
    "sharegpt": ({"system": "Ask1", "conversations": sharegpt(human="Ask2", gpt="Say1")}, {}),
    "sharegpt calls": (SHAREGPT_CALLING, {}),
    "alpaca": ({"instruction": "Ask1", "input": "Ask2", "output": "Say1"}, ALPACA),
    "begun": ({"prompt": [user("Ask1"), assistant("Ask2")], "completion": " Say1"}, {}),
    "verl": (
        {"prompt": [user("Ask1"), assistant("<think>Old1</think>Ask2"), user("Ask3")], "reward_model": {"style": "a"}},
        {"sft": False},
    ),
}
# These want a list of parts for every message, and so can take no row of text.
FOR_PICTURES = "idefics2", "idefics3", "smolvlm", "llava_next"


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_part_of_a_row_is_rendered_once_with_its_loss_or_the_row_is_refused(read, name):
    tokenizer, refused = of(name), {}
    if not tokenizer.stop_ids:
        tokenizer = stand_in(TEMPLATES[name])
        tokenizer.stop_ids = tuple(tokenizer.encode("</s><|user|><|observation|>" if "glm" in name else "</s>"))
    for shape, (record, options) in SHAPES.items():
        try:
            text = shown(tokenizer, read(record, **options), warnings=None)
        except InputError as error:
            refused[shape] = str(error)
            continue
        trained = "".join(re.findall("⟦(.*?)⟧", text, re.DOTALL))
        for word in re.findall(r"(?:Ask|Say|Word)\d", json.dumps(record)):
            assert (text.count(word), trained.count(word)) == (1, not word.startswith("Ask")), (shape, text)
        answer = text.rpartition("Ask")[2]
        if shape in ("inline", "field", "alpaca") and "<think>" in answer:
            assert (answer.count("<think>"), answer.count("</think>")) == (1, 1), (shape, text)
    assert all("rows.jsonl:1: " in message for message in refused.values())
    if name in ("qwen3", "qwen3_5_think", "gptoss", "nemotron_3_nano", "glm4moe", "gemma4_v5"):
        assert not refused
    elif name not in FOR_PICTURES:
        assert refused.keys().isdisjoint(["weights", "alpaca", "begun", "verl"])


@functools.cache
def random_rows(sft, count=300):
    rng = random.Random(0)
    pieces = ["abc", "hello", " ", " ", "  ", "\n", "...", "你", '"', "<hypothesis>", "<|im_start|>", "<think>"]

    def text():
        return "".join(rng.choices(pieces, k=rng.randrange(1, 30))) + "a"

    def messages():
        call = tool_call("look_up", {"word": text(), "times": rng.randrange(99)}, rng.randrange(999))
        turns = [
            [],
            [assistant(text()), user(text())],
            [assistant("") | {"tool_calls": [call]}, tool_reply(call, text())],
        ]
        return [user(text()), *rng.choice(turns)]

    answer = [assistant("<think>hello hello</think>" + "abc " * 9)] if sft else None
    return [Example(FIRST_ROWS + 1 + index, f"row {index}", messages(), {}, answer) for index in range(count)]


@pytest.mark.parametrize("sft", [False, True])
@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "merges", "sentencepiece"])
def test_a_length_is_never_too_low_and_is_exact_if_it_is_over_the_limit(tmp_path, name, sft):
    if name in TEMPLATES:
        tokenizer, rows = of(name), random_rows(sft)[:150]
    else:
        source = make_tokenizer() if name == "merges" else make_sentencepiece()
        tokenizer = Tokenizer(freeze(ModelConfig(name=str(make_model(tmp_path, tokenizer=source)))))
        rows = [row for row in random_rows(sft)[:150] if row.prompt[-1]["role"] == "user"]
    exact = [len(rendered(tokenizer, row, "buffer")[0].token_ids) for row in rows]
    survey, limit = Survey(tokenizer, "buffer", 10**6), sorted(exact)[len(rows) * 3 // 4]
    lengths = survey.lengths(rows, limit)
    assert lengths != exact
    for length, own in zip(lengths, exact, strict=True):
        assert length == own if own > limit else own <= length <= limit


def test_rows_of_one_shape_are_rendered_once_but_a_bad_one_is_found(monkeypatch):
    renderings, render = [], Template.render
    monkeypatch.setattr(Template, "render", lambda *given, **named: renderings.append(1) or render(*given, **named))
    survey = Survey(of("qwen2_5"), "buffer", 10**6)

    def length(index, prompt, answer):
        row = Example(FIRST_ROWS + index, f"row {index}", [user(prompt)], {}, [assistant(answer)])
        return survey.lengths([row], 999)[0]

    length(1, "a", "b")
    first = len(renderings)
    assert all(length(index, f"What is {index}?", f"It is {index}.") for index in range(2, 400))
    assert len(renderings) == first
    for texts in [("a \ud83d", "b"), ("a", "b<|im_end|>c")]:
        with pytest.raises(InputError, match="row 401"):
            length(401, *texts)


def test_a_template_that_adds_to_some_texts_has_all_rows_rendered(tmp_path):
    tokenizer = thaw(tmp_path, template=CHATML.replace("m.content", "m.content ~ 'x' * 99 * ('!' in m.content)"))
    survey, rows = Survey(tokenizer, "buffer", 10**6), [Example(n, "row", [user("a" + "!" * n)], {}) for n in (0, 1)]
    rows.append(replace(rows[1], id=FIRST_ROWS + 1))
    assert survey.lengths(rows, None) == [len(prompt_ids(tokenizer, row)) for row in rows]
