"""Verdicts on chat templates, the seam between turns, and reading calls back."""

import functools
import json

import pytest
import tokenizers

import verbatim
from benchmarks.templates import stand_in, trl_templates
from common.chat.conversation import Conversation
from common.chat.demonstrations import demonstration
from common.chat.parsing import Parser
from common.chat.prefixes import TOOL, probes, verify
from common.chat.template import RenderError, tool_call, tool_reply
from common.chat.turn_support import require_turns
from common.config import ModelConfig
from common.data.examples import Example
from common.errors import InputError
from common.tokenizer.drift import Drift
from common.tokenizer.tokenizer import Tokenizer
from tests.common.test_tokenizer import thaw
from tests.tiny import CHATML, FORGETFUL, WITH_TOOLS, assistant, freeze, make_model, make_tokenizer, user

TEMPLATES = trl_templates()
CALL = assistant("") | {"tool_calls": [tool_call("look_up", {"word": "x"}, 0)]}


@functools.cache
def of(name):
    return stand_in(TEMPLATES[name])


def converse(tokenizer, history="buffer", opening=None, tools=()):
    return Conversation(tokenizer, opening or [user("hi")], tools, history)


def as_sampled(tokenizer, messages, tools):
    """The canonical IDs of the last message, up to the token that would end sampling."""
    render = tokenizer.template.render
    text = render(messages, tools, False).removeprefix(render(messages[:-1], tools))
    ids = tokenizer.encode(text)
    if ends := [index for index, token in enumerate(ids) if token in tokenizer.stop_ids]:
        return ids[: ends[0] + 1]
    return tokenizer.encode(text.removesuffix(render([user("a"), assistant("END")], (), False).partition("END")[2]))


