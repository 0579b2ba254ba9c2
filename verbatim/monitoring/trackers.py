"""Copies each step's figures to TensorBoard and to Weights & Biases. metrics.jsonl stays the record."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec

from common.config import Config, MetricsConfig
from common.errors import InputError
from common.store import RunStore
from verbatim.monitoring.console import Console
from verbatim.monitoring.metrics import Metrics

Sink = Callable[[Metrics], None]  # what it gets has a `step`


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
            try:
                sinks.append(_harmless(name, stack.enter_context(openers[name](config, step)), console))
            except InputError as error:
                if not step:
                    raise
                console.warn(f"{error}\nThe run goes on without it")  # an outage must not stop a resume
        yield sinks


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
    wandb, settings, folder = import_module("wandb"), config.metrics.wandb, config.run.dir
    assert settings
    try:
        run = wandb.init(
            project=settings.project,
            entity=settings.entity,
            name=settings.name or folder.name,
            id=RunStore(folder).wandb_id(),
            resume="allow",
            dir=folder,
            config=config.model_dump(mode="json"),
            settings=wandb.Settings(console="off", quiet=True),
        )
    except wandb.Error as error:
        raise InputError(f"metrics.wandb: {error}\nSet WANDB_API_KEY, or WANDB_MODE=offline") from None
    run.define_metric("*", step_metric="step")  # its own counter refuses the steps that a resume trains again
    status = 1
    try:  # as a context manager it would print the traceback of any failure
        yield run.log
        status = 0
    finally:
        run.finish(status)


def _harmless(name: str, sink: Sink, console: Console) -> Sink:
    has_warned = False

    def write(metrics: Metrics) -> None:
        nonlocal has_warned
        try:
            sink({key: value for key, value in metrics.items() if isinstance(value, int | float)})
        except Exception as error:  # a chart is not worth a run
            if not has_warned:
                console.warn(f"metrics.{name} failed, and may miss steps from {metrics['step']} on: {error}")
            has_warned = True

    return write
