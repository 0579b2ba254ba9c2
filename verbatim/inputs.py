"""What a command reads from the user's files. It comes before Ray, so that a mistake in them is found at once."""

import inspect
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from actors.agents.worker import Agent
from actors.rewards import builtin
from actors.rewards.judge import Judge
from actors.rewards.retries import Limits
from actors.rewards.reward_model import RewardModel
from actors.rewards.worker import PROVIDED
from actors.rollout.tasks import GroupSettings
from actors.tools.worker import Toolkit
from common.config import Config, DataSource, RewardConfig, Role, RunKind, Task
from common.data.examples import Example, read_examples
from common.errors import InputError, RunError
from common.model.downloads import Commits, commit_of
from common.model.source import Source
from common.store import Record, RunStore
from common.user_code import UserCode
from verbatim.gold_answers import check_answers
from verbatim.sending import CodeFinder

# The built-in rewards that are classes. Their fields are their options, and a worker calls `load` once.
MODEL_REWARDS: dict[str, Any] = {"judge": Judge, "reward_model": RewardModel}
JUDGE_CONCURRENCY = 32


@dataclass(frozen=True)
class Inputs:
    kind: RunKind
    config: Config
    models: dict[Role, Source]
    tags: list[str]  # those that the model inherits, and those that the config adds
    tasks: dict[str, GroupSettings]  # a run that is no mixture has one, with the empty name
    train: list[Example]
    held_out: list[Example]
    objective: dict[str, UserCode]  # the "loss" and the "advantage", if they are the user's own
    callbacks: list[Callable[..., Any]]
    commits: Commits  # of all that comes from the hub

    @property
    def code(self) -> dict[Path, bytes]:
        """All of the user's that the workers run."""
        codes = list(self.objective.values())
        for task in self.tasks.values():
            codes += [*task.rewards.values(), *task.toolkit.tools, *task.toolkit.environments.values()]
            codes += [task.agent.code] if task.agent and task.agent.code else []
        return {path: text for code in codes for path, text in code.texts.items()}

    @property
    def store(self) -> RunStore:
        return RunStore(self.config.run.dir)


def read_inputs(config: Config, folder: Path, kind: RunKind, compared: Sequence[Source] = ()) -> Inputs:
    """`folder` is the config's. In an evaluation the `compared` models take the place of its own, the first first."""
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and not config.run.dir.is_absolute():
        raise InputError(
            f"run.dir: {config.run.dir} is relative, so in a submitted job it would be in Ray's temporary copy of "
            "the working directory, and be deleted with it. Add run.dir=/an/absolute/path"
        )
    commits = stored_commits(config)
    sources = compared or [Source.of(config.model, commits).continued()]
    if sources[0].base.quantization and kind != "eval" and (not config.model.lora or config.train.ranks > 1):
        remedy = "needs model.lora" if not config.model.lora else "is for one learner rank; set train.ranks: 1"
        raise InputError(f"model.quantization: nf4 {remedy}. An adapter passes it on, until you `verbatim merge` that")
    inherited = [tag for source in sources for tag in _inherited_tags(source)]
    tags = list(dict.fromkeys([*inherited, *config.model.tags]))
    if inherited and kind in ("train", "distill"):
        config = _with_learned_tags(config)
    models: dict[Role, Source] = {"student": sources[0]}
    # The config now names the checkpoints that the names of runs stand for, and the shape of a continued adapter.
    # It keeps the revisions that were asked for, so files must be read through `models`.
    model = sources[0].model.model_copy(update={"revision": config.model.revision})
    config = config.changed(run={"dir": config.run.dir.resolve()}).model_copy(update={"model": model})
    if config.teacher:
        models["teacher"] = Source.of(config.teacher.model, commits)
        config = config.changed(teacher={"name": models["teacher"].model.name})

    find, train, held_out, tasks = CodeFinder(folder, config.objects), list[Example](), list[Example](), {}
    for name, task in config.all_tasks.items():
        rewards = {reward.name: _gather(reward, find, tags, task.max_sampled, commits) for reward in task.rewards}
        toolkit = Toolkit(
            [find(tool) for tool in task.tools if isinstance(tool, str)],
            {kind: find(own) for kind, own in task.environments.items()},
            [tool for tool in task.tools if not isinstance(tool, str)],
        )
        own_train = _read(None if kind == "eval" else task.data.train, name, config, kind, len(train), commits)
        own_held_out = _read(task.data.eval, name, config, kind, len(held_out), commits)
        rows = [*own_train, *own_held_out[: config.eval.max_rows]]
        columns = [column for column in rows[0].columns if column in rows[-1].columns]
        episode = config.episode.model_copy(update={"max_turns": task.max_turns})
        sections = config.scoring, episode, config.rollout.stop, config.train.mask_truncated
        limits = {reward.name: _limits(reward, config.rollout.actors) for reward in task.rewards}
        tasks[name] = GroupSettings(
            rewards, task.reward_weights, toolkit, columns, *sections, limits, list(config.reward_weights),
            _agent(task, config, find),
        )  # fmt: skip
        for reward in task.rewards:
            check_answers(reward, rows)
        train, held_out = train + own_train, held_out + rows[len(own_train) :]
    if model.image_processor is None and any(row.images for rows in (train, held_out) for row in rows):
        config = config.changed(model={"image_processor": {}})
        models["student"] = models["student"].taking_images()
    if config.teacher and config.model.image_processor is not None:
        raise InputError("teacher: distillation is for text alone, and this run takes images")
    objective = {key: find(own) for key in ("loss", "advantage") if ":" in (own := getattr(config.train, key))}
    callbacks = list(map(find.here, config.callbacks))
    return Inputs(kind, config, models, tags, tasks, train, held_out, objective, callbacks, commits)


