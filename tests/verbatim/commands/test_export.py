"""Episodes are played by the real runner, exported, and rendered by SFT's own code."""

import json
from dataclasses import replace

import pytest
import yaml

import verbatim
from common.chat.conversation import Conversation
from common.chat.demonstrations import demonstration
from common.chat.parsing import Parser
from common.chat.prefixes import TOOL
from common.chat.template import tool_reply
from common.config import DataConfig, DataSource, ModelConfig
from common.data.examples import read_examples
from common.groups import GroupId
from common.store import RunStore
from common.tokenizer.frozen import FrozenTokenizer
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import Episode, Group, Turn, to_sequences, to_table
from tests.actors.test_episodes import TOOLS, call, play  # noqa: F401
from tests.common.test_templates import CALL, as_sampled, of
from tests.tiny import (
    CHATML,
    FORGETFUL,
    assistant,
    freeze,
    make_model,
    make_row,
    make_sentencepiece,
    make_tokenizer,
    user,
    write_tokenizer,
)


def stored(folder, tokenizer, episodes, history="buffer"):
    folder.mkdir()
    write_tokenizer(tokenizer.frozen, folder)
    (folder / "run.json").write_text("{}")
    (folder / "config.yaml").write_text(yaml.safe_dump({"episode": {"history": history}}))
    RunStore(folder).write_archive(1, to_table(Group(GroupId(1, 0), 0, tuple(episodes)), tokenizer.frozen.fingerprint))
    return folder


def rows_of(result):
    return [json.loads(line) for line in result.path.read_text().splitlines()]


def assert_sft_sees_the_episodes(result, tokenizer, episodes, history="buffer"):
    def view(episode):
        return [
            [tokenizer.decode(ids.tolist()) for ids in (own.token_ids, own.token_ids[own.loss_mask == 1])]
            for own in episode.sequences
        ]

    source = DataSource(files=[str(result.path)])
    for row in read_examples(source, DataConfig(train=source), with_answers=True):
        assert view(demonstration(tokenizer, row, history)) == view(episodes[row.columns["episode_id"]])


@pytest.mark.usefixtures("ray_cluster")
def test_calls_are_exported_parsed_or_as_they_were_spelt(play, tmp_path):  # noqa: F811
    unusual = call("add", a=1, b=2).replace(", ", ",")
    scripts = [[call("add", a=1, b=2), "3"], [unusual, "3"], ["no call"]]
    played = play(scripts, TOOLS, length=2000)
    episodes = played.group.episodes
    result = verbatim.export(stored(tmp_path / "played", played.tokenizer, episodes), tmp_path / "out.jsonl")
    assert (result.rows, result.left_out) == (3, {})
    assert_sft_sees_the_episodes(result, played.tokenizer, episodes)
    parsed, spelt, _ = (row["completion"] for row in rows_of(result))
    assert (parsed[0]["content"], parsed[0]["tool_calls"][0]["function"]["arguments"]) == ("", {"a": 1, "b": 2})
    assert spelt[0] == {"role": "assistant", "content": unusual}
    assert all(row["tools"] for row in rows_of(result))

    without_messages = stored(tmp_path / "old", played.tokenizer, [replace(e, transcript=None) for e in episodes])
    result = verbatim.export(without_messages, tmp_path / "old.jsonl")
    assert (result.rows, result.left_out, "data.chat=false" in result.sft_overrides) == (1, {"inexact": 2}, True)
    assert_sft_sees_the_episodes(result, played.tokenizer, episodes)


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize(
    ("environment", "template", "history", "scripts", "left_out"),
    [
        ("Quiz", CHATML, "buffer", [["right", "wrong", "done"], ["forget", "done"]], {"inexact": 1}),
        ("Patient", FORGETFUL, "template", [["b", "c"]], {}),
        ("Counter", None, "buffer", [[call("increment", by=2), "done"]], {}),  # its reset adds to the prompt
    ],
    ids=["replaced history", "rendered again", "reset"],
)
def test_episodes_with_an_environment(play, tmp_path, environment, template, history, scripts, left_out):  # noqa: F811
    settings = f"environment=world.py:{environment}", "rewards=[]", f"episode.history={history}"
    played = play(scripts, *settings, **({"template": template} if template else {}))
    run = stored(tmp_path / "played", played.tokenizer, played.group.episodes, history)
    result = verbatim.export(run, tmp_path / "out.jsonl")
    assert (result.rows, result.left_out) == (1, left_out)
    assert f"episode.history={history}" in result.sft_overrides
    assert_sft_sees_the_episodes(result, played.tokenizer, played.group.episodes, history)


