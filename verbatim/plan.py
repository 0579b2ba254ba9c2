"""What every command with a config does first, in the order that finds mistakes soonest: files, Ray, the tokenizer."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from actors import user_code
from actors.rewards import builtin as builtin_rewards
from actors.rewards.worker import PROVIDED
from actors.tools.worker import Toolkit
from actors.user_code import UserCode
from common.config import Config, DataSource, ModelConfig, RewardConfig, Role, RunKind
from common.data.examples import Example, read_examples
from common.errors import InputError
from common.model.source import Source
from common.tokenizer.frozen import FrozenTokenizer
from verbatim.monitoring.console import Console
from verbatim.restarts import Restarts
from verbatim.runtime import cluster, stopping
from verbatim.sizes import Lengths

if TYPE_CHECKING:
    from verbatim.runtime.startup import Team

SEAM_TOKENS = 64  # allowed for what a template puts round a reply


@dataclass(frozen=True)
class Inputs:
    rewards: dict[str, UserCode]
    toolkit: Toolkit
    train: list[Example]
    held_out: list[Example]


@dataclass(frozen=True)
class Prepared:
    """The rows that fit, and the tokenizer that measured them."""

    tokenizer: FrozenTokenizer
    train: list[Example]
    held_out: list[Example]
    lengths: list[int]  # of both, in that order
    longest: Lengths


def as_a_stage(config: Config) -> Config:
    """With the checkpoints that the names of runs stand for now, and the shape of an adapter that is continued."""
    config = with_absolute_folder(config).model_copy(update={"model": Source.of(config.model).continued()})
    return config.changed(teacher={"name": Source.of(config.teacher.model).model.name}) if config.teacher else config


def with_absolute_folder(config: Config) -> Config:
    if cluster.in_submitted_job() and not config.run.dir.is_absolute():
        raise InputError(
            f"run.dir: {config.run.dir} is relative, so in a submitted job it would be in Ray's temporary copy of "
            "the working directory, and be deleted with it. Add run.dir=/an/absolute/path"
        )
    return config.changed(run={"dir": config.run.dir.resolve()})


def known_tags(models: Sequence[ModelConfig]) -> list[str]:
    """Those that the models inherit, and those that their settings add."""
    inherited: list[str] = []
    for source in map(Source.of, models):
        if frozen := source.frozen():
            inherited += frozen.tags
        elif source.adapter:
            from common.tokenizer.freezing import from_files  # here, as it loads transformers

            inherited += from_files(source).tags
    return list(dict.fromkeys([*inherited, *(tag for model in models for tag in model.tags)]))


def read_inputs(config: Config, config_folder: Path, command: RunKind, tags: list[str]) -> Inputs:
    is_sft = command == "sft"
    rewards = {} if is_sft else {r.name: _gather(r, config_folder, tags) for r in config.rewards}
    train = [] if command == "eval" else read_examples(config.data.train, config.data, is_sft)
    held_out = read_examples(config.data.eval, config.data, is_sft) if config.data.eval else []
    toolkit = Toolkit(
        [user_code.gather(tool, config_folder) for tool in config.tools],
        {name: user_code.gather(factory, config_folder) for name, factory in config.environments.items()},
    )
    if toolkit:
        train, held_out = ([_in_environment(row, config) for row in rows] for rows in (train, held_out))
    return Inputs(rewards, toolkit, train, held_out[: config.eval.max_rows])


@contextmanager
def placed(config: Config, command: RunKind, can_grow: bool, console: Console) -> Iterator["Team"]:
    # These import Ray, which takes a second that a mistake in the files should not wait for.
    from verbatim.runtime.placement import reserved
    from verbatim.runtime.startup import Team

    console.doing("reserving resources")
    restarts = Restarts(config.run.max_restarts, console)
    with (
        stopping.on_signals(),
        reserved(config, command, can_grow) as slots,
        closing(Team(config, slots, restarts)) as team,
    ):
        yield team


def prepare(
    team: "Team", config: Config, inputs: Inputs, stored: Mapping[Role, FrozenTokenizer], console: Console
) -> Prepared:
    console.doing("loading the tokenizer" + " and the rewards" * bool(inputs.rewards))
    firsts = [rows[0] for rows in (inputs.train, inputs.held_out) if rows]
    columns = [name for name in firsts[0].columns if name in firsts[-1].columns]
    contexts, offers = team.prepare(stored, inputs.rewards, inputs.toolkit, columns)
    context = contexts["student"]
    for warning in team.require_turns(offers.values()) if offers and not firsts[0].completion else ():
        console.warn(warning)

    if firsts[0].completion:
        new_tokens, kind, rule = 0, "row", "data.max_tokens, or the model's context"
        limit = min(filter(None, [context, config.data.max_tokens]), default=None)
    else:
        new_tokens = max(config.rollout.max_tokens * bool(inputs.train), config.eval_max_tokens * bool(inputs.held_out))
        if offers:
            context = min(filter(None, [context, config.episode.max_tokens]), default=None)
        if context and context <= new_tokens:
            raise InputError(f"max_tokens leaves no room for a prompt in the context of {context} tokens")
        kind, rule = "prompt", "data.max_prompt_tokens, or the model's context less max_tokens"
        limit = min(filter(None, [context and context - new_tokens, config.data.max_prompt_tokens]), default=None)

    def within(rows: list[Example], source: DataSource | None) -> list[tuple[Example, int]]:
        if offers:
            rows = [replace(row, tools=row.tools or offers[row.environment].tools) for row in rows]
        lengths = team.lengths(rows) if rows else []
        kept = [(row, length) for row, length in zip(rows, lengths, strict=True) if not limit or length <= limit]
        over = f"over the limit of {limit} tokens ({rule})"
        if rows and not kept:
            raise InputError(f"{source}: every {kind} is {over}; the shortest has {min(lengths)}")
        if skipped := len(rows) - len(kept):
            longest = rows[lengths.index(max(lengths))]
            console.warn(f"skipped {skipped} of {len(rows)} {kind}s as {over}; {longest.place} has {max(lengths)}")
        return kept

    train, held_out = within(inputs.train, config.data.train), within(inputs.held_out, config.data.eval)
    lengths = [length for _, length in train + held_out]
    max_length = max(lengths) + new_tokens
    if offers and new_tokens:
        episode = config.episode
        enough = max(lengths) + episode.max_turns * (new_tokens + episode.max_reply_tokens + SEAM_TOKENS)
        max_length = min(filter(None, [context, episode.max_tokens or enough]))
    is_one_turn = train and new_tokens and not offers
    longest = Lengths(max(lengths[: len(train)]) + config.rollout.max_tokens if is_one_turn else max_length, max_length)
    prepared = Prepared(team.frozen["student"], [r for r, _ in train], [r for r, _ in held_out], lengths, longest)
    if config.teacher:
        length = _teacher_length(team, config.teacher.max_tokens, contexts["teacher"], prepared, console)
        return replace(prepared, longest=longest._replace(teacher=length))
    return prepared


def _teacher_length(team: "Team", limit: int | None, context: int | None, prepared: Prepared, console: Console) -> int:
    rows = prepared.train + prepared.held_out
    try:
        lengths = team.lengths(rows, "teacher")
    except InputError as error:
        raise InputError(f"for the teacher, {error}".replace("model.chat_template", "teacher.chat_template")) from None
    # Another tokenizer may need more tokens for the same answer.
    enough = max(lengths) + 2 * (prepared.longest.engine - min(prepared.lengths)) + SEAM_TOKENS
    length = min(filter(None, [context and context - 1, limit or enough]))
    if over := [row for row, own in zip(rows, lengths, strict=True) if own >= length]:
        message = f"{len(over)} of {len(rows)} prompts, such as {over[0].place}, fill the teacher's {length} tokens"
        if len(over) == len(rows):
            raise InputError(f"{message} (teacher.max_tokens, or its context)")
        console.warn(f"{message}, so their answers will be masked")
    return length


def _in_environment(row: Example, config: Config) -> Example:
    if isinstance(row.prompt, str):
        raise InputError(f"{row.place}: with tools or an environment a prompt must be a chat; set data.chat: true")
    if not isinstance(config.environment, dict):
        return row
    if not isinstance(name := row.columns.get("environment"), str) or name not in config.environment:
        raise InputError(f'{row.place}: "environment" is {name!r:.80}, and must be {" or ".join(config.environment)}')
    return replace(row, environment=name)


def _gather(reward: RewardConfig, folder: Path, tags: list[str]) -> UserCode:
    if not reward.is_built_in:
        return replace(user_code.gather(reward.function, folder), options=reward.options)
    function = getattr(builtin_rewards, reward.function)
    options = {"tags": tags} | reward.options if reward.function == "tag_format" else reward.options
    known = inspect.signature(function).parameters.keys() - {*PROVIDED, "answer", "_"}
    try:
        if unknown := options.keys() - known:
            raise ValueError(f"it has no option {min(unknown)!r}; use {', '.join(sorted(known))}")
        inside = options.get("inside")
        if isinstance(inside, str) and inside not in tags and (close := get_close_matches(inside, tags, 1, 0.8)):
            raise ValueError(f"options.inside: {inside} is not one of the model's tags; did you mean {close[0]}?")
        function(completions=[], answer=[], **options)  # on no completions, it only checks its options
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"reward {reward.name}: options.{fault['loc'][0]}: {fault['msg']}") from None
    except ValueError as error:
        raise InputError(f"reward {reward.name}: {error}") from None
    return UserCode(builtin_rewards.__name__, reward.function, folder, {}, options)