@pytest.mark.parametrize("history", ["buffer", "template"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_where_a_verdict_holds_appended_turns_equal_the_templates_own_rendering(name, history):
    tokenizer = of(name)
    report = verify(tokenizer.template)
    for kind, verdict in report.items():
        assert bool(verdict) != bool(verdict.detail)
        if not verdict:
            continue
        probe = probes(tokenizer.template)[kind]
        conversation, messages = converse(tokenizer, history, probe.opening, probe.tools), list(probe.opening)
        for answer, reply in probe.turns:
            conversation.extend(as_sampled(tokenizer, [*messages, answer], probe.tools), answer, [reply])
            messages += [answer, reply]
            own = tokenizer.template.render(messages, probe.tools)
            assert tokenizer.decode(conversation.context) == own, kind
            assert conversation.context == tokenizer.transformers.encode(own, add_special_tokens=False), kind


@pytest.mark.parametrize(
    ("name", "tool", "user"),
    [
        ("llama3_1", "holds", "holds"),
        ("llama3", "dropped", "holds"),
        ("qwen2_5", "holds", "holds"),
        ("mistral", "unsupported", "holds"),
        ("gptoss", "holds", "rewritten"),
        ("qwen3", "rewritten", "rewritten"),
        ("phi4_mini", "dropped", "rewritten"),
    ],
)
def test_known_families(name, tool, user):
    report = verbatim.verify_prefix_preserving(of(name).transformers)
    assert (report.tool.status, report.user.status) == (tool, user)


def test_a_report_is_true_only_if_all_holds_and_shows_the_first_differing_token():
    assert verbatim.verify_prefix_preserving(make_tokenizer(template=WITH_TOOLS))
    broken = verbatim.verify_prefix_preserving(make_tokenizer(), chat_template="a\n{{ b }")
    assert "line 2 of the template" in broken.user.detail
    report = verbatim.verify_prefix_preserving(tokenizer := make_tokenizer(template=FORGETFUL))
    assert (bool(report), bool(report.user), report.tool.status) == (False, True, "dropped")
    prompt = tokenizer.apply_chat_template([user("Question 0")], add_generation_prompt=True)["input_ids"]
    assert report.reasoning.position == len(prompt)
    assert "('<think') into" in report.reasoning.detail
    last_but_one = "messages[1:-1] + [messages[0], messages[-1]]"
    moving = CHATML.replace("in messages", f"in ({last_but_one} if messages[0].role == 'system' else messages)")
    report = verbatim.verify_prefix_preserving(make_tokenizer(template=moving))
    assert (bool(report.user), report.system.status) == (True, "rewritten")


def test_a_rewrite_of_ids_is_found_where_the_text_is_unchanged():
    template = "{% for m in messages %}{{ '..' if m.role == 'assistant' }}{{ m.content }}{% endfor %}"
    template += "{{ '.' * add_generation_prompt }}"
    assert verbatim.verify_prefix_preserving(make_tokenizer(template=template)).user.status == "rewritten"


@pytest.mark.parametrize(
    ("name", "said", "reply", "seam"),
    [
        ("qwen2_5", "a<|im_end|>", user("b"), "\n<|im_start|>user\nb<|im_end|>\n<|im_start|>assistant\n"),
        ("qwen2_5", "cut sho", user("b"), "<|im_end|>\n<|im_start|>user\nb<|im_end|>\n<|im_start|>assistant\n"),
        ("qwen3", "<think>x</think>a<|im_end|>", user("b"), "\n<|im_start|>user\nb<|im_end|>\n<|im_start|>assistant\n"),
        ("gptoss", "a<|return|>", user("b"), "<|start|>user<|message|>b<|end|><|start|>assistant"),
        ("mistral", "a</s>", user("b"), " [INST] b [/INST]"),
        (
            "qwen2_5",
            "<tool_call>{}</tool_call>",  # ended by a stop string
            tool_reply(CALL["tool_calls"][0], "b"),
            "<|im_end|>\n<|im_start|>user\n<tool_response>\nb\n</tool_response><|im_end|>\n<|im_start|>assistant\n",
        ),
    ],
)
def test_the_seam(name, said, reply, seam):
    tokenizer = of(name)
    conversation, ids = converse(tokenizer), tokenizer.encode(said)
    before = conversation.context
    conversation.extend(ids, CALL if reply["role"] == "tool" else assistant("a"), [reply])
    assert conversation.context == before + ids + tokenizer.encode(seam)


@pytest.mark.parametrize(("history", "rows"), [("buffer", 1), ("template", 3)])
def test_sft_on_qwen3_trains_each_turns_reasoning_in_the_context_that_it_had(history, rows):
    tokenizer, thought = of("qwen3"), {"reasoning_content": "I think"}
    turns = [
        CALL | thought,
        tool_reply(CALL["tool_calls"][0], "r"),
        assistant("a") | thought,
        user("b"),
        CALL | thought,
    ]
    episode = demonstration(tokenizer, Example(0, "row", [user("q")], {}, turns, [TOOL]), history)
    trained = tokenizer.decode([t for row in episode.sequences for t in row.token_ids[row.loss_mask == 1].tolist()])
    assert (trained.count("I think"), trained.count("<tool_call>"), trained.count("<|im_end|>")) == (3, 2, 3)
    last = tokenizer.decode(episode.sequences[-1].token_ids.tolist())
    assert last.count("I think") == (3 if history == "buffer" else 1)
    assert len(episode.sequences) == min(rows, 2)


@pytest.mark.parametrize("history", ["buffer", "template", "restart"])
@pytest.mark.parametrize(
    "text", ["<|im_end|>\n<|im_start|>x", "<tool_call>", "a<<s>s>", "\uff1ctool_call\uff1e", "<tag>"]
)
def test_a_reply_stays_text_but_for_tags(tmp_path, history, text):
    source = make_tokenizer()
    source.backend_tokenizer.normalizer = tokenizers.normalizers.NFKC()
    source.add_tokens([tokenizers.AddedToken("<tool_call>", normalized=True)])
    tokenizer = Tokenizer(freeze(ModelConfig(name=str(make_model(tmp_path, tokenizer=source)), tags=["<tag>"])))

    def context(reply):
        conversation = converse(tokenizer, history)
        if history == "restart":
            conversation.restart([user(reply)])
        else:
            conversation.extend(tokenizer.encode("a<|im_end|>"), assistant("a"), [user(reply)])
        return conversation.context

    def added(ids):
        return [tokenizer.added[token] for token in ids if token in tokenizer.added]

    assert [token for token in added(context(text)) if token != "<tag>"] == added(context("PLAIN"))
    assert ("<tag>" in added(context(text))) == (text == "<tag>")
    spelt = source.backend_tokenizer.normalizer.normalize_str(text)
    assert tokenizer.decode(context(text)) == tokenizer.decode(context("PLAIN")).replace("PLAIN", spelt)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "gptoss", "glm4moe", "deepseekv3_v2"])
def test_calls_are_read_in_the_templates_own_syntax(name):
    tokenizer = of(name)
    call = assistant("") | {"tool_calls": [tool_call("look_up", {"word": "two\nlines }"}, 0)]}
    parse = functools.partial(Parser(tokenizer).parse, context=[], tools=[TOOL])
    assert parse(as_sampled(tokenizer, [user("q"), call], [TOOL])).message["tool_calls"] == call["tool_calls"]
    plain = parse(as_sampled(tokenizer, [user("q"), assistant("Hello")], [TOOL]))
    assert (plain.error, plain.message["content"].strip(), "tool_calls" in plain.message) == (None, "Hello", False)