@pytest.mark.parametrize(
    "make", [make_sentencepiece, lambda: make_tokenizer(bos=True, template=None)], ids=["sentencepiece", "bytes"]
)
def test_plain_prompts_keep_their_spaces_and_what_sft_would_change_is_left_out(tmp_path, make):
    tokenizer = Tokenizer(freeze(ModelConfig(name=str(make_model(tmp_path / "model", tokenizer=make())))))
    encode, end = tokenizer.encode_continuation, [tokenizer.transformers.eos_token_id]
    answers = [
        [*encode(" hello"), *end],
        [*encode("b"), *encode("c"), *encode("."), *encode("."), *end],  # it drifts, and has the same text
        [*encode("好")[:1], *end],
        [*encode('[{"role": "user", "content": "a"}]'), *end],  # SFT would read it as messages
        encode("a."),  # as at a stop string
    ]
    episodes = [Episode((make_row(tokenizer.start_ids + tokenizer.encode("he"), ids),)) for ids in answers]
    run = stored(tmp_path / "run", tokenizer, episodes)
    result = verbatim.export(run, tmp_path / "out.jsonl")
    assert [(row["prompt"], row["completion"]) for row in rows_of(result)][:2] == [("he", " hello"), ("he", "bc..")]
    assert result.left_out == {"endings": 1, "inexact": 2}
    assert_sft_sees_the_episodes(result, tokenizer, episodes)
    assert rows_of(verbatim.export(run, tmp_path / "more.jsonl", keep=["endings"]))[-1]["completion"] == "a."


@pytest.mark.parametrize("history", ["buffer", "template"])
@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "llama3_1", "gptoss", "qwen3_coder"])
def test_a_call_and_an_answer_in_published_templates(tmp_path, name, history):
    fields = of(name).frozen.fields() | {"format": 1, "other_rows": []}  # which a stand-in lacks
    tokenizer, said, turns = Tokenizer(FrozenTokenizer.of(json.dumps(fields).encode())), [], []
    conversation, reply = Conversation(tokenizer, [user("q")], [TOOL], history), tool_reply(CALL["tool_calls"][0], "r")
    for so_far, replies in [([CALL], [reply]), ([CALL, reply, assistant("a")], [])]:
        ids = as_sampled(tokenizer, [user("q"), *so_far], [TOOL])
        turns.append(Turn(conversation.context, ids))
        said += [so_far[-1] | {"content": tokenizer.text(ids)}, *replies]
        if replies:
            conversation.extend(ids, Parser(tokenizer).parse(ids, conversation.context, [TOOL]).message, replies)
    told = json.dumps({"prompt": [user("q")], "completion": said, "tools": [TOOL]})
    episodes = [Episode(to_sequences(turns), transcript=told)]
    run = stored(tmp_path / "run", tokenizer, episodes, history)
    result = verbatim.export(run, tmp_path / "out.jsonl")
    assert_sft_sees_the_episodes(result, tokenizer, episodes, history)


@pytest.fixture
def scored(tmp_path, frozen):
    tokenizer = Tokenizer(frozen)
    answers = [("a", 1, 1), ("a", 1, 1), ("b", 0, 1), ("c", 1, 0), ("d", None, 1), ("cut", 1, 1)]
    episodes = [
        Episode(
            (make_row(tokenizer.encode("q"), tokenizer.encode(text if text == "cut" else f"{text}<|im_end|>")),),
            (right or 0) + form,
            finish_reason="length" if text == "cut" else "stop",
            reward_values={"accuracy": right, "format": form},
        )
        for text, right, form in answers
    ]
    return stored(tmp_path / "run", tokenizer, episodes)


@pytest.mark.parametrize(
    ("wanted", "found", "left_out"),
    [
        ({}, "a b c d", {"truncated": 1, "duplicates": 1}),
        ({"at_least": {"accuracy": 1, "format": 1}}, "a", {"filtered": 3, "truncated": 1, "duplicates": 1}),
        ({"at_most": {"accuracy": 0}}, "b", {"filtered": 5}),
        ({"min_reward": 2, "keep": ["duplicates", "truncated"], "step": 1}, "a a cut", {"filtered": 3}),
    ],
)
def test_filters(scored, tmp_path, wanted, found, left_out):
    result = verbatim.export(scored, tmp_path / "out.jsonl", **wanted)
    assert (" ".join(row["completion"] for row in rows_of(result)), result.left_out) == (found, left_out)


def test_a_mistake_writes_nothing(scored, tmp_path):
    (old := tmp_path / "old.jsonl").write_text("mine")
    for out, wanted, message in [
        ("old.jsonl", {}, "nothing is overwritten"),
        ("new.csv", {}, r"ends in \.jsonl"),
        ("old.jsonl/new.jsonl", {}, "cannot write"),
        ("new.jsonl", {"at_least": {"acuracy": 1}}, "no reward 'acuracy'; it has accuracy, format"),
        ("new.jsonl", {"at_least": {"accuracy": 2}}, "left out 6 that did not pass"),
        ("new.jsonl", {"keep": ["all"]}, "duplicates, truncated, endings"),
        ("new.jsonl", {"step": 2}, "no step 2"),
    ]:
        with pytest.raises(verbatim.InputError, match=message):
            verbatim.export(scored, tmp_path / out, **wanted)
    assert (sorted(tmp_path.iterdir()), old.read_text()) == ([old, scored], "mine")
