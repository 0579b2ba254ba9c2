"""Runs an agent that is a program, in a process group that ends with its episode."""

import asyncio
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any

import psutil

from common.config import AgentConfig

POLL_S = 0.02
OUTPUT_BYTES, ERROR_BYTES = 2**20, 2000  # the ends that are read of its two streams


class CommandError(Exception):
    """Its arguments are the cause, and the end of the error output."""


@contextmanager
def process_group() -> Iterator[int]:
    """A new group, whose members are all killed on leaving, or when this process dies in any way."""
    leader = subprocess.Popen(["sh", "-c", "read _; kill -KILL 0"], stdin=subprocess.PIPE, process_group=0)
    with leader:  # which closes the pipe
        yield leader.pid


async def run_command(config: AgentConfig, example: dict[str, Any], base_url: str, api_key: str) -> str:
    """Returns what it printed. Its streams are files, as a child that lives on would keep a pipe open."""
    environment = os.environ | {"OPENAI_BASE_URL": f"{base_url}/v1", "OPENAI_API_KEY": api_key}
    environment |= {"ANTHROPIC_BASE_URL": base_url, "ANTHROPIC_API_KEY": api_key}
    with ExitStack() as stack:
        row, output, errors = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(3))
        row.write(json.dumps(example, default=str).encode() + b"\n")
        row.seek(0)
        process = subprocess.Popen(
            config.command or [],
            stdin=row,
            stdout=output,
            stderr=errors,
            cwd=config.cwd,
            env=environment,
            process_group=stack.enter_context(process_group()),
        )
        try:
            while process.poll() is None:
                await asyncio.sleep(POLL_S)
        except asyncio.CancelledError:
            with suppress(psutil.NoSuchProcess):  # also those that have left the group
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
            process.kill()
            process.wait()
        if process.returncode:
            raise CommandError(f"it exited with status {process.returncode}", _end_of(errors, ERROR_BYTES))
        return _end_of(output, OUTPUT_BYTES)


def _end_of(file: IO[bytes], size: int) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - size))
    return file.read().decode(errors="replace").strip()
