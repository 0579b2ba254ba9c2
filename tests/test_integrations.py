"""Does what docs/integrations.md tells a reader to do, with the real libraries and a small random model."""

import asyncio
import json
import runpy
import socket
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

import verbatim
from tests.programs import serving
from tests.test_docs import blocks_of, reader, reward_of  # noqa: F401
from tests.tiny import ROOT

BLOCKS = blocks_of("docs/integrations.md")
FILES = [block for block in BLOCKS if block.file]
PUZZLE_COMMANDS, SERVER_COMMANDS, GAME_COMMANDS = (block for block in BLOCKS if not block.file)
OPENENV = ROOT / ".cache/openenv"  # it cannot be installed beside our `mcp`
GYM = str(ROOT / ".cache/reasoning-gym")  # scripts/setup-tools installs both


@pytest.mark.tools
def test_reasoning_gym(reader, monkeypatch):  # noqa: F811
    monkeypatch.setattr(sys, "path", [*sys.path, GYM])
    reader.follow(FILES)
    Path("rewards.py").write_text(f"import sys\nsys.path.append({GYM!r})\n" + Path("rewards.py").read_text())
    make, train = PUZZLE_COMMANDS.commands
    runpy.run_path(make.removeprefix("python "))
    reader.follow([replace(PUZZLE_COMMANDS, text=train)])

    rows = [json.loads(line) for line in Path("eval.jsonl").read_text().splitlines()]
    assert {row["puzzle"] for row in rows} == {"chain_sum", "spell_backward"}
    for row in rows:
        right = json.loads(row["entry"])["answer"]
        assert reward_of("solved", [f"<answer>{right}</answer>", "<answer>?</answer>", right], **row) == [1, 0, 0]


@pytest.mark.tools
def test_openenv(reader):  # noqa: F811
    install, serve = SERVER_COMMANDS.commands
    version = install.rpartition("==")[2]
    assert any(OPENENV.glob(f"lib/*/site-packages/openenv-{version}.dist-info")), "run scripts/setup-tools"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    reader.follow(replace(block, text=block.text.replace("8000", port)) for block in FILES)

    async def play(*turns):
        environment = runpy.run_path("remote.py")["OpenEnv"]()
        try:
            return [await environment.reset(seed=1), *[await environment.step(turn) for turn in turns]]
        finally:
            await environment.close()

    with serving(*serve.replace(".venv-openenv", str(OPENENV)).replace("8000", port).split()) as server:
        while not psutil.Process(server.pid).net_connections():
            assert server.poll() is None
            time.sleep(0.1)
        assert asyncio.run(play("Hm", "9", "It is 3")) == [
            " It is from 1 to 9.",
            verbatim.Step("Say a number.", -0.1),
            verbatim.Step("Lower."),
            verbatim.Step(reward=1),
        ]
        with pytest.raises(RuntimeError):  # the server refuses an action that is not text
            asyncio.run(play(None))
        reader.follow([GAME_COMMANDS])

    first = json.loads(Path("runs/game/metrics.jsonl").read_text().splitlines()[0])
    assert first["episodes/turns"] > 1
    assert first["reward_std"] > 0
