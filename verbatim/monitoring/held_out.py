"""Which of a run's evaluations can be compared, and whether they show that training has made the model worse."""

import math
from collections.abc import Mapping, Sequence

from common.data.examples import content_hash
from verbatim.inputs import Inputs
from verbatim.monitoring.metrics import Metrics

FALL = 0.2  # the share of the starting reward that is worth a warning
STANDARD_ERRORS = 2


def basis(inputs: Inputs) -> str:
    """A hash of the held-out rows and of how they are sampled, both of which a resume may change."""
    settings = inputs.config.eval
    sampling = inputs.config.eval_max_tokens, settings.temperature, settings.top_p, settings.top_k
    limits = [task.max_tokens for task in inputs.config.tasks.values()]
    return content_hash(inputs.held_out, b"" if inputs.kind == "sft" else repr((*sampling, *limits)).encode())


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
