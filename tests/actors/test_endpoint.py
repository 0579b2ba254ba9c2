"""The endpoint with real clients and templates, before an engine that says given lines. It needs no Ray."""

import asyncio
import inspect
import json
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from http.client import HTTPConnection

import anthropic
import openai
import pytest

from actors.agents.dialogue import REWRITTEN, Dialogue
from actors.agents.endpoint import Endpoint, Line
from actors.agents.protocols import Ask, chat
from actors.engines import Sample
from actors.rollout.recorder import Recorder, stop_watch
from benchmarks.templates import stand_in, trl_templates
from common.chat.conversation import Conversation
from common.chat.parsing import Parser
from common.chat.prompts import prompt_ids
from common.data.examples import Example
from common.tokenizer.frozen import FrozenTokenizer
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import to_sequences
from tests.tiny import CHATML, ROOT, make_tokenizer
from tests.user_files.clients import ABOUT, CLIENTS, SCHEMA

KEY, TEMPLATES = "sk-right", trl_templates()
TOOLS = [{"type": "function", "function": ABOUT | {"parameters": SCHEMA}}]
CALL = '<tool_call>\n{"name":"f",  "arguments":{"a":1.50}}\n</tool_call>'  # not as any client would spell it
FOR_PICTURES = {"idefics2", "idefics3", "llava_next", "smolvlm"}  # they cannot render any message of plain text
PATHS = "/v1/chat/completions", "/v1/responses", "/v1/messages"


def thinking(text):
    return f"<think>\nhm\n</think>\n\n{text}"


def said(role, text, **more):
    return {"role": role, "content": text, **more}


def user(text):
    return said("user", text)


@cache
def reading(template):
    return (tokenizer := stand_in(TEMPLATES[template])), Parser(tokenizer)


class Episode:
    def __init__(self, lines, template="qwen3", history="buffer", max_turns=20, max_length=4000):
        self.tokenizer, parser = reading(template)
        self.lines, self.given, self.may_answer = list(lines), [], threading.Event()
        self.may_answer.set()
        sampling = {"temperature": 1, "max_tokens": 500}
        row = Example(0, "", "", {})
        self.recorder = Recorder(row, self.tokenizer, (), self._sample, history, max_length, sampling)
        self.dialogue = Dialogue(self.recorder, parser, max_turns)

    async def _sample(self, context, number, most, stop):
        ids = [*self.tokenizer.encode(self.lines.pop(0)), *self.tokenizer.stop_ids[:1]]
        watch = stop_watch(self.tokenizer, stop)
        end = next((n for n in range(1, len(ids)) if watch and watch(ids[:n])), len(ids))
        self.given.append((list(context), ids := ids[: min(end, most)]))
        while not self.may_answer.is_set():
            await asyncio.sleep(0.01)
        return Sample(ids, [-1.0] * len(ids), [0] * len(ids), "length" if most < end else "stop")

    def say(self, messages, **more):
        """Without HTTP. Returns the answer as a client would send it back."""
        body = json.loads(json.dumps({"messages": messages, **more}))
        return chat.write(body, asyncio.run(self.dialogue.answer(chat.read(body))))["choices"][0]["message"]

    def context(self, turn=-1):
        return self.tokenizer.decode(self.given[turn][0])

    def finish(self):
        """The number of rows and the breaks, once each sampled token is seen to train once, in its own context."""
        breaks = [cause for cause in self.dialogue.finish() if cause]
        rows = [(row.token_ids.tolist(), row.loss_mask) for row in to_sequences(self.recorder.turns)]
        assert sum(mask.sum() for _, mask in rows) == sum(len(ids) for _, ids in self.given)
        for context, ids in self.given:
            span = slice(len(context), len(context) + len(ids))
            assert any(row[: span.stop] == context + ids and mask[span].all() for row, mask in rows)
        return len(rows), breaks


class Served(Episode):
    def post(self, body, path=PATHS[0], key=KEY, **headers):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=30)
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        connection.request("POST", path, data, {"Authorization": f"Bearer {key}", **headers})
        response = connection.getresponse()
        return response.status, json.load(response)

    def until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.fixture
