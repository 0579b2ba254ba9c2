"""Prometheus, Chromium and Kubernetes' own programs, from scripts/setup-tools or from PATH."""

import os
import shutil
import subprocess
from contextlib import contextmanager

from tests.nodes import ROOT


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
