"""What the guard makes of a run's history, and the cause that it reads from the archive."""

import pytest

from common.config.loading import load_config
from common.errors import RunError
from common.groups import GroupId
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import Episode, Group, to_table
from tests.tiny import freeze, make_row
from verbatim.inputs import read_inputs
from verbatim.monitoring.console import Console
from verbatim.monitoring.signal_guard import SignalGuard

DECLARED = "rewards=[{function: 'rewards.py:zero', max: 1}]"


@pytest.fixture
def watch(project, capsys):
    def run(history, *overrides, texts=("<a>x</a>", "<a>y</a>"), ending="stop", skipped=()):
        """Each step is (reward, variance) and perhaps the share of identical groups. Returns what was printed."""
        config = load_config(project, ["model.tags=[<a>, </a>, <asked>]", "guard.dead_signal_steps=3", *overrides])
        tokenizer = Tokenizer(freeze(config.model))
        inputs = read_inputs(config, project.parent, "train")
        inputs.store.begin({}, {"student": tokenizer.frozen})
        guard = SignalGuard(inputs, Console())
        for step, (reward, variance, *identical) in enumerate(history, 1):
            rows = [make_row(tokenizer.encode("<asked>"), tokenizer.encode(text)) for text in texts]
            group = Group(GroupId(step, 0), 0, tuple(Episode((row,), reward, True, ending) for row in rows))
            inputs.store.write_archive(step, to_table(group, tokenizer.frozen.fingerprint))
            figures = {"reward": reward, "reward_variance_within_groups": variance, "grad_norm": variance}
            figures |= {"skipped": "all were cut off", "grad_norm": None} if step in skipped else {}
            guard.after_step(
                {"step": step, "skipped": None, "completions/frac_identical_groups": sum(identical), **figures}
            )
        guard.at_end()
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("options", "reward", "cause"),
    [
        ({"texts": ["x", "y"]}, 0, "never writes <a>, </a>. Teach"),
        ({"texts": ["<a>x", "<a>y"], "ending": "length"}, 0, "cut off before they end"),
        ({"texts": ["<a>x</a>"] * 2}, 0, "raise rollout.temperature"),
        ({}, 0, "No sample has <asked>: if the reward looks for that.*audit --code.*the task is too hard"),
        ({}, 1, "every sample gets 1.*max: 1"),
        ({}, None, "returns None"),
    ],
)
def test_the_likeliest_cause(watch, options, reward, cause):
    with pytest.raises(RunError, match=rf"learned nothing in 3 step.*\nLikeliest cause: .*{cause}"):
        watch([(reward, 0)] * 9, **options)


def test_a_tag_that_only_prompts_have_is_expected_if_a_rewards_options_name_it(watch, project):
    with pytest.raises(RunError, match="never writes <asked>"):
        watch([(0, 0)] * 3, "rewards=[{function: f1, options: {inside: <asked>}}]")
    with pytest.raises(RunError, match=r"demands <asked>, which only prompts have.*options\.tags"):
        watch([(0, 0)] * 3, "rewards=[tag_format]", f"run.dir={project.parent / 'other'}")


def test_it_can_warn_instead_and_does_so_once(watch):
    assert watch([(0, 0)] * 9, "guard.dead_signal=warn").count("Likeliest cause") == 1


def test_one_step_with_a_signal_is_enough_to_go_on(watch):
    assert watch([(0, 0), (0, 0), (0.1, 0.1), (0, 0), (0, 0)]) == ""


def test_each_flat_stretch_gets_its_own_warning(watch):
    assert watch([(0.5, 0.1), *[(0.5, 0)] * 4] * 2).count("stuck at 0.5") == 2


def test_rewards_that_differ_are_no_signal_without_a_gradient(watch):
    with pytest.raises(RunError, match=r"learned nothing in 3 step\(s\): all were cut off"):
        watch([(0.5, 0.1)] * 3, skipped=[1, 2, 3])


def test_skipped_steps_add_up_only_in_a_row(watch):
    assert watch([(0.5, 0.1)] * 12, skipped=range(2, 13, 2)) == ""


@pytest.mark.parametrize(
    ("history", "verdict"),
    [
        ([(1, 0, 1)] * 4, "solved"),
        ([(0.5, 0.1), *[(1, 0, 1)] * 4], "solved"),
        ([(0.4, 0.1), *[(0.5, 0)] * 4], "stuck at 0.5"),
        ([(0.4, 0.1), *[(0.5, 0, 1)] * 4], "collapsed at 0.5"),
        ([*[(0.8, 0.1)] * 3, *[(0, 0)] * 4], "collapsed: its reward fell from 0.8 to 0"),
    ],
)
def test_a_flat_run_is_told_apart_as_solved_stuck_or_collapsed(watch, history, verdict):
    [warning] = watch(history, DECLARED).splitlines()
    assert verdict in warning
