"""A run's evaluations: what is kept of them, which can be compared, and whether they show a model that got worse."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from typing import get_args

import pyarrow as pa

from actors.rollout.tasks import GroupReport, GroupTask
from common.config import Role
from common.tokenizer.frozen import FrozenTokenizer
from verbatim.inputs import Inputs
from verbatim.monitoring.metrics import Metrics

FALL = 0.2  # the share of the starting reward that is worth a warning
STANDARD_ERRORS = 2


def basis(inputs: Inputs) -> str:
    """A hash of the held-out rows and of how they are sampled, both of which a resume may change."""
    settings = inputs.config.eval
    sampling = inputs.config.eval_max_tokens, settings.temperature, settings.top_p, settings.top_k
    limits = [task.max_tokens for task in inputs.config.tasks.values()]
    found = hashlib.sha256(b"" if inputs.kind == "sft" else repr((*sampling, *limits)).encode())
    for row in inputs.held_out:
        found.update(repr((row.prompt, row.completion, row.columns)).encode())
    return found.hexdigest()[:16]


def as_table(
    tasks: Sequence[GroupTask], reports: Sequence[GroupReport], tokenizers: Mapping[Role, FrozenTokenizer]
) -> pa.Table:
    """An evaluation's samples, in the format of the trajectories."""
    fingerprints = [tokenizers[role].fingerprint for role in get_args(Role) if role in tokenizers]
    tables = []
    for task, report in zip(tasks, reports, strict=True):
        row, episodes = task.example, []
        for index, (answer, reward) in enumerate(zip(report.answers, report.rewards, strict=True)):
            last = {"role": "assistant", "content": answer.text}
            completion = answer.text if isinstance(row.prompt, str) else [*answer.earlier, last]
            told = json.dumps({"prompt": row.prompt, "completion": completion, "tools": row.tools}, default=str)
            values = {name: own[index] for name, own in report.reward_values.items()}
            episodes.append(
                Episode(answer.sequences, reward, False, answer.finish_reason, values, answer.extras, (), told)
            )
        tables.append(to_table(Group(task.id, row.id, tuple(episodes), row.task, row.answer), *fingerprints))
    return pa.concat_tables(tables, promote_options="default")


def comparable(evaluations: Sequence[Metrics]) -> list[Metrics]:
    """Those that measured what the last one did. A record that has no basis is judged by its number of rows."""
    last = evaluations[-1] if evaluations else {}
    return [e for e in evaluations if all(e[key] == last[key] for key in e.keys() & last.keys() & {"rows", "basis"})]


def fall(start: Metrics, now: Metrics, weights: Mapping[str, float]) -> str | None:
    """A warning, if the reward is well below its start, and by more than chance."""
    before, after = start.get("eval_reward"), now.get("eval_reward")
    if before is None or after is None:
        return None
    error = math.hypot(start["eval_reward_std"] or 0, now["eval_reward_std"] or 0) / math.sqrt(now["rows"])
    if before - after <= max(FALL * abs(before), STANDARD_ERRORS * error):
        return None
    means = {name: [record.get(f"eval_rewards/{name}/mean") or 0 for record in (start, now)] for name in weights}
    name = max(means, key=lambda name: weights[name] * (means[name][0] - means[name][1]))
    return (
        f"held-out reward has fallen from {before:.3g} after step {start['step']} to {after:.3g}, "
        f"most of all in {name} ({means[name][0]:.3g} to {means[name][1]:.3g}).\n"
        "Training has made the model worse. Start again with a lower train.lr or train.tag_lr, or some train.kl_coef"
    )
