"""Resolves all that a run needs to know before it loads any weights: the tokenizer, the rows that fit, the limits."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import ray

from actors.rollout.tasks import GroupSettings
from actors.tools.worker import ToolSpec, ToolWorker
from common.config import DataConfig, DataSource, Role
from common.data.examples import Example, unseen_columns
from common.errors import InputError
from common.hardware import GB
from common.tokenizer.frozen import FrozenTokenizer
from verbatim.inputs import MODEL_REWARDS, Inputs
from verbatim.runtime.calls import each, spawn
from verbatim.runtime.placement import Sides
from verbatim.runtime.supervisor import TOKENIZER, Supervisor

SEAM_TOKENS = 64  # allowed for what a template puts round a reply
ROWS_MEASURED_AT_ONCE = 2**15
AGENTS_OWN = ToolSpec([], has_user_turns=True)  # an agent brings its tools, and decides which columns the model sees


class Limit(NamedTuple):
    """On a row's length. `rule` names the settings that it comes from."""

    tokens: int | None
    noun: str
    rule: str


@dataclass(frozen=True)
class RunPlan(Inputs):
    """Its `train` and `held_out` are the rows that fit."""

    tokenizers: dict[Role, FrozenTokenizer]
    lengths: list[int]  # of the training rows, and then of the held-out ones; in a large set, upper bounds
    longest: Sides[int]  # sequences, with their answers; the teacher's is in its own tokens
    gpu_bytes: Sides[float] | None  # of the smallest GPU on each side, if any is known

    @property
    def tokenizer(self) -> FrozenTokenizer:
        return self.tokenizers["student"]


class _Fitting(NamedTuple):
    """The rows of a task that fit."""

    rows: list[Example]
    lengths: list[int]
    longest: int  # with its answer


def resolve(inputs: Inputs, supervisor: Supervisor) -> RunPlan:
    """It first loads what is quick to load and likely to be wrong."""
    config, console = inputs.config, supervisor.console
    has_rewards = any(task.rewards for task in inputs.tasks.values())
    console.doing("loading the tokenizer and the rewards" if has_rewards else "loading the tokenizer")
    loading = each(supervisor.rollouts, "load_code", inputs.tasks)
    if inputs.objective:
        loading |= each(supervisor.ranks, "try_code", inputs.objective, config.train)
    freezing = {TOKENIZER: supervisor.tokenizer.frozen.remote("student")}  # now, so that all three load at once
    tools = {name: _describe_tools(task, supervisor) for name, task in inputs.tasks.items() if task.toolkit}
    tools |= {name: {"": AGENTS_OWN} for name, task in inputs.tasks.items() if task.agent}
    supervisor.wait("loading the tokenizer", freezing)
    for role in inputs.models:
        supervisor.tokenizers[role] = supervisor.ask_tokenizer("loading the tokenizer", "frozen", role)
    supervisor.wait("loading the rewards", loading)
    specs = [spec for own in tools.values() for spec in own.values()]
    needs = any(spec.tools for spec in specs), any(spec.has_user_turns for spec in specs)
    for role in inputs.models if tools and inputs.kind != "sft" else ():
        if warning := supervisor.ask_tokenizer("trying the template", "require_turns", *needs, role):
            console.warn(warning)

    judges = {own.name for task in config.all_tasks.values() for own in task.rewards if own.function in MODEL_REWARDS}
    for name in sorted(judges) if supervisor.tokenizers["student"].takes_images else ():
        console.warn(f"the reward {name} reads text alone, and does not see the images")

    train, held_out = (
        [_fitting(inputs, name, is_held_out, tools.get(name, {}), supervisor) for name in inputs.tasks]
        for is_held_out in (False, True)
    )
    for warning in supervisor.ask_tokenizer("checking the rows", "warnings", "student"):
        console.warn(warning)
    train_rows, held_out_rows = ([row for own in part for row in own.rows] for part in (train, held_out))
    lengths = [length for own in train + held_out for length in own.lengths]
    learner, engine, teacher = max(own.longest for own in train), max(own.longest for own in train + held_out), 0
    # The learner sees no held-out prompts, but an episode of several turns may be as long as the engine allows.
    if inputs.kind == "sft" or tools or not train_rows:
        learner = engine
    if config.teacher:  # another tokenizer may need more tokens for the same answer
        rows = [row.for_teacher() for row in train_rows + held_out_rows]
        teacher = _teacher_length(inputs, rows, 2 * (engine - min(lengths)), supervisor)
    return RunPlan(
        **vars(replace(inputs, train=train_rows, held_out=held_out_rows)),
        tokenizers=supervisor.tokenizers,
        lengths=lengths,
        longest=Sides(learner, engine, teacher),
        gpu_bytes=_gpu_bytes(config.resources.gpu_memory_gb, supervisor),
    )


