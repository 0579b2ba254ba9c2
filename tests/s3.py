"""A real S3 server on loopback: SeaweedFS."""

import json
import secrets
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from socket import create_server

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
        self.environment = environment_for(self._ports["s3.port"])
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
