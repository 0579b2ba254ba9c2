"""Trials that go wrong, for the doctor to run in processes of their own."""

import os
import resource
import signal
import subprocess
import threading

from verbatim.commands.doctor.findings import Finding


def noisy(setup, folder):
    os.write(1, b"a library's banner \xff\n")
    yield Finding("first", "pass", "it worked")


def raises(setup, folder):
    yield from noisy(setup, folder)
    raise OSError("no such\ndriver")


def crashes(setup, folder):
    yield from noisy(setup, folder)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.raise_signal(signal.SIGSEGV)


def hangs(setup, folder):
    yield Finding("first", "pass", str(subprocess.Popen(["sleep", "600"]).pid))
    threading.Event().wait()
