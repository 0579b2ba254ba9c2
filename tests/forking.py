"""Starts Ray's workers as forks of a server that has imported torch, which is most of a start's time.

Ray runs this file in place of Python. It hands its arguments, environment and streams to the fork, and lives as long.
The tests of an installed copy, of a run's own cluster and of a first `ray job submit` start workers as users do.
"""

import gc
import json
import os
import runpy
import shlex
import signal
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path


def with_server(path, *command):
    """The command, with a server at this path that lives as long."""
    return ["bash", "-c", '"${@:1:3}" & exec "${@:4}"', "node", sys.executable, __file__, str(path), *command]


def driver_environment(path):
    """For a driver whose every node has a server at this path."""
    import torch

    if torch.cuda.is_available():  # CUDA does not survive a fork
        return {}
    return {"RAY_RUNTIME_ENV_HOOK": "tests.forking.hook", "FORK_SERVER": str(path)}


def hook(runtime_env):
    command = shlex.join([sys.executable, "-S", __file__, os.environ["FORK_SERVER"]])
    return (runtime_env or {}) | {"py_executable": command}


def serve(path):
    """Returns only in a fork, with its connection. The server ends with its parent."""
    parent = os.getppid()
    with socket.socket(socket.AF_UNIX) as listener:
        Path(path).unlink(missing_ok=True)
        listener.bind(path)
        listener.listen()
        listener.settimeout(1)
        import peft  # noqa: F401
        from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM  # noqa: F401

        gc.freeze()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while os.getppid() == parent:
            with suppress(TimeoutError):
                connection = listener.accept()[0]
                if not os.fork():
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    return connection
                connection.close()
    os._exit(0)


def ask(path, arguments):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        socket.send_fds(connection, [b"."], [0, 1, 2])
        connection.sendall(json.dumps([arguments, dict(os.environ), str(Path.cwd())]).encode() + b"\n")
        connection.recv(1)


def become_worker(connection):
    for number, stream in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(stream, number)
        os.close(stream)
    sys.argv, environment, folder = json.loads(connection.makefile().readline())
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.path[:0] = [str(Path(sys.argv[0]).parent), *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
    threading.Thread(target=lambda: connection.recv(1) or os._exit(1), daemon=True).start()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    if len(sys.argv) > 2:
        ask(sys.argv[1], sys.argv[2:])
    else:
        del sys.path[0]
        become_worker(serve(sys.argv[1]))
