"""Runs each group of checks in a process of its own, which may crash, hang or print what it likes."""

import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from common.errors import InputError, VerbatimError
from verbatim.commands.doctor.findings import Finding

JOB, FINDINGS = "job.json", "findings.jsonl"
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "RAY_ADDRESS": "local",  # this machine's, and never a cluster's
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # as vLLM chooses inside an actor
}


@dataclass(frozen=True)
class Setup:
    engine: str = "auto"
    device: str = "cpu"
    dtype: str = "float32"


@dataclass(frozen=True)
class Trial:
    function: str  # `module:name`. It takes the setup and an empty folder, and yields a finding for each check
    remedies: dict[str, str]  # its checks in their order, each with the remedy for a failure that it does not foresee

    def attempt(self, setup: Setup, folder: Path) -> Iterator[Finding]:
        """In this process. An exception fails the check that was being tried."""
        count = 0
        try:
            for finding in pkgutil.resolve_name(self.function)(setup, folder):
                count += 1
                yield finding
        except Exception as error:  # libraries and drivers fail in many ways
            traceback.print_exc()
            cause = str(error) if isinstance(error, VerbatimError) else f"{type(error).__name__}: {error}"
            remedy = "Do as the message says." if isinstance(error, InputError) else None
            yield from self.broken_off(count, " ".join(cause.split())[:600], remedy)

    def broken_off(self, count: int, cause: str, remedy: str | None = None) -> Iterator[Finding]:
        """The findings that follow the first so many."""
        rest = list(self.remedies)[count:]
        if rest:
            yield Finding(rest[0], "fail", cause, remedy or self.remedies[rest[0]])
        for check in rest[1:]:
            yield Finding(check, "not tried", f"it comes after {rest[0]}, which failed", "Mend that first.")

    @contextmanager
    def started(self, setup: Setup, timeout_s: float) -> Iterator[Callable[[], list[Finding]]]:
        """Yields a function that waits for the findings. Leaving ends every process that the trial started."""
        deadline = time.monotonic() + timeout_s
        with (
            tempfile.TemporaryDirectory(prefix="verbatim-doctor-", ignore_cleanup_errors=True) as folder,
            tempfile.TemporaryFile() as output,
        ):
            Path(folder, JOB).write_text(json.dumps([asdict(self), asdict(setup)]))
            Path(folder, FINDINGS).touch()
            process = subprocess.Popen(
                [sys.executable, "-u", "-X", "faulthandler", "-m", __name__, folder],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )

            def findings() -> list[Finding]:
                try:
                    status = process.wait(max(0, deadline - time.monotonic()))
                    how = f"status {status}" if status >= 0 else f"the signal {signal.strsignal(-status)!r}"
                    cause, remedy = f"its process ended with {how}", None
                except subprocess.TimeoutExpired:
                    cause, remedy = f"it had not finished after {timeout_s:g} s", "On a slow machine, raise --timeout."
                found = [Finding(**json.loads(line)) for line in Path(folder, FINDINGS).read_text().split("\n")[:-1]]
                found += self.broken_off(len(found), cause, remedy)
                output.seek(0)
                return _with_log(found, output.read())

            with process:
                try:
                    yield findings
                finally:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)

    def run(self, setup: Setup, timeout_s: float) -> list[Finding]:
        with self.started(setup, timeout_s) as findings:
            return findings()


def _with_log(findings: list[Finding], output: bytes) -> list[Finding]:
    if not output or all(finding.verdict != "fail" for finding in findings):
        return findings
    with tempfile.NamedTemporaryFile(prefix="verbatim-doctor-", suffix=".log", delete=False) as log:
        log.write(output)
    return [replace(finding, log=log.name) if finding.verdict == "fail" else finding for finding in findings]


def _end_with_the_doctor() -> None:
    """The doctor holds the other end of standard input, and writes nothing."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def _main(folder: Path) -> None:
    threading.Thread(target=_end_with_the_doctor, daemon=True).start()
    trial, setup = json.loads((folder / JOB).read_text())
    (scratch := folder / "scratch").mkdir()
    with (folder / FINDINGS).open("w") as file:
        for finding in Trial(**trial).attempt(Setup(**setup), scratch):
            print(json.dumps(asdict(finding)), file=file, flush=True)
    os._exit(0)  # a library's thread may never end


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
