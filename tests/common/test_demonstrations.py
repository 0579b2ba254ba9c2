"""Which tokens SFT trains, and its loss."""

from itertools import groupby

import pytest
import torch
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from common.chat.demonstrations import demonstration
from common.chat.prompts import prompt_ids
from common.chat.survey import Survey
from common.config import DataConfig
from common.data.examples import read_examples
from common.errors import InputError, RunError
from common.trajectory import from_table, to_table
from tests.common.test_tokenizer import thaw
from tests.tiny import (
    CHATML,
    FORGETFUL,
    TAGS,
    WITH_TOOLS,
    assistant,
    own_logprobs,
    start_stage,
    user,
    write_rows,
    written_groups,
)

NO_END = "{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}{{ 'assistant: ' * add_generation_prompt }}"
OPENS_REASONING = CHATML.replace("assistant\n{% endif", "assistant\n<think>{% endif")


def read(tmp_path, record, **options):
    path = write_rows(tmp_path / "rows.jsonl", [record])
    config = DataConfig(train=path, **options)
    return read_examples(config.train, config, with_answers=True)[0]


def marked(tokenizer, row, history="template"):
    """Each sequence as text, with what trains in braces."""
    texts = []
    for part in demonstration(tokenizer, row, history).sequences:
        stretches = groupby(zip(part.token_ids.tolist(), part.loss_mask, strict=True), key=lambda pair: pair[1])
        pieces = [(flag, tokenizer.transformers.decode([token for token, _ in run])) for flag, run in stretches]
        texts.append("".join(f"{{{text}}}" if flag else text for flag, text in pieces))
    return [text.replace("<|im_start|>", "[").replace("<|im_end|>", "]").replace("\n", " ") for text in texts]


@pytest.mark.parametrize(
    ("template", "record", "expected"),
    [
        (CHATML, {"prompt": "a", "completion": "b"}, ["a{b]}"]),
        (CHATML, {"prompt": "a", "completion": "b<|im_end|>"}, ["a{b]}"]),
        (CHATML, {"prompt": [user("a")], "completion": "b"}, ["[user a] [assistant {b]}"]),
        (
            CHATML,
            {"messages": [user("a"), assistant("b"), user("c"), assistant("d"), user("e")]},
            ["[user a] [assistant {b]} [user c] [assistant {d]}"],
        ),
        (
            CHATML,
            {"prompt": [user("a"), assistant("b"), user("c")], "completion": [assistant("d")]},
            ["[user a] [assistant b] [user c] [assistant {d]}"],
        ),
        (
            FORGETFUL,
            {"messages": [user("a"), assistant("x</think>b"), user("c"), assistant("y</think>d")]},
            ["[user a] [assistant {x</think>b]}", "[user a] [assistant b] [user c] [assistant {y</think>d]}"],
        ),
        (NO_END, {"messages": [user("a"), assistant("b")]}, ["user: aassistant: {b]}"]),
        (OPENS_REASONING, {"messages": [user("a"), assistant("d")]}, ["[user a] [assistant <think>{</think>d]}"]),
        (
            CHATML.replace("<|im_end|>", "<s>"),
            {"prompt": [user("a")], "completion": "b"},
            ["[user a<s> [assistant {b]}"],
        ),
    ],
)
def test_the_loss_is_on_the_assistants_tokens_and_their_end_token(tmp_path, template, record, expected):
    assert marked(thaw(tmp_path, template=template), read(tmp_path, record)) == expected


def test_by_default_the_buffer_keeps_earlier_reasoning(tmp_path):
    row = read(tmp_path, {"messages": [user("a"), assistant("x</think>b"), user("c"), assistant("y</think>d")]})
    expected = ["[user a] [assistant {x</think>b]} [user c] [assistant {y</think>d]}"]
    assert marked(thaw(tmp_path, template=FORGETFUL), row, "buffer") == expected


