"""Tools of real MCP servers, over stdio and HTTP."""

import asyncio
import json
import os
import socket
import sys
import time
from contextlib import contextmanager

import psutil
import pyarrow.parquet as pq
import pytest
import ray
import yaml
from typer.testing import CliRunner

import verbatim
from actors.tools import mcp_client
from actors.tools.pool import Session, ToolPool
from actors.tools.worker import Failure, Toolkit, ToolWorker
from common.config import EpisodeConfig, McpServerConfig
from common.config.loading import load_config
from common.errors import InputError
from common.user_code import gather
from tests.actors.test_episodes import call, play, replies  # noqa: F401
from tests.programs import serving
from tests.test_docs import blocks_of
from tests.tiny import ROOT, WITH_TOOLS, make_tokenizer, models_of, write_rows
from verbatim.cli import app
from verbatim.identity import identity_of

SERVER = str(ROOT / "tests/user_files/mcp_server.py")
STDIO = {"command": [sys.executable, SERVER]}
LOST = "the connection to the tool's server was lost"


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("TOKEN", "sesame")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", ""))  # a worker sets it


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def over_http(port, *arguments):
    with serving(sys.executable, SERVER, port, *arguments) as process:
        while not psutil.Process(process.pid).net_connections():
            assert process.poll() is None
            time.sleep(0.05)
        yield {"url": f"http://127.0.0.1:{port}/mcp", "api_key_env": "TOKEN"}


async def loaded(*servers, timeout=30, **others):
    """A worker in this process."""
    toolkit = Toolkit(servers=[McpServerConfig(**server) for server in servers], **others)
    await (worker := ToolWorker()).load(toolkit, timeout)
    return worker


async def ask(worker, tool="do-as-told", **arguments):
    answer = await worker.call("episode", tool, arguments)
    return answer.message if isinstance(answer, Failure) else answer["content"]


def test_schemas_content_and_surroundings_over_stdio(tmp_path, monkeypatch):
    monkeypatch.setenv("UNNAMED", "secret")

    async def main():
        worker = await loaded(STDIO | {"cwd": tmp_path, "env": ["TOKEN"]})
        note, obey = (schema["function"] for schema in (await worker.describe([]))[""].tools)
        assert (note["name"], obey["name"], obey["description"]) == ("note", "do-as-told", "")
        assert note["description"] == "Keeps a text, and counts those that are kept."
        assert note["parameters"]["properties"]["text"]["type"] == "string"

        with pytest.warns(UserWarning, match="do-as-told returned audio/wav content"):
            shown = await worker.call("episode", "do-as-told", {"order": "show"})
        *texts, link = shown["content"].splitlines()
        [image] = shown["images"]
        assert texts == ["Here:", f"[audio/wav content was left out, as it is not text]{image}A note."]
        assert image.size == (2, 1)
        assert json.loads(link)["uri"] == "note://b"
        assert await ask(worker, order="structure") == '{"rooms": [7]}'
        folder, variables = json.loads(await ask(worker, order="where"))
        assert (folder, variables["TOKEN"], "UNNAMED" in variables) == (str(tmp_path), "sesame", False)

    asyncio.run(main())


@pytest.mark.cluster
def test_a_slow_call_keeps_its_server_but_one_that_dies_or_blocks_is_started_anew():
    async def count_once_it_answers(worker):
        for _ in range(60):
            if "rooms" in await ask(worker, order="structure"):
                break
        return await ask(worker, "note", text="a")

    async def main():
        worker = await loaded(STDIO, timeout=1)
        assert await ask(worker, "note", text="a") == "1"
        assert await ask(worker, order="wait") == "no answer within 1 s"
        assert await ask(worker, "note", text="b") == "2"
        assert await ask(worker, order="die") == LOST
        assert await count_once_it_answers(worker) == "1"
        assert await ask(worker, order="block") == "no answer within 1 s"
        assert await count_once_it_answers(worker) == "1"

    asyncio.run(main())


