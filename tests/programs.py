"""Prometheus, Chromium, Helm, SeaweedFS and Kubernetes' own programs, from scripts/setup-tools or from PATH."""

import json
import os
import shutil
import subprocess
import time
import urllib.parse
import urllib.request
from contextlib import contextmanager, suppress

from tests.nodes import ROOT, free_port, wait_until


def find(name):
    path = shutil.which(name, path=f"{ROOT / '.cache/tools/bin'}:{os.environ['PATH']}")
    assert path, f"{name} is missing; run scripts/setup-tools"
    return path


def call(name, *arguments, **options):
    return subprocess.run([find(name), *map(str, arguments)], capture_output=True, text=True, **options)


@contextmanager
def serving(name, *arguments):
    process = subprocess.Popen([find(name), *map(str, arguments)])
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def prometheus(folder, scrape_configs, rules):
    """Gives the server, and a function that queries all of its time, as a panel does."""
    settings = {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}, "rule_files": ["rules.yaml"]}
    (folder / "rules.yaml").write_text(json.dumps(rules))
    (folder / "prometheus.yaml").write_text(json.dumps(settings | {"scrape_configs": scrape_configs}))
    address, began = f"127.0.0.1:{free_port()}", time.time()

    def query(expression):
        span = urllib.parse.urlencode({"query": expression, "start": began, "end": time.time(), "step": 0.5})
        with urllib.request.urlopen(f"http://{address}/api/v1/query_range?{span}") as page:
            return json.load(page)["data"]["result"]

    def is_ready():
        with suppress(OSError), urllib.request.urlopen(f"http://{address}/-/ready"):
            return True

    options = f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/data"
    with serving("prometheus", *options, f"--web.listen-address={address}") as server:
        wait_until(is_ready, server)
        yield server, query
