import asyncio
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import anthropic
import openai
import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM
from typer.testing import CliRunner

import verbatim
from actors.engines import Sample
from actors.engines.torch_engine import TorchEngine
from common.config import ModelConfig
from common.groups import GroupId
from common.store import RunStore
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import Episode, Group, to_table
from tests import tiny
from tests.tiny import ROOT, TAGS, assistant, user
from verbatim.cli import app
from verbatim.commands.serving import model as serving
from verbatim.monitoring.console import Console

SYSTEM = {"role": "system", "content": "Use the tags."}
HELLO = [user("hello 0")]


@pytest.fixture(autouse=True)
def own_environment():
    """An engine's process sets variables, which later tests' processes would inherit."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """An adapter that has learned to write tags, in a folder as a run leaves it."""
    home = tmp_path_factory.mktemp("serving")
    base = tiny.make_model(home / "base", tokenizer=tiny.make_tokenizer(template=tiny.WITH_TOOLS), spare=0)
    sampling = {"temperature": 0.7, "top_p": 0.9, "stop": ["never"]}
    config = tiny.make_config(base, model={"tags": TAGS}, data={"system": SYSTEM["content"]}, rollout=sampling)
    trainer = tiny.new_trainer(config, frozen := tiny.freeze(config.model), "cpu", 128, supervised=True)
    for _ in range(6):
        trainer.step(groups := tiny.written_groups(frozen))
    (store := RunStore(home / "run")).write_identity({})
    store.begin(config.model_dump(mode="json"), {"student": frozen})
    store.write_archive(6, to_table(groups[0], frozen.fingerprint))
    trainer.save(store.checkpoint(6))
    return store.path


@pytest.fixture(scope="module")
def tokenizer(run):
    return Tokenizer(RunStore(run).tokenizer())


def changed(run, folder, **sections):
    path = shutil.copytree(run, folder / "changed") / "config.yaml"
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | sections))
    return path.parent


def prompt_of(tokenizer, messages):
    return tokenizer.transformers.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@pytest.fixture
def calls(monkeypatch):
    """Each request that the engine gets, with its sample."""
    seen, generate = [], TorchEngine.generate

    async def spy(engine, request):
        [sample] = await generate(engine, request)
        seen.append((request, sample))
        return [sample]

    monkeypatch.setattr(TorchEngine, "generate", spy)
    return seen


@pytest.fixture
def script(monkeypatch, tokenizer):
    """Has the engine give one answer, which a random model would not. It is spelt a character at a time."""

    def answer_with(text):
        ids, contexts = [*(token for letter in text for token in tokenizer.encode(letter)), tokenizer.stop_ids[0]], []

        async def generate(engine, request):
            contexts.append(list(request.prompt_ids))
            return [Sample(ids, [-1.0] * len(ids), [0] * len(ids), "stop")]

        monkeypatch.setattr(TorchEngine, "generate", generate)
        return ids, contexts

    return answer_with


@dataclass
class Server:
    url: str
    printed: list[str]

    def openai(self, key="any"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def anthropic(self, key="any"):
        return anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0)

    def say(self, messages=HELLO, key="any", **options):
        with self.openai(key) as client:
            return client.chat.completions.create(model="m", messages=messages, **options).choices[0].message


@contextmanager
def served(folder, **options):
    """A thread gets no signal, so the server is ended as by the death of its engine."""
    printed, is_over = [], threading.Event()
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as thread:
        patch.setattr(Console, "say", lambda console, text, style=None: printed.append(text))
        patch.setattr(TorchEngine, "until_dead", lambda engine: asyncio.to_thread(is_over.wait))
        server = thread.submit(verbatim.serve, folder, port=0, engine="torch", **options)
        try:
            while not (address := re.search(r"serving at (\S+)", "\n".join(printed))):
                assert not server.done(), server.exception()
                time.sleep(0.02)
            yield Server(address[1], printed)
        finally:
            is_over.set()
        with pytest.raises(verbatim.RunError, match="the engine died"):
            server.result()


def test_every_protocol_gets_the_trained_models_own_tokens(run, tokenizer, calls, tmp_path):
    plain = AutoPeftModelForCausalLM.from_pretrained(RunStore(run).checkpoint(6))
    prompt = prompt_of(tokenizer, [SYSTEM, *HELLO])
    with torch.no_grad():
        found = plain.generate(
            torch.tensor([prompt]), do_sample=False, max_new_tokens=8, output_logits=True, return_dict_in_generate=True
        )
    ids, logprobs = found.sequences[0, len(prompt) :].tolist(), torch.cat(found.logits).log_softmax(-1).amax(-1)
    assert any(tag in tokenizer.text(ids) for tag in TAGS[2:])

    greedy = {"model": "m", "extra_body": {"temperature": 0, "top_p": 1, "top_k": 0}}
    for folder in (run, RunStore(run).checkpoint(6), verbatim.merge(run, tmp_path / "merged").dir):
        with served(folder) as server, server.openai() as client, server.anthropic() as other:
            texts = [
                client.chat.completions.create(messages=HELLO, max_tokens=8, **greedy).choices[0].message.content,
                client.responses.create(input=HELLO, max_output_tokens=8, **greedy).output_text,
                other.messages.create(messages=HELLO, max_tokens=8, **greedy).content[0].text,
            ]
            assert other.messages.count_tokens(model="m", messages=HELLO).input_tokens == len(prompt)
        assert texts == [tokenizer.text(ids)] * 3
        assert not any("warning" in line for line in server.printed)
    assert len(calls) == 9
    for request, sample in calls:
        assert (list(request.prompt_ids), sample.token_ids) == (prompt, ids)
        assert sample.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)


def test_a_request_overrides_the_runs_settings_within_bounds(run, tokenizer, calls):
    with served(run, max_length=80) as server:
        server.say(presence_penalty=1)
        own = [{"role": "system", "content": "Mine."}, *HELLO]
        for seed in (1, 1, 2, None, None):
            server.say(own, temperature=2, top_p=1, seed=seed, max_tokens=9, presence_penalty=1)
        server.say(max_tokens=1, extra_body={"top_k": 10**30, "temperature": 1e-40})
        for name, value in [("temperature", -1), ("top_p", 0), ("top_k", 1.5), ("seed", "x"), ("max_tokens", 0)]:
            with pytest.raises(openai.BadRequestError, match=name):
                server.say(extra_body={name: value})
        with pytest.raises(openai.BadRequestError, match=r"too long: .* > 79"):
            server.say([user("x" * 80)])
    (default, _), (request, first), (_, again), *others, (extreme, _) = calls
    assert (default.temperature, default.top_p, default.top_k) == (0.7, 0.9, tokenizer.frozen.id_count)
    assert len(default.prompt_ids) + default.max_tokens == 80 and default.is_complete(tokenizer.encode("never"))
    assert (request.temperature, request.top_p, request.max_tokens) == (2, 1, 9)
    assert list(request.prompt_ids) == prompt_of(tokenizer, own)
    assert first.token_ids == again.token_ids
    assert len({tuple(sample.token_ids) for _, sample in [(request, first), *others]}) == 4
    assert (extreme.temperature, extreme.top_k) == (0, tokenizer.frozen.id_count)
    [warning] = [line for line in server.printed if "warning" in line]
    assert "presence_penalty" in warning and "ignored" in warning


def test_histories_are_spliced_until_they_are_the_least_recent(run, tokenizer, script, monkeypatch):
    monkeypatch.setattr(serving, "TURNS_KEPT", 3)
    ids, contexts = script("abc")
    assert ids[:-1] != tokenizer.encode("abc")
    first, second = ([user(name), assistant("abc"), user("more")] for name in ("first", "second"))
    with served(run) as server:
        for messages in (first[:1], second[:1], first, [user("third")], [*first, *first[1:]], second):
            server.say(messages)
    assert contexts[2][: len(contexts[0]) + len(ids)] == contexts[0] + ids
    assert contexts[4][: len(contexts[2]) + len(ids)] == contexts[2] + ids
    assert contexts[5] == prompt_of(tokenizer, [SYSTEM, *second])


def test_calls_of_tools_get_new_ids_through_a_conversation(run, script):
    ids, contexts = script('<tool_call>{"name": "f", "arguments": {}}</tool_call>')
    messages, given = list(HELLO), []
    with served(run) as server, server.openai() as client:
        for _ in range(3):
            said = server.say(messages, tools=[{"type": "function", "function": {"name": "f"}}])
            given.append(said.tool_calls[0].id)
            messages += [said, {"role": "tool", "tool_call_id": given[-1], "content": "done"}]
        tools = [{"type": "function", "name": "f"}]
        first = client.responses.create(model="m", input="hello", tools=tools)
        result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "done"}
        second = client.responses.create(model="m", input=[result], tools=tools, previous_response_id=first.id)
    assert len(set(given)) == 3 and first.output[0].call_id != second.output[0].call_id
    for earlier in (0, 1, 3):
        assert contexts[earlier + 1][: len(contexts[earlier]) + len(ids)] == contexts[earlier] + ids


@pytest.mark.parametrize("origin", ["variable", "generated"])
def test_a_key_is_required_if_it_is_given_or_the_host_is_not_known_as_loopback(run, monkeypatch, origin):
    monkeypatch.setenv("VERBATIM_API_KEY", "secret" if origin == "variable" else "")
    # The short spelling keeps the test on this machine, while the server must take it for any other host.
    with served(run, host="127.0.0.1" if origin == "variable" else "127.1") as server:
        printed = "\n".join(server.printed)
        key = "secret" if origin == "variable" else re.search(r"API key (\S+)", printed)[1]
        assert server.say(key=key, max_tokens=1).role == "assistant" and "secret" not in printed
        with pytest.raises(openai.AuthenticationError):
            server.say(key=key[:-1])
        with pytest.raises(anthropic.AuthenticationError), server.anthropic() as client:
            client.messages.create(model="m", messages=HELLO, max_tokens=1)


def test_the_command_prints_its_address_and_ends_on_a_signal(run, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [sys.executable, "-m", "verbatim", "serve", run, "--port", "0", "--engine", "torch"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            url = next(line.split()[2] for line in process.stdout if line.startswith("serving at"))
            assert Server(url, []).say(max_tokens=3, temperature=0).content
            assert list(tmp_path.glob("verbatim-*"))
            process.send_signal(signal.SIGTERM)
            assert (process.stdout.read(), process.wait()) == ("", 0)
        finally:
            process.kill()
    assert not list(tmp_path.glob("verbatim-*"))


def test_mistakes_are_named(run, tmp_path):
    shutil.rmtree((empty := shutil.copytree(run, tmp_path / "empty")) / "checkpoints")
    bare = tiny.make_model(tmp_path / "bare", tokenizer=tiny.make_tokenizer(template=None))
    mixture = changed(run, tmp_path, data=None, tasks={"a": {"data": {"system": "A"}}, "b": {"data": {}}})
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for folder, options, message in [
            (empty, {}, "no checkpoint yet"),
            (bare, {}, "no chat template"),
            (mixture, {}, "different system prompts .* --system"),
            (run, {"port": taken.getsockname()[1]}, "address already in use"),
            (run, {"port": 70000}, "from 0 to 65535"),
            (run, {"max_length": 513}, "context holds 512"),
            (run, {"engine": "other"}, "auto, vllm or torch"),
        ]:
            with pytest.raises(verbatim.InputError, match=message):
                verbatim.serve(folder, **options)
    with pytest.raises(verbatim.InputError, match="from 0 to 2"):
        verbatim.chat(run, temperature=float("nan"))
    with pytest.raises(verbatim.InputError, match="too long"):
        chat(mixture, "x" * 600, "--system", "")
    with pytest.raises(verbatim.InputError, match="not text"):
        chat(run, b"\xff\n")


def chat(folder, typed, *options):
    arguments = ["chat", str(folder), "--engine", "torch", *options]
    result = CliRunner().invoke(app, arguments, typed, catch_exceptions=False)
    assert result.exit_code == 0
    return result.output


def test_chat_is_one_conversation_whose_text_stays_text(run, tokenizer, script):
    ids, contexts = script("abc\x1b[2J\n[red]")
    shown = chat(run, "one\n\ntwo\n/new\nthree\n")
    assert shown.count("abc\\x1b[2J\n[red]\n") == 3 and "\x1b" not in shown
    assert contexts[1][: len(contexts[0]) + len(ids)] == contexts[0] + ids
    assert contexts[::2] == [prompt_of(tokenizer, [SYSTEM, user(text)]) for text in ("one", "three")]


def test_chat_says_what_differs_from_training(run, tokenizer, calls, tmp_path):
    plain = RunStore(changed(run, tmp_path, data={"chat": False}))
    group = Group(GroupId(6, 0), 0, (Episode((tiny.make_row(tokenizer.encode("hello"), tokenizer.stop_ids),)),))
    plain.write_archive(6, to_table(group, tokenizer.frozen.fingerprint))
    shown = chat(plain.path, "hello 0", "--max-tokens", "2", "--temperature", "0")
    assert "trained on plain text prompts" in shown and "cut off after 2 tokens" in shown
    assert list(calls[0][0].prompt_ids) == prompt_of(tokenizer, HELLO) and calls[0][0].temperature == 0
    assert "system prompt is not known" in chat(shutil.copytree(plain.checkpoint(6), tmp_path / "adapter"), "")


def test_merge_warns_unless_the_template_writes_the_system_prompt(run, tmp_path):
    shown = CliRunner().invoke(app, ["merge", str(run), str(tmp_path / "a")], catch_exceptions=False).output
    assert "warning: the run trained with the system prompt 'Use the tags.'" in shown
    assert json.loads((tmp_path / "a/serving_defaults.json").read_text())["systems"] == [SYSTEM["content"]]
    assert verbatim.merge(changed(run, tmp_path, data={"chat": True}), tmp_path / "b").unwritten_systems == ()

    default = "{% if messages[0].role != 'system' %}<|im_start|>system\nUse the tags.<|im_end|>\n{% endif %}"
    (template := tmp_path / "template.jinja").write_text(default + tiny.CHATML)
    own = tiny.freeze(ModelConfig(name=str(tmp_path / "a"), chat_template=template))
    tiny.write_tokenizer(own, tmp_path / "a")
    assert verbatim.merge(tmp_path / "a", tmp_path / "c").unwritten_systems == ()