@pytest.mark.parametrize("protocol", ["new", "old"])
@pytest.mark.cluster
def test_a_server_over_http_needs_its_token_and_is_found_again_after_a_restart(port, protocol):
    async def main():
        with over_http(port, protocol) as server:
            with pytest.raises(InputError, match=f"(?i){port}/mcp cannot be used: .*authoriz"):
                await loaded({"url": server["url"]})
            worker, idle = await loaded(server | {"only": ["note"]}), await loaded(server)
            counts = await asyncio.gather(*(worker.call(f"{n}", "note", {"text": "a"}) for n in range(120)))
            assert len(counts) == 120 and all(count["content"].isdigit() for count in counts)
            assert "no tool called" in await ask(worker, order="die")
        assert await ask(worker, "note", text="a") == LOST
        assert "cannot be used" in await ask(worker, "note", text="a")
        with over_http(port, protocol):
            assert await ask(worker, "note", text="a") == "1"
            expected = [LOST, "2"] if protocol == "old" else ["2", "3"]  # only the old one has a session to lose
            assert [await ask(idle, "note", text="a") for _ in range(2)] == expected

    asyncio.run(main())


def test_names_that_clash_or_are_missing_are_refused(port, tmp_path):
    (tmp_path / "notes.py").write_text(
        "def note(): ...\nclass Pad:\n def reset(self, **row): ...\n def note(self): ..."
    )
    function, pad = (gather(f"{tmp_path}/notes.py:{name}", tmp_path) for name in ("note", "Pad"))

    async def describe(*servers, **others):
        return (await (await loaded(*servers, **others)).describe([]))[""].tools

    with over_http(port) as server:
        for servers, others, message in [
            ([server], {"tools": [function]}, "has a second tool called note"),
            ([server, server], {}, "has a second tool called do-as-told"),
            ([server], {"environments": {"": pad}}, "note is also a method of the environment"),
            ([server | {"only": ["nota"]}], {}, "`only` names nota, but its tools are note, do-as-told"),
            ([server | {"url": server["url"] + "/wrong"}], {}, "cannot be used: Not Found"),
        ]:
            with pytest.raises(InputError, match=message):
                asyncio.run(describe(*servers, **others))
        assert len(asyncio.run(describe(server | {"only": ["note"]}, server | {"only": ["do-as-told"]}))) == 2


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ({"command": ["no-such-program"]}, "no-such-program: .*not found"),
        ({"command": [sys.executable, "-c", "import absent"]}, "No module named 'absent'.*exited with status 1"),
        (STDIO | {"cwd": "/no/such/folder"}, "No such file or directory: .*/no/such/folder"),
        (STDIO | {"env": ["NOT_SET"]}, "needs the environment variable NOT_SET"),
        ({"url": "http://127.0.0.1:PORT/mcp", "api_key_env": "NOT_SET"}, "needs the environment variable NOT_SET"),
        ({"url": "http://127.0.0.1:PORT/mcp"}, "/mcp cannot be used: .*connection attempts failed"),
    ],
)
def test_a_server_that_does_not_start_is_refused_with_the_cause(server, message, port):
    with pytest.raises(InputError, match=f"(?s)tools: the MCP server .*{message}"):
        asyncio.run(loaded(json.loads(json.dumps(server).replace("PORT", str(port)))))


def test_a_server_that_never_answers_is_refused(monkeypatch):
    monkeypatch.setattr(mcp_client, "START_S", 0)
    with pytest.raises(InputError, match="did not answer in time"):
        asyncio.run(loaded({"command": ["sh", "-c", "cat >/dev/null"]}, timeout=0.2))


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    monkeypatch.delitem(sys.modules, mcp_client.__name__)
    with pytest.raises(InputError, match="needs the `mcp` extra"):
        asyncio.run(loaded(STDIO))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{comand: [a]}", r"tools\.0\.comand: unknown key; did you mean command\?$"),
        ("{command: python server.py}", r"tools\.0\.command: input should be a valid list"),
        ("{command: [a], url: 'http://127.0.0.1'}", "write {command"),
        ("{command: [a], api_key_env: A}", "write {command"),
        ("{url: 'http://127.0.0.1', env: [A]}", "write {command"),
        ("{url: '127.0.0.1:8000'}", "url must be like"),
        ("{url: 'http://me:word@127.0.0.1/mcp'}", "with no password"),
        ("3", "expected a section with the keys command, "),
    ],
)
def test_a_mistake_in_the_config_gets_one_message(project, entry, message):
    with pytest.raises(InputError, match=message) as caught:
        load_config(project, [f"tools=[{entry}]"])
    assert "\n" not in str(caught.value)