def _fitting(
    inputs: Inputs, name: str, is_held_out: bool, tools: dict[str, ToolSpec], supervisor: Supervisor
) -> _Fitting:
    config, task, episode = inputs.config, inputs.config.all_tasks[name], inputs.config.episode
    rows, source = (inputs.held_out, task.data.eval) if is_held_out else (inputs.train, task.data.train)
    answer, setting = task.max_tokens, f"tasks.{name}.max_tokens" if name else "rollout.max_tokens"
    if is_held_out and config.eval.max_tokens:
        answer, setting = config.eval.max_tokens, "eval.max_tokens"
    answer = 0 if inputs.kind == "sft" else answer
    context = supervisor.ask_tokenizer("loading the tokenizer", "context", "student")
    context = _least(context, episode.max_tokens) if tools and answer else context
    limit = _limit(task.data, context, answer, setting)
    rows, lengths = _within(limit, [row for row in rows if row.task == name], tools, source, supervisor)
    if not (rows and tools and answer):
        return _Fitting(rows, lengths, max(lengths) + answer if rows else 0)
    enough = max(lengths) + task.max_turns * (answer + episode.max_reply_tokens + SEAM_TOKENS)
    return _Fitting(rows, lengths, min(filter(None, [context, episode.max_tokens or enough])))


def _describe_tools(task: GroupSettings, supervisor: Supervisor) -> dict[str, ToolSpec]:
    """By environment."""
    worker = {"the tool worker": spawn(ray.remote(ToolWorker), {"num_cpus": 0})}
    try:
        supervisor.call("importing the tools", worker, "load", task.toolkit, task.episode.timeout_s)
        return supervisor.call("describing the tools", worker, "describe", task.columns)[0]
    finally:
        ray.kill(*worker.values())


def _limit(data: DataConfig, context: int | None, new_tokens: int, setting: str) -> Limit:
    if not new_tokens:
        return Limit(_least(context, data.max_tokens), "row", "data.max_tokens, or the model's context")
    most = 0 if context and context <= new_tokens else _least(context and context - new_tokens, data.max_prompt_tokens)
    return Limit(most, "prompt", f"data.max_prompt_tokens, or the model's context less {setting}")


def _within(
    limit: Limit, rows: list[Example], tools: dict[str, ToolSpec], source: DataSource | None, supervisor: Supervisor
) -> tuple[list[Example], list[int]]:
    """The rows that fit, each with its tools, and their lengths."""
    rows = [replace(row, tools=row.tools or tools[row.environment].tools) for row in rows] if tools else rows
    if rows and limit.tokens == 0:
        raise InputError(f"max_tokens leaves no room for a prompt ({limit.rule})")
    lengths = _lengths(rows, limit.tokens, "student", supervisor)
    for warning in unseen_columns(rows) if tools.get("") is not AGENTS_OWN else ():
        supervisor.console.warn(warning)
    kept = [index for index, length in enumerate(lengths) if length <= (limit.tokens or length)]
    over = f"over the limit of {limit.tokens} tokens ({limit.rule})"
    if rows and not kept:
        raise InputError(f"{source}: every {limit.noun} is {over}; the shortest has {min(lengths)}")
    if skipped := len(rows) - len(kept):
        longest = f"{rows[lengths.index(max(lengths))].place} has {max(lengths)}"
        supervisor.console.warn(f"skipped {skipped} of {len(rows)} {limit.noun}s as {over}; {longest}")
    return [rows[index] for index in kept], [lengths[index] for index in kept]


def _teacher_length(inputs: Inputs, rows: list[Example], answer_tokens: int, supervisor: Supervisor) -> int:
    assert inputs.config.teacher
    context = supervisor.ask_tokenizer("loading the tokenizer", "context", "teacher")
    try:
        lengths = _lengths(
            rows, _least(inputs.config.teacher.max_tokens, context and context - 1), "teacher", supervisor
        )
    except InputError as error:
        raise InputError(f"for the teacher, {error}".replace("model.chat_template", "teacher.chat_template")) from None
    length = inputs.config.teacher.max_tokens or max(lengths) + answer_tokens + SEAM_TOKENS
    if context:
        length = min(length, context - 1)
    if over := [row for row, own in zip(rows, lengths, strict=True) if own >= length]:
        message = f"{len(over)} of {len(rows)} prompts, such as {over[0].place}, fill the teacher's {length} tokens"
        if len(over) == len(rows):
            raise InputError(f"{message} (teacher.max_tokens, or its context)")
        supervisor.console.warn(f"{message}, so their answers will be masked")
    return length


def _lengths(rows: list[Example], limit: int | None, role: Role, supervisor: Supervisor) -> list[int]:
    lengths, size = list[int](), ROWS_MEASURED_AT_ONCE
    if supervisor.tokenizers[role].takes_images:
        rows = [row.for_measuring() for row in rows]
    with ThreadPoolExecutor(1) as sender:  # the next rows are on their way while these are measured
        following = sender.submit(ray.put, rows[:size])
        for end in range(size, len(rows) + size, size):
            part, following = following.result(), sender.submit(ray.put, rows[end : end + size])
            lengths += supervisor.ask_tokenizer("checking the rows", "lengths", part, limit, role)
    return lengths


def _gpu_bytes(given_gb: float | None, supervisor: Supervisor) -> Sides[float] | None:
    """A side that has no GPU is given another's."""
    if given_gb:
        return Sides(*[given_gb * GB] * 3)
    sides = zip((supervisor.ranks, supervisor.rollouts, supervisor.teachers), supervisor.slots.gpu_shares, strict=True)
    sizes = [
        min(supervisor.call("asking for the GPUs' memory", own, "gpu_bytes")) if gpus else 0 for own, gpus in sides
    ]
    return Sides(*(size or max(sizes) for size in sizes)) if any(sizes) else None


def _least(*limits: int | None) -> int | None:
    return min(filter(None, limits), default=None)