def test_tool_calls_train_and_their_results_do_not(tmp_path):
    call = assistant("") | {"tool_calls": [{"type": "function", "function": {"name": "f", "arguments": "{}"}}]}
    row = read(tmp_path, {"messages": [user("a"), call, {"role": "tool", "content": "b"}, assistant("c")]})
    [text] = marked(thaw(tmp_path, template=WITH_TOOLS), row, "buffer")
    assert text.endswith('[assistant {<tool_call>{"name": "f", "arguments": {}}</tool_call>]} [tool b] [assistant {c]}')
    with pytest.raises(InputError, match="drops the tool call of message 2"):
        Survey(thaw(tmp_path), "buffer", 10**6).lengths([row], None)


def test_an_answer_follows_the_ids_that_sampling_would_be_given(tmp_path):
    tokenizer, row = thaw(tmp_path, bos=True), read(tmp_path, {"prompt": "a", "completion": "bc"})
    [part] = demonstration(tokenizer, row).sequences
    assert part.token_ids[part.loss_mask == 0].tolist() == prompt_ids(tokenizer, row)
    assert len(tokenizer.encode("abc")) == 1


def test_an_answer_gets_no_leading_space_from_sentencepiece(tmp_path):
    tokenizer = thaw(tmp_path)
    backend = Backend(models.BPE({piece: index for index, piece in enumerate("▁\nab")}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer._backend = PreTrainedTokenizerFast(tokenizer_object=backend).backend_tokenizer
    assert (tokenizer.encode("ab"), tokenizer.encode_continuation("ab")) == ([0, 2, 3], [2, 3])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a"}, "no column 'completion'.*'messages', 'text', or 'prompt' and 'completion'"),
        ({"prompt": "a", "completion": ""}, ":1: the completion is missing"),
        ({"prompt": "a", "completion": 7.5}, ":1: a completion is a string"),
        ({"prompt": "a", "completion": [assistant("b")]}, "data.chat"),
        ({"messages": [user("a")]}, ':1: .*"assistant" answers'),
        ({"messages": "a"}, ":1: .*must be a list"),
        ({"messages": [user("a"), assistant("b<|im_end|>c")]}, ":1: an answer goes on after the end token"),
    ],
)
def test_a_row_without_a_usable_answer_is_named(tmp_path, record, message):
    with pytest.raises(InputError, match=message):
        demonstration(thaw(tmp_path), read(tmp_path, record))


@pytest.mark.parametrize("budget", [1, 1000])
def test_the_loss_and_the_tags_probabilities_are_the_models_own(model_folder, budget):
    settings = {"train": {"micro_batch_tokens": budget}, "rollout": {"temperature": 0.5}}
    trainer = start_stage(model_folder(), model={"tags": [*TAGS, "<unused>"]}, **settings)
    frozen = trainer.tokenizer
    groups = written_groups(frozen) + written_groups(frozen, "<mod>a longer answer than the others")
    rows = [group.episodes[0].sequences[0] for group in groups]
    logprobs = torch.cat([own_logprobs(trainer.policy.model, row, frozen.id_count) for row in rows]).detach()
    is_tag = torch.cat([torch.tensor(row.token_ids[row.loss_mask == 1]) for row in rows]) == frozen.tags["<mod>"]
    tables = [to_table(group, frozen.fingerprint) for group in groups]
    assert tables[0]["logprobs"].to_pylist() == tables[0]["policy_versions"].to_pylist() == [None]
    metrics = trainer.step([from_table(table, frozen) for table in tables]).metrics
    assert metrics["loss"] == pytest.approx(-logprobs.mean().item(), abs=1e-5)
    assert metrics["tags/<mod>/probability"] == pytest.approx(logprobs[is_tag].exp().mean().item(), rel=1e-4)
    assert metrics["tags/<unused>/probability"] is None


def test_grpo_refuses_written_tokens(make_trainer, frozen):
    with pytest.raises(RunError, match="written and not sampled"):
        make_trainer().probe(written_groups(frozen), "it")
