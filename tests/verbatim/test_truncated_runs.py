"""A whole run that samples with top-p."""

import pyarrow.parquet as pq
import pytest

import verbatim


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize(
    "objective", ["train.kl_coef=0.01", pytest.param("train.loss=score_centering", marks=pytest.mark.cluster)]
)
def test_a_run_with_top_p_passes_the_guard_and_archives_its_sets(project, objective):
    settings = ["rollout.top_p=0.9", "train.steps=3", objective, "guard.probe_every=1"]
    result = verbatim.train(project, settings)
    assert len(result.metrics) == 3
    assert len(result.evaluations) == 2
    for step in result.metrics:
        assert step["grad_norm"] > 0
        assert step["sampling/sampling_logp_difference/max"] < 1e-4
        assert step["sampling/probe_logp_difference/max"] < 1e-4
    for row in pq.read_table(result.dir / "trajectories").to_pylist():
        assert [int(count > 0) for count in row["kept_counts"]] == row["loss_mask"]
        assert max(row["kept_counts"]) < 250  # of 270
