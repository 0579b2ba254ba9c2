"""A real S3 server on loopback, SeaweedFS, and a link to it that can fail."""

import json
import secrets
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from socket import IPPROTO_TCP, SHUT_RDWR, TCP_NODELAY, create_connection, create_server

from pyarrow import fs

from tests import programs
from tests.nodes import wait_until

PARTS = "master", "volume", "filer", "s3"
SECRET = secrets.token_hex(16)


def environment_for(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "user",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class S3Server:
    url = "s3://bucket"

    def __init__(self, folder, port=None):
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            sockets = [stack.enter_context(create_server(("127.0.0.1", 0))) for _ in range(2 * len(PARTS))]
            names = [f"{part}.port{kind}" for part in PARTS for kind in ("", ".grpc")]
            self._ports = {name: own.getsockname()[1] for name, own in zip(names, sockets, strict=True)}
        self._ports["s3.port"] = port or self._ports["s3.port"]
        user = {"name": "user", "credentials": [{"accessKey": "user", "secretKey": SECRET}], "actions": ["Admin"]}
        (self._folder / "users.json").write_text(json.dumps({"identities": [user]}))
        self.port = self._ports["s3.port"]
        self.environment = environment_for(self.port)
        self.start()

    def start(self):
        options = [f"-{name}={port}" for name, port in self._ports.items()]
        options += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.volumeSizeLimitMB=256"]
        options += ["-volume.max=64", "-s3", "-s3.config=users.json", "-s3.port.iceberg=0", "-dir=."]
        with (self._folder / "log").open("a") as log:
            command = [programs.find("weed"), "server", *options]
            self._process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        wait_until(self._takes_a_file, self._process)

    def stop(self):
        self._process.kill()
        self._process.wait()

    close = stop

    def _takes_a_file(self):
        client = fs.S3FileSystem(
            access_key="user",
            secret_key=self.environment["AWS_SECRET_ACCESS_KEY"],
            region="us-east-1",
            endpoint_override=self.environment["AWS_ENDPOINT_URL"],
            allow_bucket_creation=True,
        )
        with suppress(OSError):
            client.create_dir("bucket")
            with client.open_output_stream("bucket/ready") as file:
                file.write(b"yes")
            return True
        return False


class Link:
    """Relays connections to a port. It can be down, and it can stop an upload halfway."""

    def __init__(self, port):
        self._port, self._server = port, create_server(("127.0.0.1", 0))
        self._server.setsockopt(IPPROTO_TCP, TCP_NODELAY, 1)
        self._back_at, self._stalls, self._awaited = 0, False, None
        self.caught, self._released = threading.Event(), threading.Event()
        self.environment = environment_for(self._server.getsockname()[1])
        threading.Thread(target=self._serve, daemon=True).start()

    def go_down(self, seconds, stalls):
        """Requests then get no answer if it `stalls`, and else a broken connection."""
        self._back_at, self._stalls = time.monotonic() + seconds, stalls

    def catch(self, request):
        """Sets `caught` once 4 kB have passed of a request that matches. The rest never arrives."""
        self.caught, self._released, self._awaited = threading.Event(), threading.Event(), request

    def release(self):
        self._awaited = None
        self._released.set()

    def _serve(self):
        while True:
            client, server = self._server.accept()[0], create_connection(("127.0.0.1", self._port))
            server.setsockopt(IPPROTO_TCP, TCP_NODELAY, 1)
            for ends in ((client, server), (server, client)):
                threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, target):
        passed = None
        with suppress(OSError):
            while data := source.recv(2048):
                if (left := self._back_at - time.monotonic()) > 0:
                    time.sleep(left * self._stalls)
                    break
                if data.startswith((b"GET /", b"PUT /", b"HEAD /", b"POST /", b"DELETE /")):
                    passed = 0 if (awaited := self._awaited) and awaited.match(data) else None
                if passed is not None and (passed := passed + len(data)) > 4096:
                    self.caught.set()
                    self._released.wait()
                    break
                target.sendall(data)
        for end in (source, target):
            with suppress(OSError):
                end.shutdown(SHUT_RDWR)
        source.close()