def stored_commits(config: Config) -> Commits:
    """Those that the run, or the one that it is forked from, has trained with."""
    return dict(_earlier_identity(config).get("commits", {}))


def _earlier_identity(config: Config) -> Record:
    origin = (store := RunStore(config.run.dir)).origin(config.run.fork)
    return store.identity() if store.has_begun else origin.identity if origin else {}


def _read(
    source: DataSource | None, name: str, config: Config, kind: RunKind, first_id: int, commits: Commits
) -> list[Example]:
    task = config.all_tasks[name]
    if source and re.fullmatch(r"[\w.-]+/[\w.-]+", dataset := source.dataset or ""):
        with nullcontext() if source.revision else suppress(InputError, RunError):  # `datasets` has a cache of its own
            source = source.model_copy(update={"revision": commit_of(dataset, source.revision, commits, "dataset")})
    rows = (
        read_examples(source, task.data, kind == "sft", config.objects.get(source.dataset or "", ())) if source else []
    )
    if name:
        rows = [replace(row, id=first_id + row.id, task=name) for row in rows]
    if config.teacher and config.teacher.context:
        rows = [_with_privilege(row, config.teacher.context) for row in rows]
    return [_in_environment(row, task) for row in rows] if task.tools or task.environment else rows


def _agent(task: Task, config: Config, find: CodeFinder) -> Agent | None:
    if not (agent := task.agent):
        return None
    is_plain = bool(agent.function) or not (task.rewards or config.teacher)
    code = find(agent.function) if agent.function else None
    return Agent(agent, code, config.model.name, is_plain if agent.reward is None else agent.reward)


def _with_privilege(row: Example, template: str) -> Example:
    try:
        return replace(row, privileged=template.format_map({k: v for k, v in row.columns.items() if v is not None}))
    except KeyError as error:
        raise InputError(f"{row.place}: teacher.context needs {error}, which this row does not have") from None
    except (ValueError, LookupError, AttributeError, TypeError) as error:
        raise InputError(f"teacher.context: {error}. Write a column as {{name}}, and a brace as {{{{") from None


def _inherited_tags(source: Source) -> Iterator[str]:
    if frozen := source.frozen():
        yield from frozen.tags
    elif source.is_adapter:
        from common.tokenizer.freezing import from_files  # here, as it loads transformers

        yield from from_files(source).tags


def _with_learned_tags(config: Config) -> Config:
    """At the faster rate for new tags, a policy unlearns them. A run that began so keeps it, as do its forks."""
    earlier = _earlier_identity(config)
    if config.train.tag_lr or (earlier and not earlier.get("train.tag_lr")):
        return config
    return config.changed(train={"tag_lr": config.train.lr / 10})


def _in_environment(row: Example, task: Task) -> Example:
    if isinstance(row.prompt, str):
        raise InputError(f"{row.place}: with tools or an environment a prompt must be a chat; set data.chat: true")
    if not isinstance(task.environment, dict):
        return row
    if not isinstance(name := row.columns.get("environment"), str) or name not in task.environment:
        raise InputError(f'{row.place}: "environment" is {name!r:.80}, and must be {" or ".join(task.environment)}')
    return replace(row, environment=name)


def _limits(reward: RewardConfig, actors: int) -> Limits:
    """Each rollout actor gets an equal share, so the limit holds with no state that a lost actor could take along."""
    most = reward.max_concurrency or (JUDGE_CONCURRENCY if reward.function == "judge" else None)
    return Limits(most and max(1, most // actors), reward.retries, reward.backoff_s)


def _gather(reward: RewardConfig, find: CodeFinder, tags: list[str], max_sampled: int, commits: Commits) -> UserCode:
    if not reward.is_built_in:
        return replace(find(reward.function), options=reward.options)
    function = MODEL_REWARDS.get(reward.function) or getattr(builtin, reward.function)
    defaults: dict[str, dict] = {"tag_format": {"tags": tags}, "overlong": {"limit": max_sampled}}
    options = defaults.get(reward.function, {}) | reward.options
    known = inspect.signature(function).parameters.keys() - {*PROVIDED, "answer", "others", "_"}
    try:
        if unknown := options.keys() - known:
            raise ValueError(f"it has no option {min(unknown)!r}; use {', '.join(sorted(known))}")
        inside = options.get("inside")
        if isinstance(inside, str) and inside not in tags and (close := get_close_matches(inside, tags, 1, 0.8)):
            raise ValueError(f"options.inside: {inside} is not one of the model's tags; did you mean {close[0]}?")
        nothing: dict[str, list] = (
            {} if reward.function in MODEL_REWARDS else {"completions": [], "completion_ids": [], "answer": []}
        )
        function(**nothing, **options)  # with nothing to score, it only checks its options
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"reward {reward.name}: options.{fault['loc'][0]}: {fault['msg']}") from None
    except ValueError as error:
        raise InputError(f"reward {reward.name}: {error}") from None
    if function is RewardModel:
        options |= {"revision": commit_of(options["model"], options.get("revision"), commits)}
    return UserCode(function.__module__, function.__name__, find.folder, {}, options, is_built_in=True)