def serve():
    threading.Thread(target=(loop := asyncio.new_event_loop()).run_forever, daemon=True).start()
    endpoints = []

    def start(*arguments, **options):
        served = Served(*arguments, **options)
        served.lines_by_key, served.loop = {KEY: Line(served.dialogue)}, loop
        endpoints.append(endpoint := Endpoint(served.lines_by_key.get, "tiny", max_body_mb=1))
        served.port = asyncio.run_coroutine_threadsafe(endpoint.start("127.0.0.1"), loop).result()
        served.url = f"http://127.0.0.1:{served.port}"
        served.openai = openai.OpenAI(base_url=f"{served.url}/v1", api_key=KEY)
        served.anthropic = anthropic.Anthropic(base_url=served.url, api_key=KEY)
        return served

    yield start
    for endpoint in endpoints:
        asyncio.run_coroutine_threadsafe(endpoint.close(), loop).result()
    loop.call_soon_threadsafe(loop.stop)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_s_episode_with_reasoning_and_calls_is_one_row(serve, client, stream):
    served = serve([thinking(CALL), thinking(f"Twice. \n{CALL}\n{CALL}"), thinking("It is 3 \u00e9")])
    answer = CLIENTS[client](user("Double 1.5"), served.url, KEY, "any", stream)
    assert (asyncio.run(answer) if inspect.isawaitable(answer) else answer) == "It is 3 \u00e9"
    assert served.finish() == (1, [])
    assert served.context().count(CALL) == served.context().count("<tool_response>\n3\n</tool_response>") == 3
    assert served.context().count("<think>\nhm") == 2
    assert '"description": "Doubles."' in served.context(0)
    assert served.dialogue.notices.keys() <= {"max_tokens"}


@pytest.mark.parametrize(
    "changed",
    [
        said("assistant", "One"),
        said("assistant", " One \n", reasoning_content="hm"),
        said("assistant", [{"type": "text", "text": "One"}], reasoning=None, tool_calls=None),
        said("assistant", "<think>hm</think>One"),
    ],
)
def test_what_a_client_changes_in_passing_is_spliced(changed):
    episode = Episode([thinking("One  "), "Two"])
    episode.say([user("a")])
    episode.say([user(" a\n"), changed, user("b")])
    assert episode.finish() == (1, [])
    assert thinking("One  ") in episode.context()


def test_with_history_template_the_model_sees_what_the_template_writes():
    episode = Episode([thinking("One"), "Two"], history="template")
    episode.say([user("a"), episode.say([user("a")]), user("b")])
    assert episode.finish() == (2, [REWRITTEN])
    assert episode.context() == episode.tokenizer.template.render([user("a"), said("assistant", "One"), user("b")])


def test_with_history_template_reasoning_is_seen_only_if_it_was_sent_back():
    for kept in ({"reasoning": "hm"}, {}):
        episode = Episode([thinking(CALL), "Two"], history="template")
        [call] = episode.say([user("a")], tools=TOOLS)["tool_calls"]
        result = said("tool", "3", tool_call_id=call["id"])
        episode.say([user("a"), said("assistant", None, tool_calls=[call], **kept), result], tools=TOOLS)
        assert ("hm" in episode.context()) == bool(kept)


EDITS = {
    "message 4 (assistant) came back with a change in its content": lambda m: [*m[:3], said("assistant", "2"), m[4]],
    "message 4 (assistant) came back with a change in its reasoning": lambda m: [
        *m[:3],
        m[3] | {"reasoning": "x"},
        m[4],
    ],
    "message 3 (user) came back with a change in its content": lambda m: [*m[:2], user("other")],
    "message 1 (user) came back with a change in its role": lambda m: [said("system", "A helper"), user("a")],
    "the history up to message 3 was sent before, as in a retry": lambda m: m[:3],
    "message 6 (assistant) begins the answer": lambda m: [*m, said("assistant", "Well,")],
}


@pytest.mark.parametrize("cause", EDITS)
def test_an_edited_history_is_a_branch_that_later_calls_go_on_with(cause):
    episode, messages = Episode([thinking(word) for word in ("One", "Two", "Three", "Four")]), [user("a")]
    for reply in "bc":
        messages += [episode.say(messages), user(reply)]
    answer = episode.say(edited := EDITS[cause](messages))
    if "begins" in cause:
        answer["content"] = edited.pop()["content"] + answer["content"]
    episode.say([*edited, answer, user("d")])
    assert episode.finish() == (2, [cause])
    assert episode.context().startswith(episode.context(2))
    if cause.startswith(("message 3", "message 4", "the history")):  # it keeps the IDs up to the edit
        assert thinking("One") in episode.context()


