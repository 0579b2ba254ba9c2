"""Acts on a run's actors at chosen moments of the run."""

import ray

from verbatim.runtime.learner import Learner
from verbatim.runtime.rollouts import Rollouts
from verbatim.saving import Saver

MOMENTS = {"train": Learner, "load_weights": Rollouts, "probe": Rollouts}


def after(monkeypatch, method, actions):
    """Calls each action once, with the run's supervisor, after `method` has run so many times."""
    original, calls = getattr(MOMENTS[method], method), []

    def patched(owner, *arguments):
        calls.append(result := original(owner, *arguments))
        actions.get(len(calls), id)(owner.supervisor)
        return result

    monkeypatch.setattr(MOMENTS[method], method, patched)
    save_at_once(monkeypatch)


def save_at_once(monkeypatch):
    """So that it is certain which checkpoints there are at any moment."""
    begin = Saver.begin
    monkeypatch.setattr(Saver, "begin", lambda saver: (begin(saver), saver.wait()))


def kill_rollouts(supervisor):
    for actor in supervisor.rollouts.values():
        ray.kill(actor)


def in_each(actors, function):
    """Its results, from inside each of the actors."""
    return ray.get([actor.__ray_call__.remote(function) for actor in actors.values()])
