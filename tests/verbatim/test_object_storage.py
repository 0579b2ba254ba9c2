"""A whole run with its folder, its model and its data on a real S3 server."""

import json

import pytest

import verbatim
from common.errors import InputError
from common.files import copy_folder
from common.store import RunStore
from common.urls import Url
from tests.conftest import make_project

pytestmark = [pytest.mark.cluster, pytest.mark.tools]


@pytest.fixture(scope="module")
def trained(ray_cluster, s3_server, model_folder, tmp_path_factory):
    config, place = make_project(tmp_path_factory.mktemp("project"), model_folder()), Url.parse(s3_server.url) / "whole"
    copy_folder(model_folder(), place / "model")
    (place / "data/train.jsonl").write_bytes(config.with_name("train.jsonl").read_bytes())
    settings = [f"run.dir={place}/run", f"model.name={place}/model", f"data.train={place}/data", "train.kl_coef=0.01"]
    verbatim.train(config, [*settings, "train.steps=2", "train.lr=0.02"])
    return config, place, verbatim.train(f"{place}/run/config.yaml", ["train.steps=3", "run.keep_checkpoints=1"])


def test_it_resumes_and_learns_as_in_a_folder(trained):
    config, place, result = trained
    in_a_folder = verbatim.train(config, ["train.steps=3", "train.kl_coef=0.01"])
    for name in ("reward", "loss", "grad_norm"):
        assert [m[name] for m in result.metrics] == pytest.approx([m[name] for m in in_a_folder.metrics], abs=1e-5)
    assert RunStore(result.dir).checkpoint_steps() == [3]
    adapter = json.loads((result.checkpoint / "adapter_config.json").read_bytes())
    assert adapter["base_model_name_or_path"] == f"{place}/model"
    for run in (result.dir, in_a_folder.dir):
        log = (run / "console.log").read_bytes().decode()
        assert "step 1/" in log
        assert "step 3/3" in log


def test_commands_take_its_url(trained, tmp_path):
    config, _, result = trained
    run = str(result.dir)
    assert verbatim.inspect(run, limit=1)[0].step == 3
    assert "<svg" in verbatim.report(run, out=tmp_path / "report.html").read_text()
    with pytest.raises(InputError, match="left out 72 that did not pass"):  # a random model's bytes are not text
        verbatim.export(run, tmp_path / "rows.jsonl", min_reward=2)
    assert len(verbatim.compare(f"{run}@0", f"{run}@3")) == 2
    assert verbatim.merge(run, tmp_path / "merged").source == str(result.checkpoint)
    assert verbatim.load_tokenizer(run).encode("hi") == verbatim.load_tokenizer(tmp_path / "merged").encode("hi")
    assert verbatim.audit(run).model == str(result.checkpoint)
    evaluated = verbatim.evaluate(config, [f"run.dir={run}", f"eval.models=[{run}]"])
    assert json.loads((evaluated.dir / "summary.json").read_bytes())["models"][0]["model"] == str(result.checkpoint)
    with pytest.raises(InputError, match="only to a local path"):
        verbatim.merge(run, f"{run}-merged")
