"""`verbatim check`: everything that can be known about a run before it starts. It writes nothing."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from statistics import median
from textwrap import wrap

import ray

from actors.tasks import GroupReport
from common.chat import prompt_ids
from common.config import Command, Config, Request
from common.conversation import Turn, to_rows
from common.data import PromptRow
from common.demonstrations import demonstration
from common.errors import RunError
from common.prefixes import verify
from common.source import Source
from common.tokenizer import Tokenizer
from verbatim import cluster, startup
from verbatim.metrics import summarise
from verbatim.placement import amounts, bundles
from verbatim.printer import Printer, number
from verbatim.prompts import Prompts
from verbatim.run_folder import inspect_folder
from verbatim.sizes import describe_weights
from verbatim.startup import Prepared
from verbatim.team import Team

TOKENS_SHOWN = 60  # at each end of a stretch with one mask


def check(config: Config, config_folder: Path, prompts: int) -> None:
    """A config with rewards or an environment is checked for `train`, and one without for `sft`."""
    command: Command = "train" if config.reward_weights else "sft"
    config, printer = startup.with_absolute_folder(config), Printer()
    source = Source.of(config.model)
    config = config.model_copy(update={"model": source.continued()})
    if command == "sft":
        printer.say("config     has no rewards and no environment, so it is checked for SFT")
    inputs = startup.read_inputs(config, config_folder, command, startup.known_tags([config.model]))
    done = inspect_folder(config, command)
    printer.say(
        f"config     valid for `verbatim {command}`" + (f", which would resume after step {done}" if done else "")
    )

    # One actor of each kind, on whatever is here, so that a config for a cluster can be checked on one machine.
    modest = Request(gpus=None if prompts else 0)
    trial = config.changed(rollout={"actors": 1}, resources={"learner": modest, "rollout": modest})
    printer.doing("starting Ray")
    with cluster.connected() as is_our_own, startup.placed(trial, command, not is_our_own, printer) as team:
        prepared = startup.prepare(team, trial, inputs, None, printer)
        tokenizer = Tokenizer(prepared.tokenizer)
        _describe_data(printer, config, prepared, tokenizer)
        _describe_resources(printer, config, command, source)
        row = prepared.train[0]
        if prompts:
            printer.doing("loading the model")
            why_unshared, _ = team.load_models(prepared.max_length, 0)
            if why_unshared:
                printer.warn(f"this model cannot share a prompt between rows, so each repeats it: {why_unshared}")
        if command == "sft":
            for part in demonstration(tokenizer, row, config.episode.history).rows:
                _show_tokens(printer, tokenizer, row, part.token_ids.tolist(), part.loss_mask.tolist())
            if prompts:
                loss = team.measure(prepared.train[:prompts]).metrics()["loss"]
                printer.say(f"loss       {number(loss)} on the first rows, before training")
        else:
            _try_rewards(printer, trial, team, prepared, tokenizer, prompts)


def _describe_data(printer: Printer, config: Config, prepared: Prepared, tokenizer: Tokenizer) -> None:
    rows, lengths, train = prepared.train, prepared.lengths, config.train
    passes = train.steps * train.groups_per_step / len(rows)
    printer.say(
        f"data       {len(rows)} rows, {len(prepared.held_out)} held out; {train.steps} steps make {passes:.2g} passes"
    )
    known = {str(row.prompt) for row in rows}
    if shared := [row for row in prepared.held_out if str(row.prompt) in known]:
        printer.warn(f"{len(shared)} held-out prompt(s) are also trained on, such as {shared[0].place}")
    kind = "rows" if rows[0].completion else "prompts"
    printer.say(f"lengths    {kind} of {min(lengths)} to {max(lengths)} tokens, median {median(lengths):g}")
    if plain := sum(isinstance(row.prompt, str) for row in rows):
        has_template = bool(tokenizer.transformers.chat_template)
        printer.say(f"template   not used for {plain} string prompts" + "; data.chat: true would use it" * has_template)
    else:
        printer.say(f"template   from {config.model.chat_template or 'the model'}; it renders every row")
        for name, verdict in verify(tokenizer.template).items():
            printer.say(f"  {name:<9} {verdict}")
    if tools := {str(tool.get("function", tool).get("name")) for row in rows for tool in row.tools}:
        printer.say(f"tools      {', '.join(sorted(tools))}")
    stops = ", ".join(f"{tokenizer.piece(token)} ({token})" for token in tokenizer.stop_ids)
    printer.say(
        f"tokenizer  {tokenizer.frozen.fingerprint[:16]}, {tokenizer.frozen.id_count} IDs; stops at {stops or 'none'}"
    )
    if tags := tokenizer.frozen.tags:
        _describe_tags(printer, config, rows, tokenizer, tags)


def _describe_tags(
    printer: Printer, config: Config, rows: Sequence[PromptRow], tokenizer: Tokenizer, tags: dict[str, int]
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
        printer.say(f"tag        {tag} ({token}){found}")
        if rows[0].completion and not found:
            printer.warn(f"{tag} is in no row, so it will not be learned")


def _describe_resources(printer: Printer, config: Config, command: Command, source: Source) -> None:
    total = ray.cluster_resources()
    wanted = bundles(config, command, total.get("CPU", 0), total.get("GPU", 0))
    rollouts = f"; {len(wanted) - 1} rollout actor(s), {amounts(wanted[-1])} each" * (len(wanted) > 1)
    printer.say(f"resources  the learner, {amounts(wanted[0])}{rollouts}. Here there are {amounts(total)}")
    if any(sum(bundle.get(name, 0) for bundle in wanted) > total.get(name, 0) + 1e-6 for name in ("CPU", "GPU")):
        printer.warn("the run does not fit here, and needs a larger cluster")
    printer.say(f"memory     {describe_weights(source, 'cuda' if 'GPU' in wanted[0] else 'cpu', len(wanted) > 1)}")


def _try_rewards(
    printer: Printer, config: Config, team: Team, prepared: Prepared, tokenizer: Tokenizer, count: int
) -> None:
    reports: Sequence[GroupReport] = []
    row = prepared.train[0]
    if count:
        prompts = Prompts(config.changed(train={"groups_per_step": count}), prepared.train, [])
        if config.model.lora or prepared.tokenizer.tags:
            team.update_engines()
        [gap] = team.probe(prompts.for_probe(0))
        printer.say(f"sampler    agrees with the learner: their logprobs differ by {gap['mean']:.0e}")
        tasks = [replace(task, wants_answers=True) for task in prompts.for_step(1)]
        reports, row = team.evaluate(tasks), tasks[0].row
    for part in reports[0].answers[0].rows if reports else to_rows([Turn(prompt_ids(tokenizer, row), [])]):
        _show_tokens(printer, tokenizer, row, part.token_ids.tolist(), part.loss_mask.tolist())
    if not reports:
        printer.say("rewards    load, and get the arguments that they ask for; they were not tried")
        return
    summary = summarise(reports, config.max_reward)
    means = ", ".join(f"{name} {number(summary[f'rewards/{name}/mean'])}" for name in config.reward_weights)
    printer.say(f"rewards    {means}; {summary['completions/clipped_ratio']:.0%} of samples were cut off")
    for task, report in zip(tasks, reports, strict=True):
        printer.prompt(task.row.prompt)
        ranked = sorted(zip(report.answers, report.rewards, strict=True), key=lambda pair: pair[1] or 0)
        for answer, reward in (ranked[-1], ranked[0]):
            printer.answer(answer.text, reward, answer.earlier)
    printer.reward_errors(reports)
    if summary["reward"] is None:
        raise RunError("no sample got a reward: the rewards failed, or returned None")
    if not summary["reward_variance_within_groups"]:
        printer.warn("no group's rewards differed, and GRPO learns only from those that do")


def _show_tokens(printer: Printer, tokenizer: Tokenizer, row: PromptRow, ids: list[int], mask: list[int]) -> None:
    printer.say(f"tokens     of {row.place}, each after its ID; the loss is on mask 1")
    for flag, stretch in groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1]):
        # A space that `wrap` does not know keeps each token on one line.
        cells = [f"{token}:{tokenizer.piece(token)!r}".replace(" ", "\0") for token, _ in stretch]
        if len(cells) > 2 * TOKENS_SHOWN:
            cells[TOKENS_SHOWN:-TOKENS_SHOWN] = [f"(... {len(cells) - 2 * TOKENS_SHOWN} more ...)"]
        for line in wrap(" ".join(cells), 100, break_long_words=False, break_on_hyphens=False):
            printer.say(f"  mask {flag}   " + line.replace("\0", " "), "green" if flag else "dim")
