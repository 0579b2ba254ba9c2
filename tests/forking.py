"""Starts the shared cluster's workers as forks of a process that has imported torch, which is most of a start's time.

Ray runs this file in place of Python. It hands its arguments, environment and streams to the fork, and lives as long.
Tests marked `cluster` start their workers as a user's run does.
"""

import gc
import json
import os
import runpy
import select
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def python_command():
    """For `py_executable` in a runtime environment."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path := f"{folder}/socket")
        listener.listen()
        command = [sys.executable, __file__, str(listener.fileno())]
        with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]):
            listener.close()  # so that workers fail, and do not wait, if the server dies
            yield shlex.join([sys.executable, "-S", __file__, path])


def serve(listener):
    """Returns only in a fork, with its connection. The server ends when its input does."""
    del sys.path[0]
    import peft  # noqa: F401
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM  # noqa: F401

    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        connection = listener.accept()[0]
        if not os.fork():
            listener.close()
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
        become_worker(serve(socket.socket(fileno=int(sys.argv[1]))))
