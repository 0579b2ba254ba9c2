"""What a command reads from the user's files. It comes before Ray, so that a mistake in them is found at once."""

import inspect
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from actors.rewards import builtin
from actors.rewards.judge import Judge
from actors.rewards.retries import Limits
from actors.rewards.reward_model import RewardModel
from actors.rewards.worker import PROVIDED
from actors.rollout.tasks import GroupSettings
from actors.tools.worker import Toolkit
from common import user_code
from common.config import Config, RewardConfig, Role, RunKind
from common.data.examples import Example, read_examples
from common.errors import InputError
from common.model.source import Source
from common.store import RunStore
from common.user_code import UserCode
from verbatim.gold_answers import check_answers

# The built-in rewards that are classes. Their fields are their options, and a worker calls `load` once.
MODEL_REWARDS: dict[str, Any] = {"judge": Judge, "reward_model": RewardModel}
JUDGE_CONCURRENCY = 32


@dataclass(frozen=True)
class Inputs:
    kind: RunKind
    config: Config
    models: dict[Role, Source]
    tags: list[str]  # those that the model inherits, and those that the config adds
    groups: GroupSettings
    train: list[Example]
    held_out: list[Example]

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
    sources = compared or [Source.of(config.model).continued()]
    inherited = [tag for source in sources for tag in _inherited_tags(source)]
    tags = list(dict.fromkeys([*inherited, *config.model.tags]))
    if inherited and kind in ("train", "distill"):
        config = _with_learned_tags(config)
    models: dict[Role, Source] = {"student": sources[0]}
    # The config now names the checkpoints that the names of runs stand for, and the shape of a continued adapter.
    config = config.changed(run={"dir": config.run.dir.resolve()}).model_copy(update={"model": sources[0].model})
    if config.teacher:
        models["teacher"] = Source.of(config.teacher.model)
        config = config.changed(teacher={"name": models["teacher"].model.name})

    rewards = {reward.name: _gather(reward, folder, tags) for reward in config.rewards}
    train = [] if kind == "eval" else read_examples(config.data.train, config.data, kind == "sft")
    held_out = read_examples(config.data.eval, config.data, kind == "sft") if config.data.eval else []
    toolkit = Toolkit(
        [user_code.gather(tool, folder) for tool in config.tools],
        {name: user_code.gather(factory, folder) for name, factory in config.environments.items()},
    )
    if toolkit:
        train, held_out = ([_in_environment(row, config) for row in rows] for rows in (train, held_out))
    columns = [name for name in (train or held_out)[0].columns if name in (held_out or train)[0].columns]
    sections = config.scoring, config.episode, config.rollout.stop, config.train.mask_truncated
    limits = {reward.name: _limits(reward, config.rollout.actors) for reward in config.rewards}
    groups = GroupSettings(rewards, config.reward_weights, toolkit, columns, *sections, limits)
    held_out = held_out[: config.eval.max_rows]
    for reward in config.rewards:
        check_answers(reward, [*train, *held_out])
    return Inputs(kind, config, models, tags, groups, train, held_out)


def _inherited_tags(source: Source) -> Iterator[str]:
    if frozen := source.frozen():
        yield from frozen.tags
    elif source.is_adapter:
        from common.tokenizer.freezing import from_files  # here, as it loads transformers

        yield from from_files(source).tags


def _with_learned_tags(config: Config) -> Config:
    """At the faster rate for new tags, a policy unlearns them. A run that began at that rate keeps it, though."""
    store = RunStore(config.run.dir)
    if config.train.tag_lr or (store.has_begun and not store.identity().get("train.tag_lr")):
        return config
    return config.changed(train={"tag_lr": config.train.lr / 10})


def _in_environment(row: Example, config: Config) -> Example:
    if isinstance(row.prompt, str):
        raise InputError(f"{row.place}: with tools or an environment a prompt must be a chat; set data.chat: true")
    if not isinstance(config.environment, dict):
        return row
    if not isinstance(name := row.columns.get("environment"), str) or name not in config.environment:
        raise InputError(f'{row.place}: "environment" is {name!r:.80}, and must be {" or ".join(config.environment)}')
    return replace(row, environment=name)


def _limits(reward: RewardConfig, actors: int) -> Limits:
    """Each rollout actor gets an equal share, so the limit holds with no state that a lost actor could take along."""
    most = reward.max_concurrency or (JUDGE_CONCURRENCY if reward.function == "judge" else None)
    return Limits(most and max(1, most // actors), reward.retries, reward.backoff_s)


def _gather(reward: RewardConfig, folder: Path, tags: list[str]) -> UserCode:
    if not reward.is_built_in:
        return replace(user_code.gather(reward.function, folder), options=reward.options)
    function = MODEL_REWARDS.get(reward.function) or getattr(builtin, reward.function)
    options = {"tags": tags} | reward.options if reward.function == "tag_format" else reward.options
    known = inspect.signature(function).parameters.keys() - {*PROVIDED, "answer", "others", "_"}
    try:
        if unknown := options.keys() - known:
            raise ValueError(f"it has no option {min(unknown)!r}; use {', '.join(sorted(known))}")
        inside = options.get("inside")
        if isinstance(inside, str) and inside not in tags and (close := get_close_matches(inside, tags, 1, 0.8)):
            raise ValueError(f"options.inside: {inside} is not one of the model's tags; did you mean {close[0]}?")
        nothing: dict[str, list] = {} if reward.function in MODEL_REWARDS else {"completions": [], "answer": []}
        function(**nothing, **options)  # with nothing to score, it only checks its options
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"reward {reward.name}: options.{fault['loc'][0]}: {fault['msg']}") from None
    except ValueError as error:
        raise InputError(f"reward {reward.name}: {error}") from None
    return UserCode(function.__module__, function.__name__, folder, {}, options, is_built_in=True)
