"""Ray nodes on this machine, each with files of its own."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests import forking

ROOT = Path(__file__).parent.parent
RAY = str(Path(sys.executable).with_name("ray"))
STORE = 200_000_000
# `ray start` refuses to join a cluster that is kept on loopback.
WORKER = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
address, cpus, store = sys.argv[1:]
settings = RayParams(gcs_address=address, num_cpus=int(cpus), object_store_memory=int(store))
node = Node(settings, head=False)
print("Ray runtime started")
signal.pause()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, process, timeout=240):
    deadline = time.monotonic() + timeout
    while not condition():
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.2)


class Nodes:
    """`local` is another folder on each node, and holds its home and its temporary files. `shared` is one folder."""

    def __init__(self):
        self.base = Path(tempfile.mkdtemp())  # short, as Ray's sockets are in it
        self.local, self.shared = self.base / "local", self.base / "shared"
        for folder in (self.local, self.shared):
            folder.mkdir()
        (self.local / "ray_bootstrap_config.yaml").write_text("{}")  # see verbatim/runtime/cluster.py
        self.port, self.dashboard_port, self.processes = free_port(), free_port(), []
        self.environment = os.environ | {
            "HOME": str(self.local),
            "TMPDIR": str(self.local),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "RAY_ADDRESS": f"127.0.0.1:{self.port}",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        self._with_server = []
        if forked := forking.driver_environment(path := str(self.local / "forks")):
            self.environment |= forked
            self._with_server = forking.with_server(path)

    def start_head(self, cpus):
        ports = f"--port={self.port}", f"--dashboard-port={self.dashboard_port}"
        ports += (f"--dashboard-agent-listen-port={free_port()}",)  # the tests' shared cluster may hold the default
        sizes = f"--num-cpus={cpus}", f"--object-store-memory={STORE}"
        return self._start(*self._with_server, RAY, "start", "--head", "--block", *ports, *sizes)

    def add(self, cpus, copies=(), shares=True):
        """Of the head's local folder, the node has only its own copies of these, as of a model in a cache."""
        own = Path(tempfile.mkdtemp(dir=self.base))
        for folder in copies:
            shutil.copytree(folder, own / folder.relative_to(self.local))
        mounts = 'mount --bind "$1" "$2"; mount -t tmpfs own /dev/shm; shift 2; exec "$@"'
        if not shares:
            mounts = f"mount -t tmpfs own {self.shared}; {mounts}"
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        apart = ["unshare", *as_root, "--mount", "bash", "-ec", mounts, "node", own, self.local, *self._with_server]
        return self._start(*apart, sys.executable, "-c", WORKER, self.environment["RAY_ADDRESS"], str(cpus), str(STORE))

    def family(self, node):
        return [] if node.poll() is not None else [psutil.Process(node.pid), *psutil.Process(node.pid).children(True)]

    def kill(self, node):
        for member in self.family(node):
            with suppress(psutil.NoSuchProcess):
                member.kill()
        node.wait()
        self.processes.remove(node)

    def close(self):
        for node in self.processes[::-1]:
            self.kill(node)
        shutil.rmtree(self.base, ignore_errors=True)

    def _start(self, *command):
        log = self.base / f"{secrets.token_hex(4)}.log"
        with log.open("w") as file:
            node = subprocess.Popen(
                command, env=self.environment | {"PYTHONUNBUFFERED": "1"}, cwd="/", stdout=file, stderr=file
            )
        self.processes.append(node)
        try:
            wait_until(lambda: "Ray runtime started" in log.read_text(), node)
        except AssertionError:
            raise AssertionError(log.read_text()) from None
        return node