def test_a_resume_may_change_where_a_server_is_but_not_what_it_is(project):
    def identity(*tools):
        config = load_config(project, [f"tools={json.dumps(['world.py:add', *tools])}"])
        return identity_of(config, "train", models_of(config))

    assert identity()["tools"] == ["world.py:add"]  # as released runs have it
    here = identity({"command": ["/a/python", "/a/s.py"]}, {"url": "http://127.0.0.1:1"})
    moved = {"command": ["/b/python", "/b/s.py"], "cwd": "b", "env": ["B"]}
    assert here == identity(moved, {"url": "http://127.0.0.1:2", "api_key_env": "B"})
    assert here != identity(moved, {"url": "http://127.0.0.1:1", "only": ["note"]})
    assert here != identity({"command": ["/a/python", "/a/other.py"]}, {"url": "http://127.0.0.1:1"})


def test_episodes_call_a_server_beside_a_function_and_share_its_state(ray_cluster, play):  # noqa: F811
    scripts = [
        [call("note", text="a") + call("add", a=1, b=2), "done"],
        [call("do-as-told", order="raise"), call("note"), call("note", text="b"), "done"],
    ]
    tools = ["world.py:add", {"command": [sys.executable, "mcp_server.py"]}]  # in the config's folder
    played = play(scripts, f"tools={json.dumps(tools)}", length=2000)
    [first, total], [refused, malformed, second] = replies(played)
    assert ({first, second}, total) == ({"1", "2"}, "3")
    assert refused.startswith("{'error': ") and "that is not allowed" in refused
    assert malformed.startswith("{'error': ") and "Field required" in malformed


def test_a_blocked_server_and_its_children_end_with_a_worker_that_is_killed(ray_cluster):
    async def main():
        await (pool := ToolPool(Toolkit(servers=[McpServerConfig(**STDIO)]), EpisodeConfig(timeout_s=1))).start()
        pids = await (session := Session(pool)).ask("call", "do-as-told", {"order": "spawn"})
        processes = [psutil.Process(int(pid)) for pid in pids["content"].split()]
        assert "no answer" in (await session.ask("call", "do-as-told", {"order": "block"})).message
        ray.kill((await pool.join()).actor)
        return processes

    assert not psutil.wait_procs(asyncio.run(main()), 20)[1]


@pytest.mark.cluster
def test_the_manuals_server_in_a_mixture_that_is_checked_trained_and_resumed(ray_cluster, project):
    folder, blocks = project.parent, blocks_of("docs/episodes.md")
    (folder / "rooms.py").write_text(next(block.text for block in blocks if block.file == "rooms.py"))
    listed = next(block.text for block in blocks if "command:" in block.text).replace("python", sys.executable)
    stdio, http = yaml.safe_load(listed)["tools"]
    (folder / "template.jinja").write_text(
        "{{ (tools or []) | map(attribute='function.name') | join(' ') }}" + WITH_TOOLS
    )
    config = yaml.safe_load(project.read_text())
    data = config.pop("data") | {"eval": None}
    config["model"]["chat_template"] = "template.jinja"
    config["tasks"] = {"rooms": {"data": data, "tools": [stdio]}, "plain": {"data": data}}
    project.write_text(yaml.safe_dump(config))
    assert McpServerConfig(**http).api_key_env

    run = (result := verbatim.train(project, ["train.steps=1"])).dir
    rows = pq.read_table(run / "trajectories").to_pylist()
    offered = {make_tokenizer().decode(row["token_ids"]).partition("<")[0] for row in rows}
    assert offered == {"lookup", ""}
    assert "tools      lookup" in CliRunner().invoke(app, ["check", str(run / "config.yaml")]).output
    assert verbatim.train(run / "config.yaml") == result
    with pytest.raises(InputError, match=r"tasks\.rooms\.tools: was"):
        verbatim.train(run / "config.yaml", [f"tasks.rooms.tools=[{json.dumps(STDIO)}]"])


@pytest.mark.cluster
def test_sft_takes_its_schemas_from_a_server(ray_cluster, project):
    (project.parent / "template.jinja").write_text("{{ tools[0].function.description }}" + WITH_TOOLS)
    write_rows(project.parent / "train.jsonl", [{"prompt": "hi", "completion": "hello"}])
    overrides = ["model.chat_template=template.jinja", "rewards=[]", "data.eval=null", "train.steps=1"]
    run = verbatim.sft(project, [*overrides, f"tools=[{json.dumps(STDIO | {'only': ['note']})}]"]).dir
    row = pq.read_table(run / "trajectories").to_pylist()[0]
    assert make_tokenizer().decode(row["token_ids"]).startswith("Keeps a text")
