"""Runs the manual's sweep with the real Ray Tune."""

import runpy

import pytest
import ray

from common.store import RunStore
from tests.test_docs import blocks_of


@pytest.mark.cluster
def test_the_manual_s_sweep(project, ray_cluster, monkeypatch):
    [block] = (block for block in blocks_of("docs/experiments.md") if block.file == "sweep.py")
    monkeypatch.chdir(project.parent)
    (script := project.with_name(block.file)).write_text(block.text)
    results = runpy.run_path(str(script), run_name="__main__")["results"]

    assert (len(results), results.num_errors) == (3, 0)
    for result in results:
        store = RunStore(project.parent / f"runs/sweep/lr-{result.config['lr']}")
        assert store.settings()["train"]["lr"] == result.config["lr"]
        assert list(result.metrics_dataframe["reward"]) == [step["reward"] for step in store.metrics()]
        assert result.metrics["eval_reward"] == store.evaluations()[-1]["eval_reward"]
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}