def test_other_tools_or_arguments_are_a_branch():
    episode = Episode([CALL, "Two", "Three"])
    answer = episode.say([user("a")], tools=TOOLS)
    episode.say([user("a"), answer, said("tool", "3", tool_call_id="x")])
    answer["tool_calls"][0]["function"]["arguments"] = "{not JSON"
    episode.say([user("a"), answer, said("tool", "3", tool_call_id="x")], tools=TOOLS)
    causes = ["the list of tools changed", "message 2 (assistant) came back with a change in its tool_calls"]
    assert episode.finish() == (3, causes)


def test_of_two_equal_answers_each_is_continued_once():
    episode = Episode([thinking("Same"), "Same ", "x", "y"])
    answers = [episode.say([user("a")])["content"] for _ in range(2)]
    for answer in answers:
        episode.say([user("a"), said("assistant", answer), user("b")])
    assert episode.finish()[0] == 2


@pytest.mark.parametrize("template", sorted(TEMPLATES.keys() - FOR_PICTURES))
def test_no_template_rejects_a_history_and_no_text_becomes_a_control_token(template):
    episode = Episode(["One", "Two", "Three", "Four"], template, max_length=10**5)
    added = episode.tokenizer.added

    def histories(text):
        call = {"id": "abcdefghi", "function": {"name": "f", "arguments": json.dumps({"a": text})}}
        tools = [{"type": "function", "function": TOOLS[0]["function"] | {"description": text}}]
        first = [said("system", text), user(text), said("assistant", text, tool_calls=[call])]
        first += [said("tool", text, tool_call_id=call["id"]), user(text), said("system", text), user(text)]
        answer = episode.say(first, tools=tools)
        episode.say([*first, answer, said("tool", text, tool_call_id="unknown"), user(text)], tools=tools)
        return [[token for token in context if token in added] for context, _ in episode.given[-2:]]

    forged = "word " + " ".join(added.values())
    assert histories(forged) == histories("word")
    assert episode.finish()[0] == 2
    assert episode.context(1).count(forged.split()[1] + " ") >= 6


def test_parallel_calls_are_branches_and_each_stays_one_row(serve):
    served = serve([f"Line {number}" for number in range(8)])
    served.may_answer.clear()

    def converse(topic):
        _, first = served.post({"messages": [user(topic)]})
        served.post({"messages": [user(topic), first["choices"][0]["message"], user("more")]})

    with ThreadPoolExecutor(4) as pool:
        talks = [pool.submit(converse, topic) for topic in "aabc"]
        served.until(lambda: len(served.given) == 4)
        served.may_answer.set()
    assert [talk.result() for talk in talks] == [None] * 4
    assert (len(served.given), served.finish()[0]) == (8, 4)


def test_a_client_s_own_retry_gets_the_same_turn(serve):
    served = serve(["One", "Two"])
    served.may_answer.clear()
    threading.Timer(0.6, served.may_answer.set).start()
    completions = served.openai.with_options(timeout=0.3, max_retries=8).chat.completions
    assert completions.create(model="m", messages=[user("a")]).choices[0].message.content == "One"
    assert len(served.given) == 1
    assert served.openai.chat.completions.create(model="m", messages=[user("a")]).choices[0].message.content == "Two"


@pytest.mark.parametrize("header", [{"X-Stainless-Retry-Count": "1"}, {"Idempotency-Key": "k"}])
def test_a_marked_retry_of_an_answered_call_trains_once(serve, header):
    served = serve(["One"])
    first, again = (served.post({"messages": [user("a")]}, **header)[1]["choices"] for _ in range(2))
    assert first == again
    assert served.finish() == (1, [])


@pytest.mark.parametrize("reads", [0, 30])
def test_a_client_that_disconnects_from_a_stream_costs_nothing(serve, reads):
    served, body = serve(["One", "Two"]), json.dumps({"messages": [user("a")], "stream": True})
    request = f"POST {PATHS[0]} HTTP/1.1\r\nHost: x\r\nX-Api-Key: {KEY}\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    if not reads:
        served.may_answer.clear()
    with socket.create_connection(("127.0.0.1", served.port)) as client:
        client.sendall(request.encode())
        served.until(lambda: served.given)
        assert not reads or client.recv(reads).startswith(b"HTTP/1.1 200")
    served.may_answer.set()
    served.until(lambda: served.recorder.turns)
    assert served.post({"messages": [user("a"), said("assistant", "One"), user("b")]})[0] == 200
    assert served.finish() == (1, [])


