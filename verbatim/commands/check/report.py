"""`verbatim check`: everything that can be known about a run before it starts. It writes nothing."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from statistics import median
from textwrap import wrap

from actors.rollout.tasks import GroupReport, ToolUse
from common.chat.demonstrations import rendered
from common.chat.prefixes import verify
from common.chat.survey import FIRST_ROWS
from common.config import Config, Request, RunKind
from common.data.examples import Example
from common.errors import RunError
from common.groups import GroupId
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import TokenSequence
from verbatim.best import Best
from verbatim.callbacks import Callbacks
from verbatim.commands.check.resources import describe_resources, fits_here, sides_of
from verbatim.identity import resumed_step
from verbatim.inputs import read_inputs
from verbatim.monitoring.console import Console, number
from verbatim.monitoring.metrics import KL, summarise
from verbatim.plan import RunPlan, resolve
from verbatim.runtime import cluster
from verbatim.runtime.demonstrations import Demonstrations
from verbatim.runtime.prompts import Prompts
from verbatim.runtime.rollouts import Rollouts
from verbatim.runtime.startup import load_models, supervised

TOKENS_SHOWN = 60  # at each end of a stretch with one mask


def check(config: Config, config_folder: Path, prompts: int) -> None:
    kind, console = config.implied_kind, Console()
    if kind == "sft":
        console.say("config     has no rewards, environment or teacher, so it is checked for SFT")
    inputs = read_inputs(config, config_folder, kind)
    config, done = inputs.config, resumed_step(inputs)
    Callbacks(inputs.callbacks, config.run.dir)  # it checks their signatures
    Best(config).require_possible(inputs)
    console.say(f"config     valid for `verbatim {kind}`" + (f", which would resume after step {done}" if done else ""))
    console.doing("starting Ray")
    with cluster.connected() as is_our_own:
        trial = replace(inputs, config=_for_this_machine(config, kind, prompts))
        with supervised(trial, not is_our_own, console) as supervisor:
            plan = resolve(trial, supervisor)
            tokenizer = Tokenizer(plan.tokenizer)
            _describe_data(console, config, plan, tokenizer)
            describe_resources(console, replace(plan, config=config))
            rollouts = load_models(plan, supervisor).rollouts if prompts else None
            if rollouts and kind != "sft":
                return _try_rewards(console, plan, rollouts, tokenizer, prompts)
            _show_tokens(console, tokenizer, plan.train[0], rendered(tokenizer, plan.train[0], config.episode.history))
            if rollouts:
                found = Demonstrations(supervisor, rollouts.prompts).measure(plan.train[:prompts])
                console.say(f"loss       {number(found.loss / found.tokens)} on the first rows, before training")
            elif config.reward_weights and kind != "sft":
                console.say("rewards    load, and get the arguments that they ask for; they were not tried")


def _for_this_machine(config: Config, kind: RunKind, prompts: int) -> Config:
    """One actor of each kind, on whatever is here. But a model on several GPUs stays so, if the cluster has them."""
    spread = config.changed(rollout={"actors": 1})
    widths = (part.tensor_parallel for part in (config.rollout, config.teacher) if part)
    if prompts and max(config.train.ranks, *widths) > 1 and fits_here(sides_of(spread, kind)):
        return spread
    single, modest = {"actors": 1, "tensor_parallel": 1}, Request(gpus=None if prompts else 0)
    return (config.changed(teacher=single) if config.teacher else config).changed(
        train={"ranks": 1},
        rollout=single | {"weight_transfer": "object_store"},
        resources={"learner": modest, "rollout": modest, "teacher": modest},
    )


def _describe_data(console: Console, config: Config, plan: RunPlan, tokenizer: Tokenizer) -> None:
    rows, lengths, train = plan.train, plan.lengths, config.train
    passes = train.steps * train.groups_per_step / len(rows)
    console.say(
        f"data       {len(rows)} rows, {len(plan.held_out)} held out; {train.steps} steps make {passes:.2g} passes"
    )
    known = {str(row.prompt or row.completion) for row in rows}
    if shared := [row for row in plan.held_out if str(row.prompt or row.completion) in known]:
        console.warn(f"{len(shared)} held-out prompt(s) are also trained on, such as {shared[0].place}")
    kind = "rows" if rows[0].completion else "prompts"
    bounds = f"; upper bounds beyond the first {FIRST_ROWS:,} rows" if rows[-1].id >= FIRST_ROWS else ""
    console.say(f"lengths    {kind} of {min(lengths)} to {max(lengths)} tokens, median {median(lengths):g}{bounds}")
    if plain := sum(isinstance(row.prompt, str) and not plan.tasks[row.task].agent for row in rows):
        hint = "; data.chat: true would use it" if tokenizer.transformers.chat_template else ""
        console.say(f"template   not used for {plain} string prompts{hint}")
    else:
        console.say(f"template   from {config.model.chat_template or 'the model'}; it renders every shape of row")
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
        parts = rendered(tokenizer, row, config.episode.history)
        for flag, counts in enumerate(places.values()):
            counts.update({token for part in parts for token in part.token_ids[part.loss_mask == flag].tolist()})
    for tag, token in tags.items():
        found = "".join(f", in {counts[token]} {name}" for name, counts in places.items() if counts[token])
        console.say(f"tag        {tag} ({token}){found}")
        if rows[0].completion and not found:
            console.warn(f"{tag} is in no row, so it will not be learned")


def _try_rewards(console: Console, plan: RunPlan, rollouts: Rollouts, tokenizer: Tokenizer, count: int) -> None:
    config, prompts = plan.config, Prompts(plan.config.changed(train={"groups_per_step": count}), plan.train, [])
    for gap in rollouts.begin(0):
        console.say(f"sampler    agrees with the learner: their logprobs differ by {gap.mean:.0e}")
    tasks = [prompts.for_group(GroupId(1, slot)) for slot in range(count)]
    for name, settings in config.tasks.items():  # each is tried, however small its share
        if all(own.example.task != name for own in tasks):
            alone = replace(prompts, config=prompts.config.model_copy(update={"tasks": {name: settings}}))
            tasks.append(alone.for_group(GroupId(1, len(tasks))))
    tasks = [replace(task, wants_answers=True) for task in tasks]
    reports = rollouts.evaluate(tasks)
    _show_tokens(console, tokenizer, tasks[0].example, reports[0].answers[0].sequences)
    summary = summarise(reports, config.max_reward)
    if config.teacher:
        masked = summary["distill/frac_masked"]
        console.say(f"teacher    reverse KL {number(summary[KL])} per byte; {masked:.0%} of tokens were masked")
        if masked == 1:
            raise RunError("the teacher could score no token")
    means = ", ".join(f"{name} {number(summary.get(f'rewards/{name}/mean'))}" for name in config.reward_weights)
    console.say(f"rewards    {means or 'none'}; {summary['completions/clipped_ratio']:.0%} of samples were cut off")
    for task, report in zip(tasks, reports, strict=True):
        console.prompt(task.example.prompt)
        ranked = sorted(zip(report.answers, report.rewards, strict=True), key=lambda pair: pair[1] or 0)
        for answer, reward in (ranked[-1], ranked[0]):
            console.answer(answer.text, reward, answer.earlier)
    _describe_splicing(console, reports)
    console.reward_errors(reports)
    if config.expects_rewards and summary["reward"] is None:
        raise RunError("no sample got a reward: the rewards failed, or returned None")
    if config.expects_rewards and not summary["reward_variance_within_groups"]:
        console.warn("no group's rewards differed, and GRPO learns only from those that do")


def _describe_splicing(console: Console, reports: Sequence[GroupReport]) -> None:
    use = sum((report.tool_use for report in reports if report.tool_use), ToolUse())
    if use.later_turns:
        spliced, rows = use.later_turns - len(use.breaks), use.sequences / sum(len(r.rewards) for r in reports)
        console.say(
            f"agent      {spliced} of {use.later_turns} later turns were spliced onto the sampled IDs "
            f"({spliced / use.later_turns:.0%}); an episode has {rows:.3g} row(s)"
        )
    for cause, count in Counter(use.breaks).most_common():
        console.say(f"  break    {count} time(s): {cause}")


def _show_tokens(console: Console, tokenizer: Tokenizer, row: Example, sequences: Sequence[TokenSequence]) -> None:
    for sequence in sequences:
        console.say(f"tokens     of {row.place}, each after its ID; the loss is on mask 1")
        for flag, stretch in groupby(zip(sequence.token_ids, sequence.loss_mask, strict=True), lambda pair: pair[1]):
            # A space that `wrap` does not know keeps each token on one line.
            cells = [f"{token}:{tokenizer.piece(token)!r}".replace(" ", "\0") for token, _ in stretch]
            if len(cells) > 2 * TOKENS_SHOWN:
                cells[TOKENS_SHOWN:-TOKENS_SHOWN] = [f"(... {len(cells) - 2 * TOKENS_SHOWN} more ...)"]
            for line in wrap(" ".join(cells), 100, break_long_words=False, break_on_hyphens=False):
                console.say(f"  mask {flag}   " + line.replace("\0", " "), "green" if flag else "dim")
