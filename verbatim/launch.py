"""Sets a run up in the order that finds mistakes soonest: files, then Ray, then the tokenizer, then the models."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from actors import user_code
from common.config import Config
from common.data import PromptRow, read_rows
from common.errors import InputError, RunError
from verbatim import cluster
from verbatim.display import Display
from verbatim.exporter import Exporter
from verbatim.run_folder import RunFolder

if TYPE_CHECKING:
    from verbatim.team import Team


def launch(config: Config, config_folder: Path) -> RunFolder:
    if cluster.in_submitted_job() and not config.run.dir.is_absolute():
        raise InputError(
            f"run.dir: {config.run.dir} is relative, so in a submitted job it would be in Ray's temporary copy of "
            "the working directory, and be deleted with it. Add run.dir=/an/absolute/path"
        )
    config = config.model_copy(update={"run": config.run.model_copy(update={"dir": config.run.dir.resolve()})})
    rewards = {reward.name: user_code.gather(reward.function, config_folder) for reward in config.rewards}
    train = read_rows(config.data.train, config.data)
    held_out = read_rows(config.data.eval, config.data)[: config.eval.max_rows] if config.data.eval else []
    columns = [name for name in train[0].columns if not held_out or name in held_out[0].columns]

    with ExitStack() as stack:
        folder = stack.enter_context(closing(RunFolder(config)))
        display = stack.enter_context(closing(Display(config.train.steps, folder.step)))
        if folder.step >= config.train.steps and not folder.lacks_evaluation:
            _require_learning(folder)
            display.say(f"{folder.path} has finished {folder.step} steps. Raise train.steps to go on.")
            return folder
        exporter = stack.enter_context(closing(Exporter(config.metrics)))

        # These import Ray, which takes a second that a mistake in the files should not wait for.
        from verbatim.loop import Loop
        from verbatim.placement import reserved
        from verbatim.prompts import Prompts, prompt_limit
        from verbatim.team import Team

        display.doing("starting Ray")
        is_our_own = stack.enter_context(cluster.connected())
        display.doing("reserving resources")
        slots = stack.enter_context(reserved(config, can_grow=not is_our_own))
        team = stack.enter_context(closing(Team(config, slots)))

        display.doing("loading the tokenizer and the rewards")
        tokenizer, context = team.prepare(folder.stored_tokenizer(), rewards, columns)
        limit = prompt_limit(config, context)
        train, longest = _within(limit, train, config.data.train, team, display)
        held_out, longest_held_out = _within(limit, held_out, config.data.eval, team, display)

        display.doing("loading the model")
        folder.store_tokenizer(tokenizer)
        max_length = max(longest, longest_held_out) + config.rollout.max_tokens
        why_unshared, engine = team.load_models(max_length, folder.step)
        folder.begin()

        device = slots[0].hardware.device
        display.say(f"run       {folder.path}" + (f", resumed after step {folder.step}" if folder.step else ""))
        display.say(f"model     {config.model.name}, tokenizer {tokenizer.fingerprint[:16]}")
        display.say(f"learner   {device}, {config.model.compute_dtype(device)}, {len(train)} prompts")
        display.say(f"rollouts  {config.rollout.actors} x {engine} on {slots[1].hardware.device}")
        if exporter.url:
            display.say(f"metrics   {exporter.url}")
        if why_unshared:
            display.warn(f"this model cannot share a group's prompt, so each row repeats it: {why_unshared}")

        Loop(config, Prompts(config, train, held_out), team, folder, display, exporter).run()
        _require_learning(folder)
        display.summary(folder.evaluations(), folder.last_checkpoint)
        return folder


def _within(
    limit: int | None, rows: list[PromptRow], path: Path | None, team: "Team", display: Display
) -> tuple[list[PromptRow], int]:
    """The rows whose prompts fit, and the longest of those."""
    if not rows:
        return [], 0
    lengths = team.prompt_lengths(rows)
    kept = [(row, length) for row, length in zip(rows, lengths, strict=True) if not limit or length <= limit]
    rule = f"over the limit of {limit} tokens (data.max_prompt_tokens, or the model's context less rollout.max_tokens)"
    if not kept:
        raise InputError(f"{path}: every prompt is {rule}; the shortest has {min(lengths)}")
    if len(kept) < len(rows):
        longest = rows[lengths.index(max(lengths))]
        display.warn(
            f"skipped {len(rows) - len(kept)} of {len(rows)} prompts as {rule}; {longest.place} has {max(lengths)}"
        )
    return [row for row, _ in kept], max(length for _, length in kept)


def _require_learning(folder: RunFolder) -> None:
    history = folder.metrics()
    if history and not any(step.get("grad_norm") and step["reward_variance_within_groups"] for step in history):
        cause = history[-1]["skipped"] or "no group had two completions with different rewards"
        raise RunError(
            f"the run learned nothing in {len(history)} step(s): {cause}. "
            f"The completions and their rewards are in {folder.path / 'trajectories'}"
        )
