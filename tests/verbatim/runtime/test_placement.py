"""Rollout actors that come and go, as the cluster's room does."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import ray
from ray.util.placement_group import placement_group, remove_placement_group

import verbatim
from common.config.loading import load_config
from common.errors import RunError
from tests.hooks import after
from verbatim.runtime.placement import Reservation

pytestmark = pytest.mark.usefixtures("ray_cluster")


def in_parts(parts):
    """Two rollout actors and a learner, of which the cluster has room for so many."""
    cpus = int(100 * ray.cluster_resources()["CPU"] / parts) / 100
    return cpus, ["rollout.actors=2", f"resources.learner.cpus={cpus}", f"resources.rollout.cpus={cpus}"]


@pytest.mark.cluster
def test_a_run_starts_with_the_actors_that_fit_and_takes_up_another(project, monkeypatch, capsys):
    cpus, settings = in_parts(3)
    ray.get((other := placement_group([{"CPU": cpus}])).ready())

    def until_it_answers(supervisor):
        ray.get(list(supervisor.arriving.values()))

    def make_room(supervisor):
        remove_placement_group(other)
        until_it_answers(supervisor)

    after(monkeypatch, "train", {1: make_room, 2: until_it_answers})
    result = verbatim.train(project, [*settings, "rollout.min_actors=1", "train.steps=3", "data.eval=null"])
    assert [step["rollout_actors"] for step in result.metrics[::2]] == [1, 2]
    assert result.metrics[2]["sampling/sampling_logp_difference/max"] < 1e-3  # so it had the trained weights
    shown = capsys.readouterr().out
    assert "no room yet for rollout actor 1; the run has 1 of 2" in shown
    assert "rollout actor 1 has joined; the run has 2 of 2" in shown
    assert "was lost" not in shown


def test_without_min_actors_a_run_needs_room_for_all(project):
    with pytest.raises(RunError, match=r"(?s)2 rollout actor\(s\).*With rollout.min_actors"):
        verbatim.train(project, [*in_parts(2)[1], "resources.timeout_s=1"])


def test_runs_of_which_only_one_fits_take_turns(project):
    config = load_config(project, in_parts(4)[1])

    def hold(_):
        with closing(Reservation(config, "train", can_grow=True)) as reservation:
            slots = reservation.take(2)
            return len(slots.rollouts) - slots.absent

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(hold, range(2))) == [2, 2]
