from types import SimpleNamespace

import pytest

from common.config.loading import load_config
from common.messages import GAP, PROBE_GAP, Gap
from verbatim.inputs import read_inputs
from verbatim.monitoring.reporters import SamplingReporter


@pytest.mark.parametrize(("tokens", "gap", "is_probed"), [(9, 1e-6, False), (9, None, True), (0, None, True)])
def test_the_engines_are_probed_after_a_step_that_measured_no_gap(project, tokens, gap, is_probed):
    """As when only its first minibatch, which the guard judges, was flat."""
    inputs = read_inputs(load_config(project, ["train.minibatches=2"]), project.parent, "train")
    rollouts, display = SimpleNamespace(probe=lambda step: [Gap(1e-6, 1e-5)]), SimpleNamespace(grpo_step=id)
    metrics = {"step": 3, "skipped": None, "trained_tokens": tokens, f"{GAP}/mean": gap}
    SamplingReporter(inputs, rollouts, display).check_and_show(metrics)
    assert (f"{PROBE_GAP}/max" in metrics) == is_probed