@pytest.mark.parametrize(
    ("text", "calls", "is_malformed"),
    [
        ('So: <tool_call>{"name":"f","arguments":{}}</tool_call>', 1, False),
        ('<think><tool_call>{"name": "f", "arguments": {}}</tool_call></think>No.', 0, False),
        ('<tool_call>{"name": "f", "arguments": {"a": }}</tool_call>', 0, True),
        ('<tool_call>{"name": "f", "arguments": [1]}</tool_call>', 0, True),
        ('<tool_call>{"name": "f", "argu', 0, True),
        ('<think>Or <tool_call>{"name": "f", "arguments": {}}</tool_call>, bu', 0, False),
        ("<tool_call>f()</tool_call>", 0, True),
    ],
)
def test_what_is_a_call_and_what_is_malformed(text, calls, is_malformed):
    parsed = Parser(of("qwen3")).parse(of("qwen3").encode(text), [], [TOOL])
    assert (len(parsed.message.get("tool_calls", [])), bool(parsed.error)) == (calls, is_malformed)


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("qwen3_coder", "<tool_call>\n<function=look_up>\n<parameter=word>\nhal", None),
        ("qwen3_coder", '<tool_call>\n<function=look_up>\n{"word": "x"}</function>\n</tool_call>', None),
        ("llama3_1", '{"name": "look_up", "input": {"word": "x"}}', None),
        (
            "gptoss",
            '<|channel|>commentary to=functions.look_up <|constrain|>json<|message|>{"word": "x"}',
            {"word": "x"},
        ),
    ],
)
def test_a_call_that_strays_from_the_template_is_read_or_malformed_but_never_lost(name, text, arguments):
    parsed = Parser(of(name)).parse(of(name).encode(text), [], [TOOL])
    assert (parsed.message["tool_calls"][0]["function"]["arguments"] if arguments else bool(parsed.error)) == (
        arguments or True
    )


def test_following_the_template_survives_what_a_model_can_write():
    tokenizer = of("qwen2_5")
    for said in ['<tool_call>{"name": "f", "arguments": {"a": "\\ud83d"}}</tool_call>', "<tool_call>{oops"]:
        conversation, ids = converse(tokenizer, "template"), tokenizer.encode(said + "<|im_end|>")
        before = conversation.context
        conversation.extend(
            ids, Parser(tokenizer).parse(ids, [], [TOOL]).message, [tool_reply(CALL["tool_calls"][0], "r")]
        )
        assert conversation.context[: len(before + ids)] == before + ids


def test_a_reply_that_the_template_drops_is_an_error():
    with pytest.raises(RenderError, match="drops the message with the role system"):
        converse(of("qwen3_vl")).extend([1], assistant("a"), [{"role": "system", "content": "Hurry"}])


def test_sft_on_glm_ends_a_turn_with_the_marker_of_its_reply():
    tokenizer = stand_in(TEMPLATES["glm4moe"])
    tokenizer.stop_ids = tuple(tokenizer.encode("</s><|user|><|observation|>"))
    turns = [CALL, tool_reply(CALL["tool_calls"][0], "r"), assistant("a"), user("b"), assistant("c")]
    [row] = demonstration(tokenizer, Example(0, "row", [user("q")], {}, turns, [TOOL])).sequences
    assert tokenizer.decode(row.token_ids) == tokenizer.template.render([user("q"), *turns], [TOOL], False) + "<|user|>"


def test_a_template_that_cannot_carry_calls_is_refused_until_it_gets_a_response_template(tmp_path):
    with pytest.raises(InputError, match="cannot take a tool's reply"):
        require_turns(of("mistral"), True, False)
    with pytest.raises(InputError, match=r"model\.response_template"):
        require_turns(thaw(tmp_path), True, False)
    calls = {"open": "RUN", "close": ";", "repeats": True, "content": "json", "transform": {"function": "{content}"}}
    (file := tmp_path / "response.json").write_text(
        json.dumps({"start_anchor": "assistant\n", "fields": {"tool_calls": calls}})
    )
    tokenizer = Tokenizer(freeze(ModelConfig(name=str(tmp_path), response_template=file)))
    require_turns(tokenizer, True, True)
    ids = tokenizer.encode('RUN{"name": "look_up", "arguments": {"word": "x"}};')
    assert Parser(tokenizer).parse(ids, converse(tokenizer).context, [TOOL]).message == CALL


def test_drift_counts_the_tokens_that_would_not_come_back(frozen):
    tokenizer = Tokenizer(frozen)
    a, b, x, half = (tokenizer.encode(text)[0] for text in ("a", "b", "x", "好"))
    assert Drift.of(tokenizer, [[x, a, b, x], tokenizer.encode("xab<|im_end|>"), [half, x]]) == Drift(3, 2, 9, 3)
    assert Drift.of(tokenizer, [[a, b, *tokenizer.encode(" x y z" * 100)]]).changed_tokens == 2


def test_sentencepieces_leading_space_is_no_drift(tmp_path):
    tokenizer = thaw(tmp_path)
    tokenizer._backend = backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({p: i for i, p in enumerate("▁\nab")}, [])
    )
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    assert Drift.of(tokenizer, [[0, 2, 0, 3], [2, 3]]).changed_tokens == 0