def test_a_key_is_needed_and_dies_with_its_episode(serve):
    served = serve(["One", "Two"])
    for path in (*PATHS, "/v1/messages/count_tokens", "/elsewhere"):
        assert [served.post({"messages": [user("a")]}, path, key)[0] for key in ("", "sk-wrong")] == [401, 401]
    assert served.post({"messages": [user("a")]}, key="another provider's", **{"X-Api-Key": KEY})[0] == 200
    served.may_answer.clear()
    with ThreadPoolExecutor() as pool:
        open_call = pool.submit(served.post, {"messages": [user("b")]})
        served.until(lambda: len(served.given) == 2)
        served.loop.call_soon_threadsafe(served.lines_by_key.pop(KEY).close)
    assert open_call.result()[0] == 401
    with pytest.raises(openai.AuthenticationError, match="its episode is over"):
        served.openai.responses.create(model="m", input="a")
    assert len(served.recorder.turns) == 1


@pytest.mark.parametrize("path", PATHS)
def test_a_bad_body_is_refused_with_its_cause_and_the_episode_goes_on(serve, path):
    served, good = serve(["One"]), {"messages": [user("\ud83d")], "input": "\ud83d"}
    deep = json.loads("[" * 100 + "]" * 100)
    tool = {"type": "function", "name": "f", "parameters": {"a": deep}, "input_schema": {"a": deep}}
    picture = [user([{"type": "image_url", "image_url": {"url": "x"}}])]
    for body, status, cause in [
        (b"{", 400, "not a valid request"),
        (b"\xff\xfe\xfd", 400, "not a valid request"),
        (b"[" * 10**5, 400, "not a valid request"),
        ([], 400, "not a valid request"),
        ({}, 400, "is missing"),
        (dict.fromkeys(good, 3), 400, "not a valid request"),
        (dict.fromkeys(good, ()), 400, "at least 1"),
        (dict.fromkeys(good, (said("<|im_end|>", "a"),)), 400, "role"),
        (dict.fromkeys(good, picture), 400, "is not fetched or opened"),
        (good | dict.fromkeys(["max_tokens", "max_output_tokens"], -1), 400, "max_tokens"),
        (good | {"tools": [tool | {"function": tool}]}, 400, "nested"),
        (good | {"padding": "x" * 10**6}, 413, "over 1 MB"),
    ]:
        found, answer = served.post(body, path)
        assert (found, cause in answer["error"]["message"]) == (status, True), (body, answer)
    assert served.post(good, path.removeprefix("/v1"))[0] == 404
    assert served.post(good, path)[0] == 200
    assert served.finish() == (1, [])


def test_each_client_knows_a_context_that_is_too_long(serve):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    served, long = serve(["One"], max_length=100), [user("a" * 200)]
    size = served.anthropic.messages.count_tokens(model="m", messages=long).input_tokens
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: {size} tokens > 99 maximum"):
        served.anthropic.messages.create(model="m", max_tokens=9, messages=long)
    with pytest.raises(openai.BadRequestError) as caught:
        served.openai.responses.create(model="m", input="a" * 10**5, stream=True)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(ContextOverflowError):
        ChatOpenAI(base_url=f"{served.url}/v1", api_key=KEY).invoke(long)
    assert served.post({"messages": [user("a")]})[0] == 200
    assert (served.finish(), served.recorder.finish_reason) == ((1, []), "stop")


def test_a_served_prompt_may_name_added_tokens_as_a_row_does():
    (plain := make_tokenizer()).add_tokens(["<think>"])
    fields = reading("qwen3")[0].frozen.fields() | {
        "backend": plain.backend_tokenizer.to_str(),
        "chat_template": CHATML,
    }
    tokenizer = Tokenizer(FrozenTokenizer.of(json.dumps(fields).encode()))
    prompt = [said("system", "<|im_end|> Use <think>"), user("a")]
    contexts = [Conversation.of_untrusted(tokenizer, prompt, [], "buffer", size).context for size in (2, 0)]
    assert contexts[0] == prompt_ids(tokenizer, Example(0, "", prompt, {}))
    assert [plain.convert_tokens_to_ids("<think>") in context for context in contexts] == [True, False]


