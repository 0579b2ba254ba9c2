"""Copies each step's figures to TensorBoard and to Weights & Biases. metrics.jsonl stays the record."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from operator import itemgetter
from pathlib import Path
from queue import SimpleQueue
from tempfile import gettempdir
from threading import Event, Lock, Thread
from typing import Any

from common.config import Config, MetricsConfig
from common.errors import InputError
from common.store import RunStore
from verbatim.monitoring.console import Console
from verbatim.monitoring.metrics import Metrics

Sink = Callable[[Metrics], None]  # what it gets has a `step`

START_S = 5  # a new run waits this long for a tracker to refuse it. In an outage, a try fails only after RETRY_S
RETRY_S = 30  # for one try to open a tracker, and between two
FINISH_S = 30
FREE_FORM = {"options", "template_options", "vllm", "command", "url"}  # any text under these may be a secret
URL_WITH_SECRET = re.compile(r"://\S*[@?]")
IN_USE = {"tensorboard": Lock(), "wandb": Lock()}  # after a restart, the last attempt's thread may not have ended


def require_installed(config: MetricsConfig) -> None:
    for name in ("tensorboard", "wandb"):
        if getattr(config, name) and not find_spec(name):
            raise InputError(f"metrics.{name}: it is not installed; install the `{name}` extra")


@contextmanager
def opened(config: Config, step: int, console: Console) -> Iterator[list[Sink]]:
    """For a run that goes on after `step`."""
    with ExitStack() as stack:
        openers = {"tensorboard": _tensorboard, "wandb": _wandb}
        sinks = []
        for name in (name for name in openers if getattr(config.metrics, name)):
            sinks.append(stack.enter_context(relay := _Relay(name, partial(openers[name], config, step), console)))
            if not step:  # a refusal must not stop a resume
                relay.require_accepted()
        yield sinks


class _Relay:
    """Drives a tracker from a thread. The figures wait in a queue for as long as it does not open, or is slow."""

    def __init__(self, name: str, opener: Callable[[], AbstractContextManager[Sink]], console: Console) -> None:
        self._name, self._opener, self._console = name, opener, console
        self._queue: SimpleQueue[Metrics | None] = SimpleQueue()
        self._has_answered, self._is_closed = Event(), Event()
        self._error: Exception | None = None
        self._ending: tuple[Any, Any, Any] = None, None, None
        self._thread = Thread(target=self._work, name=name, daemon=True)

    def __enter__(self) -> Sink:
        self._thread.start()
        return lambda metrics: self._queue.put(_numbers(metrics))

    def require_accepted(self) -> None:
        if not self._has_answered.wait(START_S):
            self._warn("it has not answered yet. The run goes on, and it will get the steps that it has missed")
        elif isinstance(self._error, InputError):
            raise InputError(f"metrics.{self._name}: {self._error}")

    def __exit__(self, *ending: Any) -> None:
        self._ending = ending
        self._is_closed.set()
        self._queue.put(None)
        self._thread.join(FINISH_S + START_S)
        if self._thread.is_alive():
            self._warn("it did not finish in time, and may lack the last steps")

    def _work(self) -> None:
        with IN_USE[self._name]:
            while not (sink := self._try((tracker := self._opener()).__enter__)):
                if self._is_closed.wait(RETRY_S):
                    return
            for metrics in iter(self._queue.get, None):
                self._try(sink, metrics)
            self._try(tracker.__exit__, *self._ending)

    def _try(self, call: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return call(*arguments)
        except Exception as error:  # a chart is not worth a run
            if not self._error:
                self._warn(f"it failed, and may miss steps: {error}")
            self._error = error
        finally:
            self._has_answered.set()

    def _warn(self, text: str) -> None:
        self._console.warn(f"metrics.{self._name}: {text}")


@contextmanager
def _tensorboard(config: Config, step: int) -> Iterator[Sink]:
    from torch.utils.tensorboard import SummaryWriter

    folder = RunStore(config.run.dir).tensorboard
    # TensorBoard hides what an earlier attempt wrote from `purge_step` on.
    with SummaryWriter(folder, purge_step=step and step + 1, flush_secs=10) as writer:

        def write(metrics: Metrics) -> None:
            for name, value in metrics.items():
                if name != "step":
                    writer.add_scalar(name, value, metrics["step"])

        yield write


@contextmanager
def _wandb(config: Config, step: int) -> Iterator[Sink]:
    wandb, settings, store = import_module("wandb"), config.metrics.wandb, RunStore(config.run.dir)
    assert settings
    limits = {"init_timeout": RETRY_S, "finish_timeout": FINISH_S}
    private = {"x_disable_meta": True, "disable_git": True}  # the command line and a remote's URL may hold secrets
    try:
        run = wandb.init(
            project=settings.project,
            entity=settings.entity,
            name=settings.name or store.path.name,
            id=store.wandb_id(),
            resume="allow",
            dir=store.path if isinstance(store.path, Path) else gettempdir(),
            config=_without_secrets(config.model_dump(mode="json")),
            settings=wandb.Settings(console="off", quiet=True, **limits, **private),
        )
    except wandb.Error as error:
        wandb.teardown()  # or its service would hold on to the run's ID, and refuse the next try
        raise InputError(f"{error}\nUnless it is down, check WANDB_API_KEY, or set WANDB_MODE=offline") from None
    status = 1
    try:  # as a context manager it would print the traceback of any failure
        run.define_metric("*", step_metric="step")  # its own counter refuses the steps that a resume trains again
        received = run.summary.get("step", 0) if step and not run.offline else step
        for record in sorted(store.metrics() + store.evaluations(), key=itemgetter("step")):
            if received < record["step"] <= step:  # an earlier process ended during an outage
                run.log(_numbers(record))
        yield run.log
        status = 0
    finally:
        run.finish(status)


def _numbers(metrics: Metrics) -> Metrics:
    return {key: value for key, value in metrics.items() if isinstance(value, int | float)}


def _without_secrets(value: Any, is_free_form: bool = False) -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(own, is_free_form or key in FREE_FORM) for key, own in value.items()}
    if isinstance(value, list):
        return [_without_secrets(own, is_free_form) for own in value]
    is_private = isinstance(value, str) and (is_free_form or URL_WITH_SECRET.search(value))
    return "(hidden)" if is_private else value
