"""Reads back the steps that gave no signal, and names the likeliest cause."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from operator import not_
from statistics import fmean

from actors.rewards.tag_format import answer_tags
from common.config import Config
from common.tokenizer.tokenizer import Tokenizer
from verbatim.inputs import Inputs
from verbatim.monitoring.console import number
from verbatim.text import printable

SAMPLES_SHOWN, TOKENS_SHOWN = 3, 48
ROWS_READ = 4096


@dataclass(frozen=True)
class _Sample:
    group: str
    prompt: str
    text: str
    ids: list[int]
    reward: float | None
    finish_reason: str
    shown: list[int]  # all that follows the prompt, with any replies


def diagnose(inputs: Inputs, steps: Sequence[int], errors: Counter[tuple[str, str]]) -> list[str]:
    config, store, samples = inputs.config, inputs.store, list[_Sample]()
    tokenizer = Tokenizer(store.tokenizer())
    for step in sorted(set(steps) & set(store.archive_steps()), reverse=True):
        for row in store.read_archive(step).to_pylist() if len(samples) < ROWS_READ else []:
            ids = list(compress(row["token_ids"], row["loss_mask"]))
            prompt = tokenizer.decode(list(compress(row["token_ids"], map(not_, row["loss_mask"]))))
            shown = row["token_ids"][row["loss_mask"].index(1) :]
            samples.append(
                _Sample(row["group_id"], prompt, tokenizer.text(ids), ids, row["reward"], row["finish_reason"], shown)
            )
    if not samples:
        return []

    tags = tokenizer.frozen.tags
    rewards = [reward for task in inputs.tasks.values() for reward in task.rewards.values()]
    evidence = [*(s.text for s in samples), *(str(reward.options) for reward in rewards)]
    expected = answer_tags(list(tags), (s.prompt for s in samples), evidence)
    for reward in rewards:
        if reward.is_built_in and reward.function == "tag_format":  # it says which tags an answer needs
            expected = reward.options["tags"]
    lines = [f"Likeliest cause: {_cause(config, samples, expected, list(tags), errors)}", f"Of {len(samples)} samples:"]
    lines.append(f"  {fmean(s.finish_reason == 'length' for s in samples):.0%} were cut off at rollout.max_tokens")
    lines.append(f"  {fmean(s.reward is None for s in samples):.0%} were unscored")
    if config.has_turns:
        lines.append(f"  {fmean(s.finish_reason == 'max_turns' for s in samples):.0%} reached episode.max_turns")
    lines += [f"  reward {name} failed on {count}: {cause}" for (name, cause), count in errors.most_common(3)]
    if not errors and all(s.reward is not None for s in samples):
        lines.append("  no reward failed")
    for tag, token in tags.items():
        count = sum(token in s.ids for s in samples)
        spelt = sum(tag in s.text and token not in s.ids for s in samples)
        remark = f", and {spelt} spell it in pieces" if spelt else ""
        if tag not in expected and not count:
            remark += " (only prompts have it)"
        lines.append(f"  {count} have {tag} (ID {token}){remark}")
    for sample in list({sample.group: sample for sample in samples}.values())[:SAMPLES_SHOWN]:
        more = " ..." if len(sample.shown) > TOKENS_SHOWN else ""
        lines.append(
            f"Sample with reward {number(sample.reward, 'g')}: {tokenizer.text(sample.shown[:TOKENS_SHOWN])}{more}"
        )
        lines.append(f"  IDs {' '.join(map(str, sample.shown[:TOKENS_SHOWN]))}{more}")
    return [*map(printable, lines), f"All samples are in {store.archive(0).parent}"]


def _cause(config: Config, samples: list[_Sample], tags: list[str], known: list[str], errors: Counter) -> str:
    """Of the `known` tags, answers should have `tags`."""
    values = {sample.reward for sample in samples} - {None}
    if fmean(sample.reward is None for sample in samples) > 0.5:
        return "the reward fails on most samples; see its errors" if errors else "the reward fails, or returns None"
    if len(values) == 1 and (only := values.pop() or 0) > 0 and config.max_reward is None:
        return (
            f"every sample gets {only:g}. If that is the best there is, the task is solved: declare it with "
            f"rewards: [{{function: ..., max: {only:g}}}]. If not, the reward ignores what differs between samples"
        )
    absent = [tag for tag in tags if not any(tag in sample.text for sample in samples)]
    is_cut = fmean(sample.finish_reason == "length" for sample in samples) > 0.8
    asked = [tag for tag in absent if any(tag in sample.prompt for sample in samples)]
    has_tag_format = any(
        reward.function == "tag_format" for task in config.all_tasks.values() for reward in task.rewards
    )
    if has_tag_format and absent == asked != [] and absent != tags and not is_cut:
        return f"tag_format demands {', '.join(asked)}, which only prompts have. List the others in its options.tags"
    if absent and (len(absent) == len(tags) or not is_cut):
        return (
            f"the model never writes {', '.join(absent)}. Teach the tags with `verbatim sft` and start from that run; "
            "if they were taught elsewhere, `verbatim audit MODEL --data FILE` shows what went wrong"
        )
    if is_cut:
        return "nearly all samples are cut off before they end; raise rollout.max_tokens"
    if len({(sample.group, sample.text) for sample in samples}) == len({sample.group for sample in samples}):
        return "a group's samples are all the same; raise rollout.temperature"
    unwritten = ", ".join(tag for tag in known if tag not in tags)
    hint = (
        f". No sample has {unwritten}: if the reward looks for that, teach it with `verbatim sft`" if unwritten else ""
    )
    return (
        f"the samples differ, but within a group they score the same{hint}. Check that the reward scores a right "
        "answer higher; `verbatim audit --code` finds code that erases tags. If it does, the task is too hard: give "
        "partial credit, or warm up with `verbatim sft`"
    )