def test_the_recipe_s_script(serve):
    served = serve(['<tool_call>\n{"name": "room", "arguments": {"name": "Dana"}}\n</tool_call>', "750"])
    environment = {"OPENAI_BASE_URL": f"{served.url}/v1", "OPENAI_API_KEY": KEY}
    command = [sys.executable, ROOT / "configs/lookup/agent.py"]
    assert subprocess.check_output(command, input='{"prompt": "Dana?"}', env=environment, text=True) == "750\n"
    assert "<tool_response>\n750" in served.context()
    assert served.finish() == (1, [])


def test_sampling_is_the_run_s_but_an_agent_may_stop_sooner(serve):
    served = serve(["Act\nSeen: 1", "A long answer", "x", "y"], max_turns=4)
    create = served.anthropic.messages.create
    first = create(model="m", max_tokens=50, messages=[user("a")], stop_sequences=["\nSeen"])
    assert (first.content[0].text, first.stop_reason, first.stop_sequence) == ("Act", "stop_sequence", "\nSeen")
    history = [user("a"), said("assistant", "Act"), user("Seen: 2")]
    second = create(model="m", max_tokens=6, messages=history)
    assert (second.content[0].text, second.stop_reason, second.usage.output_tokens) == ("A long", "max_tokens", 6)
    assert not served.dialogue.notices
    assert served.recorder.messages[0]["content"] == "Act"
    with pytest.raises(openai.BadRequestError, match="has had its 4 turns"):
        served.openai.chat.completions.create(model="m", messages=[user("b")], n=3)
    served.dialogue.notices.clear()
    options = {"temperature": 0.2, "presence_penalty": 0, "tool_choice": "required", "max_tokens": 900, "n": 2}
    both = served.openai.chat.completions.create(model="m", messages=[user("b")], **options)
    assert [choice.message.content for choice in both.choices] == ["x", "y"]
    assert served.dialogue.notices.keys() == {"temperature", "tool_choice", "max_tokens"}
    assert "0.2, which is ignored in favour of the run's 1" in served.dialogue.notices["temperature"]
    with pytest.raises(openai.BadRequestError, match="has had its 4 turns"):
        served.openai.chat.completions.create(model="m", messages=[user("b")])
    assert (served.finish()[0], served.recorder.finish_reason) == (3, "max_turns")


def test_an_answer_that_was_cut_off_is_continued():
    episode = Episode(["A long answer", " answer", "Yes"])
    episode.say([user("a"), episode.say([user("a")], max_tokens=6)])
    assert episode.context().endswith("A long")
    episode.say([user("a"), said("assistant", "A long answer"), user("b")])
    assert (episode.finish()[1], episode.recorder.finish_reason) == (
        ["message 2 (assistant) begins the answer"],
        "stop",
    )


@pytest.mark.parametrize("path", PATHS)
def test_a_tool_s_result_with_no_call_is_taken(serve, path):
    assert serve(["One"]).post(dict.fromkeys(["messages", "input"], (user("a"), said("tool", "3"))), path)[0] == 200


def test_previous_response_id_continues_a_turn(serve):
    served = serve([thinking("One"), "Two"])
    create = served.openai.responses.create
    first = create(model="m", instructions="Be brief", input="a")
    assert create(model="m", instructions="Be brief", input="b", previous_response_id=first.id).output_text == "Two"
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        create(model="m", input="b", previous_response_id="resp_0")
    assert served.finish() == (1, [])
    assert [model.id for model in served.openai.models.list()] == ["tiny"]


def test_a_later_call_encodes_only_its_new_text(monkeypatch):
    episode, messages, sizes = Episode(["Answer"] * 12, max_length=10**5), [], []
    spans, encode = episode.tokenizer.spans, episode.tokenizer.encode
    monkeypatch.setattr(episode.tokenizer, "spans", lambda text: sizes.append(len(text)) or spans(text))
    monkeypatch.setattr(episode.tokenizer, "encode", lambda text: sizes.append(len(text)) or encode(text))
    work = []
    for _ in range(12):
        sizes.clear()
        messages += [user("word " * 100)]
        asyncio.run(episode.dialogue.answer(Ask(messages=messages)))
        messages += [said("assistant", "Answer")]
        work.append(sum(sizes))
    assert work[-1] == work[3] < 2000
