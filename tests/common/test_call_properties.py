"""What holds for every syntax of tool calls that is derived from a chat template, whatever a model writes."""

import functools
import json
import pickle
import random
import re

import pytest

from benchmarks.templates import stand_in, trl_templates
from common.chat.parsing import Parser
from common.chat.template import tool_call
from tests.common.test_templates import as_sampled
from tests.tiny import assistant, user

# One template for each syntax.
NAMES = [
    *("qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "gptoss", "glm4moe", "glm4_7"),
    *("deepseekv3_v2", "deepseekv3_v5", "mistral_medium_3_5"),
]
TYPES = {"port": "string", "days": "integer", "depth": "number", "more": "array"}
PARAMETERS = {"type": "object", "properties": {n: {"type": kind, "description": "It."} for n, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "It.", "parameters": PARAMETERS}}]
PIECES = [*"{}[]<>\"'\\,;:= \n\t\0", "é", "你", "\u2028", "\U0001f30a", "null", "007", "tide", '"name": ', "\\ud83d"]
LONG = 80_000


@functools.cache
def of(name):
    tokenizer = stand_in(trl_templates()[name])
    return tokenizer, Parser(tokenizer)


def parse(name, text):
    tokenizer, parser = of(name)
    return parser.parse(tokenizer.encode(text), [], TOOLS)


def written(name, *arguments):
    calls = [tool_call("tide", own, index) for index, own in enumerate(arguments)]
    tokenizer = of(name)[0]
    return tokenizer.text(as_sampled(tokenizer, [user("q"), assistant("") | {"tool_calls": calls}], TOOLS))


def made(parsed):
    return [call["function"]["arguments"] for call in parsed.message.get("tool_calls", [])]


def units(text):
    return re.findall(r"<[^<>\s]+>|\w+|.", text, re.DOTALL)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama3_1", '{"type": "function", "name": "tide", "parameters": {"port": "Leith"}}'),
        ("llama3_1", '{"name": "tide", "type": "function", "parameters": {"port": "Leith"}}'),
        ("llama3_1", '{\n "name": "tide",\n "parameters": {"port": "Leith"},\n "type": "function"\n}'),
        ("qwen2_5", '<tool_call>{"type":"function","name":"tide","arguments":{"port":"Leith"}}</tool_call>'),
    ],
)
def test_a_call_may_say_that_it_is_a_function(name, text):
    assert made(parse(name, text)) == [{"port": "Leith"}]
    twice = parse(name, f"{text}\n{text}")
    assert (made(twice), twice.message["content"]) == ([{"port": "Leith"}] * 2, "")


@pytest.mark.parametrize(
    ("text", "is_malformed"),
    [
        ('{"parameters": {"port": "Leith"}, "name": "tide"}', True),
        ('{"id": "1", "name": "tide", "parameters": {"port": "Leith"}}', True),
        ('{"type": "function", "function": {"name": "tide", "parameters": {"port": "Leith"}}}', True),
        ('{"name": "tide", "parameters": {}, "port": "Leith"}', True),
        ('{"type": "port", "name": "Leith", "topic": "tide"}', False),
    ],
)
def test_json_that_names_a_tool_is_never_taken_for_the_answer(text, is_malformed):
    parsed = parse("llama3_1", text)
    assert (bool(parsed.error), parsed.message) == (is_malformed, assistant(text))


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "deepseekv3_v2"])
def test_what_stands_before_the_last_call_is_not_lost(name):
    call = written(name, {"port": "Leith"})
    parsed = parse(name, f"One.{call}Two.{call}Three.")
    assert (made(parsed), parsed.message["content"]) == ([{"port": "Leith"}] * 2, "One.Two.Three.")
    assert parse(name, f"{call.replace('tide', '?')}So{call}Done.").error


@pytest.mark.parametrize("name", NAMES)
def test_what_the_template_writes_is_read_back(name):
    rng = random.Random(name)

    def text():
        return "a" + "".join(rng.choices(PIECES, k=rng.randrange(8))) + "z"

    def arguments():
        values = {"port": text(), "days": rng.randint(-(10**30), 10**30), "depth": rng.random()}
        values["more"] = [{text(): [text(), None], "type": "function"}, True]
        return dict(rng.sample(sorted(values.items()), rng.randrange(5)))

    for _ in range(30):
        calls = [arguments() for _ in range(1 if name in ("llama3_1", "gptoss") else rng.randint(1, 3))]
        assert made(parse(name, written(name, *calls))) == calls


@pytest.mark.parametrize("name", NAMES)
def test_a_damaged_turn_gives_calls_or_an_error_or_stays_text(name):
    rng, whole = random.Random(name), units(written(name, {"port": "Leith", "days": 2, "more": [{"a": 1.5}]}))
    outcomes = set()
    for _ in range(200):
        damaged = whole * rng.randint(1, 2)
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(damaged) + 1)
            damaged[at : at + rng.randrange(4)] = rng.choices(whole + PIECES, k=rng.randrange(3))
        parsed = parse(name, text := "".join(damaged))
        assert isinstance(parsed.message["content"], str) and all(isinstance(own, dict) for own in made(parsed))
        assert not parsed.error or parsed.message == assistant(text)
        outcomes.add((bool(made(parsed)), bool(parsed.error)))
    assert outcomes >= {(True, False), (False, True)}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("depth", [63, 64, 600, 20_000])
def test_arguments_that_are_too_deep_to_pass_on_are_an_error(name, depth):
    nested = "[" * depth + "]" * depth
    parsed = parse(name, written(name, {"more": [12345]}).replace("[12345]", nested))
    assert pickle.loads(pickle.dumps(made(parsed))) == ([{"more": json.loads(nested)}] if depth < 64 else [])
    assert bool(parsed.error) == (depth >= 64)


class AsText:
    """Stands for a tokenizer whose IDs are the text, as encoding megabytes would take most of a test's time."""

    def __init__(self, tokenizer):
        self._tokenizer = tokenizer

    def __getattr__(self, name):
        return str if name == "text" else getattr(self._tokenizer, name)


@pytest.mark.timeout(60)  # these texts would take many minutes in quadratic time
@pytest.mark.parametrize("name", [name for name in NAMES if name != "qwen3"])  # its calls are qwen2_5's
def test_time_is_linear_in_the_turn(name):
    rng, parser = random.Random(name), Parser(AsText(of(name)[0]))
    whole = units(written(name, {"port": "Leith", "days": 2}))
    blank = parser.parse("\n" * 200_000, [], TOOLS)
    assert not (blank.error or made(blank))
    for at in range(len(whole) + 1):
        # A run of one character, or a part of the call that is repeated without its end.
        for run in (rng.choice([" ", "\n", "\u3000", "\r\n\t"]), rng.choice("9a{[<,"), "".join(whole[at:][:8]) or "}"):
            text = "".join([*whole[:at], run * (LONG // len(run)), *rng.choice([whole[at:], []])])
            assert parser.parse(text, [], TOOLS).message["role"] == "assistant"


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "llama3_1"])
def test_a_huge_number_is_an_error_or_stays_text(name):
    parsed = parse(name, written(name, {"days": 12345}).replace("12345", digits := "9" * 10_000))
    assert made(parsed) == ([] if parsed.error else [{"days": digits}])


@pytest.mark.timeout(60)
def test_a_turn_may_have_very_many_calls():
    text = (written("qwen2_5", {"port": "Leith"}) + "\n" * 4000) * 4000
    assert made(Parser(AsText(of("qwen2_5")[0])).parse(text, [], TOOLS)) == [{"port": "Leith"}] * 4000
