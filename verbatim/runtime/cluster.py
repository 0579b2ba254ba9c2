"""Joins the Ray cluster that is there, or starts one that talks to nothing beyond this machine."""

import logging
import os
import secrets
import signal
import site
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from common.errors import RunError

TOKEN = secrets.token_hex(32)  # one for each cluster that this process starts, as Ray keeps the first that it reads


@contextmanager
def connected() -> Iterator[bool]:
    """Yields whether the cluster is our own, and so can never grow."""
    import ray

    if ray.is_initialized():
        yield False
        return
    with ExitStack() as stack:
        address = os.environ.get("RAY_ADDRESS", "local") or "local"
        try:
            if address == "local":
                _start_local(stack)
            else:
                ray.init(address, logging_level=logging.ERROR)
        except ConnectionError as error:
            raise RunError(f"cannot reach the Ray cluster at {address} (from RAY_ADDRESS): {error}") from None
        stack.callback(ray.shutdown)
        yield address == "local"


def _start_local(stack: ExitStack) -> None:
    import ray
    from ray._private import ray_constants

    stack.enter_context(
        _environment(
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on Linux too, this is what keeps Ray on loopback
            RAY_USAGE_STATS_ENABLED="0",
            RAY_worker_niceness="0",  # at Ray's 15, any other busy process starves them
            RAY_AUTH_TOKEN=os.environ.get("RAY_AUTH_TOKEN") or TOKEN,
            GLOO_SOCKET_IFNAME=os.environ.get("GLOO_SOCKET_IFNAME", "lo"),
        )
    )
    # Ray read these two from the environment when it was imported.
    for name in ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"):
        stack.callback(setattr, ray_constants, name, getattr(ray_constants, name))
        setattr(ray_constants, name, False)

    # Even with usage statistics off, the head asks three cloud metadata services where it runs, unless its home
    # has this file. Workers get the real home back, for their model cache and their tokens.
    home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="verbatim-ray-")))
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    for_workers = {"env_vars": {"HOME": str(Path.home())}}
    # A closed terminal signals the whole process group. Ray's processes inherit this mask, and so live to save the run.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
    try:
        with _environment(HOME=str(home), PYTHONUSERBASE=site.getuserbase()):
            ray.init("local", include_dashboard=False, logging_level=logging.ERROR, runtime_env=for_workers)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
