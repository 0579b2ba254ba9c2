"""`verbatim check`: everything that can be known about a run before it starts. It writes nothing."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from statistics import median
from textwrap import wrap

from actors.rollout.tasks import GroupReport
from common.chat.demonstrations import demonstration
from common.chat.prefixes import verify
from common.chat.prompts import prompt_ids
from common.config import Config, Request
from common.data.examples import Example
from common.errors import RunError
from common.groups import GroupId
from common.tokenizer.tokenizer import Tokenizer
from common.turns import Turn, to_rows
from verbatim import plan as startup
from verbatim.commands.check.resources import describe_resources, fits_here
from verbatim.monitoring.console import Console, number
from verbatim.monitoring.metrics import KL, summarise
from verbatim.plan import Prepared
from verbatim.prompts import Prompts
from verbatim.run_folder import inspect_folder
from verbatim.runtime import cluster
from verbatim.runtime.startup import Team

TOKENS_SHOWN = 60  # at each end of a stretch with one mask


def check(config: Config, config_folder: Path, prompts: int) -> None:
    config, command, console = startup.as_a_stage(config), config.implied_kind, Console()
    if command == "sft":
        console.say("config     has no rewards, environment or teacher, so it is checked for SFT")
    inputs = startup.read_inputs(config, config_folder, command, startup.known_tags([config.model]))
    done = inspect_folder(config, command)
    console.say(
        f"config     valid for `verbatim {command}`" + (f", which would resume after step {done}" if done else "")
    )

    # One actor of each kind, on whatever is here, so that a config for a cluster can be checked on one machine.
    # A model that is spread over several GPUs is tried as it is configured, if the cluster has them.
    modest = Request(gpus=None if prompts else 0)
    trial = config.changed(
        train={"ranks": 1},
        rollout={"actors": 1, "tensor_parallel": 1, "weight_transfer": "object_store"},
        resources={"learner": modest, "rollout": modest, "teacher": modest},
    )
    trial = trial.changed(teacher={"actors": 1, "tensor_parallel": 1}) if config.teacher else trial
    console.doing("starting Ray")
    with ExitStack() as stack:
        is_our_own = stack.enter_context(cluster.connected())
        spread = config.changed(rollout={"actors": 1})
        widths = (part.tensor_parallel for part in (config.rollout, config.teacher) if part)
        if prompts and max(config.train.ranks, *widths) > 1 and fits_here(spread, command):
            trial = spread
        team = stack.enter_context(startup.placed(trial, command, not is_our_own, console))
        prepared = startup.prepare(team, trial, inputs, {}, console)
        tokenizer = Tokenizer(prepared.tokenizer)
        _describe_data(console, config, prepared, tokenizer)
        describe_resources(console, config, command, prepared.longest, team.gpu_sizes())
        row = prepared.train[0]
        if prompts:
            console.doing("loading the model")
            for warning in team.load_models(prepared.longest, 0)[0]:
                console.warn(warning)
        if command == "sft":
            for part in demonstration(tokenizer, row, config.episode.history).rows:
                _show_tokens(console, tokenizer, row, part.token_ids.tolist(), part.loss_mask.tolist())
            if prompts:
                loss = team.measure(prepared.train[:prompts]).metrics()["loss"]
                console.say(f"loss       {number(loss)} on the first rows, before training")
        else:
            _try_rewards(console, trial, team, prepared, tokenizer, prompts)


def _describe_data(console: Console, config: Config, prepared: Prepared, tokenizer: Tokenizer) -> None:
    rows, lengths, train = prepared.train, prepared.lengths, config.train
    passes = train.steps * train.groups_per_step / len(rows)
    console.say(
        f"data       {len(rows)} rows, {len(prepared.held_out)} held out; {train.steps} steps make {passes:.2g} passes"
    )
    known = {str(row.prompt or row.completion) for row in rows}
    if shared := [row for row in prepared.held_out if str(row.prompt or row.completion) in known]:
        console.warn(f"{len(shared)} held-out prompt(s) are also trained on, such as {shared[0].place}")
    kind = "rows" if rows[0].completion else "prompts"
    console.say(f"lengths    {kind} of {min(lengths)} to {max(lengths)} tokens, median {median(lengths):g}")
    if plain := sum(isinstance(row.prompt, str) for row in rows):
        has_template = bool(tokenizer.transformers.chat_template)
        console.say(f"template   not used for {plain} string prompts" + "; data.chat: true would use it" * has_template)
    else:
        console.say(f"template   from {config.model.chat_template or 'the model'}; it renders every row")
        for name, verdict in verify(tokenizer.template).items():
            console.say(f"  {name:<9} {verdict}")
    if tools := {str(tool.get("function", tool).get("name")) for row in rows for tool in row.tools}:
        console.say(f"tools      {', '.join(sorted(tools))}")
    stops = ", ".join(f"{tokenizer.piece(token)} ({token})" for token in tokenizer.stop_ids)
    console.say(
        f"tokenizer  {tokenizer.frozen.fingerprint[:16]}, {tokenizer.frozen.id_count} IDs; stops at {stops or 'none'}"
    )
    if tags := tokenizer.frozen.tags:
        _describe_tags(console, config, rows, tokenizer, tags)


def _describe_tags(
    console: Console, config: Config, rows: Sequence[Example], tokenizer: Tokenizer, tags: dict[str, int]
) -> None:
    """By ID, since the template may write a tag that the data does not."""
    places: dict[str, Counter[int]] = {"prompts": Counter(), "answers": Counter()}
    for row in rows:
        if not row.completion:
            places["prompts"].update(set(prompt_ids(tokenizer, row)))
            continue
        parts = demonstration(tokenizer, row, config.episode.history).rows
        for flag, counts in enumerate(places.values()):
            counts.update({token for part in parts for token in part.token_ids[part.loss_mask == flag].tolist()})
    for tag, token in tags.items():
        found = "".join(f", in {counts[token]} {name}" for name, counts in places.items() if counts[token])
        console.say(f"tag        {tag} ({token}){found}")
        if rows[0].completion and not found:
            console.warn(f"{tag} is in no row, so it will not be learned")


def _try_rewards(
    console: Console, config: Config, team: Team, prepared: Prepared, tokenizer: Tokenizer, count: int
) -> None:
    reports: Sequence[GroupReport] = []
    row = prepared.train[0]
    if count:
        prompts = Prompts(config.changed(train={"groups_per_step": count}), prepared.train, [])
        team.bring_engines_up(0)
        for gap in team.fleet.probe(prompts.for_probe(0)):
            console.say(f"sampler    agrees with the learner: their logprobs differ by {gap['mean']:.0e}")
        tasks = [replace(prompts.for_group(GroupId(1, slot)), wants_answers=True) for slot in range(count)]
        reports, row = team.fleet.evaluate(tasks), tasks[0].row
    for part in reports[0].answers[0].rows if reports else to_rows([Turn(prompt_ids(tokenizer, row), [])]):
        _show_tokens(console, tokenizer, row, part.token_ids.tolist(), part.loss_mask.tolist())
    if not reports:
        if config.reward_weights:
            console.say("rewards    load, and get the arguments that they ask for; they were not tried")
        return
    summary = summarise(reports, config.max_reward)
    if config.teacher:
        masked = summary["distill/frac_masked"]
        console.say(f"teacher    reverse KL {number(summary[KL])} per byte; {masked:.0%} of tokens were masked")
        if masked == 1:
            raise RunError("the teacher could score no token")
    means = ", ".join(f"{name} {number(summary[f'rewards/{name}/mean'])}" for name in config.reward_weights)
    console.say(f"rewards    {means or 'none'}; {summary['completions/clipped_ratio']:.0%} of samples were cut off")
    for task, report in zip(tasks, reports, strict=True):
        console.prompt(task.row.prompt)
        ranked = sorted(zip(report.answers, report.rewards, strict=True), key=lambda pair: pair[1] or 0)
        for answer, reward in (ranked[-1], ranked[0]):
            console.answer(answer.text, reward, answer.earlier)
    console.reward_errors(reports)
    if config.reward_weights and summary["reward"] is None:
        raise RunError("no sample got a reward: the rewards failed, or returned None")
    if config.reward_weights and not summary["reward_variance_within_groups"]:
        console.warn("no group's rewards differed, and GRPO learns only from those that do")


def _show_tokens(console: Console, tokenizer: Tokenizer, row: Example, ids: list[int], mask: list[int]) -> None:
    console.say(f"tokens     of {row.place}, each after its ID; the loss is on mask 1")
    for flag, stretch in groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1]):
        # A space that `wrap` does not know keeps each token on one line.
        cells = [f"{token}:{tokenizer.piece(token)!r}".replace(" ", "\0") for token, _ in stretch]
        if len(cells) > 2 * TOKENS_SHOWN:
            cells[TOKENS_SHOWN:-TOKENS_SHOWN] = [f"(... {len(cells) - 2 * TOKENS_SHOWN} more ...)"]
        for line in wrap(" ".join(cells), 100, break_long_words=False, break_on_hyphens=False):
            console.say(f"  mask {flag}   " + line.replace("\0", " "), "green" if flag else "dim")
