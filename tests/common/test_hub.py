"""Pushes to the hub and its outages, from a stand-in, through the real clients."""

import json
import os
import shutil
import subprocess
import sys
import time

import datasets
import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from common.config import ModelConfig
from common.config.loading import load_config
from common.errors import InputError, RunError
from common.model import downloads
from common.model.loading import load_model
from common.model.source import Source
from common.tokenizer.freezing import freeze
from learner.model.trainable import add_lora
from tests.stand_ins import Hub
from verbatim import identity
from verbatim.commands.eval.comparison import _served
from verbatim.inputs import read_inputs

MODEL = ModelConfig(name="some/model")


@pytest.fixture
def hub(tmp_path, monkeypatch, model_folder):
    """It has one model. The clients have an empty cache, and their pauses are short."""
    with Hub().serving() as hub:
        settings = {"ENDPOINT": hub.url, "HF_HUB_OFFLINE": False, "HF_HUB_CACHE": str(tmp_path / "hub")}
        settings |= {"HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}"}
        settings |= {"HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        settings = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": False, "HF_UPDATE_DOWNLOAD_COUNTS": False}
        settings |= dict.fromkeys(["HF_DATASETS_CACHE", "DOWNLOADED_DATASETS_PATH"], tmp_path / "datasets")
        for name, value in settings.items():
            monkeypatch.setattr(datasets.config, name, value)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # it keeps the address that it first saw
        monkeypatch.setattr(time, "sleep", lambda seconds, sleep=time.sleep: sleep(seconds / 200))

        def stay_here(request):
            if not str(request.url).startswith(hub.url):
                pytest.fail(f"a request was about to go to {request.url}")

        huggingface_hub.get_session().event_hooks["request"].append(stay_here)
        hub.first = hub.push(MODEL.name, model_folder())
        yield hub
        huggingface_hub.close_session()


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def inputs_of(project, *overrides, kind="train"):
    return read_inputs(load_config(project, [f"model.name={MODEL.name}", *overrides], kind), project.parent, kind)


def begin(inputs):
    with identity.claimed(inputs):
        inputs.store.checkpoint(1).mkdir(parents=True, exist_ok=True)
    return inputs


def has_weights_of(model, folder):
    stored = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
    return torch.equal(load_model(model, torch.float32, "cpu", 64).get_input_embeddings().weight, stored)


def rows(*prompts):
    return {"train.jsonl": "".join(json.dumps({"prompt": prompt, "answer": "0"}) + "\n" for prompt in prompts).encode()}


def test_a_resume_a_fork_and_an_evaluation_keep_the_commits_that_the_run_began_with(hub, project, model_folder):
    settings = [f"teacher.name={MODEL.name}", f"rewards=[{{function: reward_model, options: {{model: {MODEL.name}}}}}]"]
    run = begin(inputs_of(project, *settings, kind="distill")).store.path
    second = hub.push(MODEL.name, model_folder(seed=1))
    for more in ([], [f"run.fork={run}", f"run.dir={run}-fork"]):
        inputs = inputs_of(project, *settings, *more, kind="distill")
        assert identity.resumed_step(inputs) == 1
        assert [source.base.revision for source in inputs.models.values()] == [hub.first] * 2
        assert inputs.tasks[""].rewards["reward_model"].options["revision"] == hub.first
    assert has_weights_of(inputs.models["student"].base, model_folder())
    assert _served(load_config(project, [f"model.name={MODEL.name}"]), MODEL.name).base.revision == hub.first
    assert inputs_of(project, f"run.dir={run}-new").models["student"].base.revision == second
    with pytest.raises(InputError, match=r"model\.revision: was None"):
        identity.resumed_step(inputs_of(project, *settings, f"model.revision={second}", kind="distill"))


def test_an_adapter_keeps_the_commit_of_its_base(hub, model_folder, tmp_path):
    base = Source.of(MODEL).base
    adapted = add_lora(load_model(base, torch.float32, "cpu", 64), base, 0)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    hub.push(MODEL.name, model_folder(seed=1))
    for given in (None, MODEL.name):
        assert Source.of(ModelConfig(name=str(tmp_path / "adapter"), base=given)).base.revision == hub.first


def test_a_run_of_an_earlier_release_resumes_and_is_pinned_from_then_on(hub, project, model_folder):
    hub.push("some/rows", rows("one"))
    inputs = begin(inputs_of(project, "data.train=some/rows"))
    inputs.store.write_identity(identity.identity_of(inputs.config, "train", inputs.models))
    assert inputs.store.identity()["data.train"] == "some/rows (train)"
    begin(inputs_of(project, "data.train=some/rows"))
    hub.push(MODEL.name, model_folder(seed=1))
    assert inputs_of(project, "data.train=some/rows").models["student"].base.revision == hub.first


@pytest.mark.parametrize(
    ("fault", "times", "only"),
    [(503, 9, "/api/"), (429, 9, "/tree/"), ("stall", 1, "/tree/"), (502, 9, "template"), ("drop", 9, "generat")],
)
def test_an_outage_that_passes_changes_neither_the_template_nor_the_stop_ids(
    hub, frozen, monkeypatch, fault, times, only
):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.3)
    hub.fail(fault, times, only)
    found = freeze(Source.of(MODEL))
    assert hub.faults == times
    assert (found.stop_ids, found.fields()["chat_template"]) == (frozen.stop_ids, frozen.fields()["chat_template"])


@pytest.mark.parametrize(("fault", "only"), [("stall", ""), (500, "/tree/"), (503, "generation"), (503, "template")])
def test_an_outage_that_lasts_is_called_one(hub, monkeypatch, fault, only):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.1)
    monkeypatch.setattr(downloads, "PATIENCE_S", 0)
    hub.fail(fault, only=only)
    with pytest.raises(RunError, match="cannot reach the hub for some/model"):
        freeze(Source.of(MODEL))


def test_what_is_absent_is_not_asked_for_again(hub):
    assert downloads.fetch(MODEL, "adapter_config.json") is None
    for model, cause in [({"name": "some/other"}, "Repository Not Found"), ({"revision": "v2"}, "Revision Not Found")]:
        hub.requests.clear()
        with pytest.raises(InputError, match=f"(?s)there is no folder.*{cause}"):
            Source.of(MODEL.model_copy(update=model))
        assert len(hub.requests) == 1


def test_a_cached_commit_needs_no_hub(hub, model_folder, monkeypatch, tmp_path):
    expected = freeze(source := Source.of(MODEL))
    assert has_weights_of(source.base, model_folder())
    hub.fail(503)
    hub.requests.clear()
    assert freeze(source).fingerprint == expected.fingerprint
    assert has_weights_of(source.base, model_folder())
    assert not hub.requests
    assert Source.of(MODEL) == source

    go_offline(monkeypatch)
    cache = tmp_path / "hub/models--some--model"
    template = (cache / f"snapshots/{hub.first}/chat_template.jinja").rename(cache / "template")
    with pytest.raises(InputError, match=r"HF_HUB_OFFLINE is set\. It needs chat_template\.jinja"):
        freeze(Source.of(MODEL))
    template.rename(cache / f"snapshots/{hub.first}/chat_template.jinja")
    shutil.rmtree(cache / "trees")  # as in a cache that other programs filled
    assert freeze(Source.of(MODEL)).fingerprint == expected.fingerprint


@pytest.mark.parametrize("fault", [429, "drop"])
def test_a_cache_that_transformers_filled_is_used_in_an_outage(hub, frozen, model_folder, tmp_path, caplog, fault):
    hub.push(MODEL.name, hub.repositories[MODEL.name]["main"][1] | {"trainer_state.json": b"{}"})
    AutoTokenizer.from_pretrained(MODEL.name)
    AutoModelForCausalLM.from_pretrained(MODEL.name)
    hub.fail(fault)
    for _ in ("with the list of files, if there is one", "without"):
        assert freeze(source := Source.of(MODEL)).fingerprint == frozen.fingerprint
        assert has_weights_of(source.base, model_folder())
        shutil.rmtree(tmp_path / "hub/models--some--model/trees", ignore_errors=True)
    assert "will try again" not in caplog.text


def test_a_cache_that_may_lack_the_template_is_not_taken_for_whole(hub, frozen):
    for name in ("config.json", "generation_config.json", "tokenizer_config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download(MODEL.name, name)
    hub.fail(503, 5)
    assert freeze(Source.of(MODEL)).fingerprint == frozen.fingerprint


def test_a_name_that_may_be_a_mistyped_path_is_not_waited_for(hub, project, monkeypatch, tmp_path, caplog):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    hub.fail(503)
    with pytest.raises(RunError, match="runs/sfr, and there is no such folder"):
        Source.of(ModelConfig(name="runs/sfr"))

    def no_network(transport, request):
        raise huggingface_hub.utils.httpx.ConnectError("Name or service not known")

    monkeypatch.setattr(huggingface_hub.utils.httpx.HTTPTransport, "handle_request", no_network)
    with pytest.raises(RunError, match="rums/sft, and there is no such folder"):
        Source.of(ModelConfig(name="rums/sft"))
    with pytest.raises(RunError, match="dara/train"):
        read_inputs(load_config(project, ["data.train=dara/train"]), project.parent, "train")
    assert "will try again" not in caplog.text


def test_further_templates_and_sharded_weights_are_loaded(hub, model_folder, tmp_path):
    folder = shutil.copytree(model_folder(), tmp_path / "sharded", ignore=shutil.ignore_patterns("*.safetensors"))
    whole = load_model(ModelConfig(name=str(model_folder())), torch.float32, "cpu", 64)
    whole.save_pretrained(folder, max_shard_size="100KB")
    (folder / downloads.MORE_TEMPLATES).mkdir()
    (folder / downloads.MORE_TEMPLATES / "tool_use.jinja").write_text("tools")
    hub.push(MODEL.name, folder)
    assert freeze(source := Source.of(MODEL)).fields()["chat_template"]["tool_use"] == "tools"
    assert has_weights_of(source.base, model_folder())


def test_a_data_set_by_name_gives_its_splits(hub, project):
    hub.push("some/rows", rows("one", "two") | {"test.jsonl": b'{"prompt": "held out", "answer": "1"}\n'})
    inputs = inputs_of(project, "data.train=some/rows", "data.eval={dataset: some/rows}")
    assert [row.prompt[0]["content"] for row in inputs.train + inputs.held_out] == ["one", "two", "held out"]
    assert inputs.held_out[0].columns == {"answer": "1"}


def test_a_data_set_is_pinned_and_known_by_its_rows(hub, project):
    hub.push("some/rows", rows("one"))
    hub.fail(503, 9, "datasets/some/rows/resolve")
    begin(inputs_of(project, "data.train=some/rows"))
    same, other = hub.push("some/rows", rows("one") | {"notes": b"new"}), hub.push("some/rows", rows("two"))
    assert [row.prompt[0]["content"] for row in inputs_of(project, "data.train=some/rows").train] == ["one"]
    assert identity.resumed_step(inputs_of(project, f"data.train={{dataset: some/rows, revision: {same}}}")) == 1
    with pytest.raises(InputError, match=r"data\.train: was 'rows \w+', is now 'rows"):
        identity.resumed_step(inputs_of(project, f"data.train={{dataset: some/rows, revision: {other}}}"))


def test_a_data_set_is_never_read_from_the_cache_of_another_commit(hub, project, monkeypatch):
    first = hub.push("some/rows", rows("one"))
    hub.push("some/rows", rows("two"))
    inputs_of(project, "data.train=some/rows")
    pinned = f"data.train={{dataset: some/rows, revision: {first}}}"
    hub.fail(503)
    monkeypatch.setattr(downloads, "PATIENCE_S", 0)
    with pytest.raises(RunError, match=f"not of the commit {first}"):
        inputs_of(project, pinned)
    go_offline(monkeypatch)
    with pytest.raises(InputError, match=f"not of the commit {first}"):
        inputs_of(project, pinned)
    assert inputs_of(project, "data.train=some/rows").train[0].prompt[0]["content"] == "two"


@pytest.mark.slow
def test_a_whole_run_resumes_and_merges_after_a_push(project, model_folder, tmp_path):
    with Hub().serving() as hub:
        first = hub.push(MODEL.name, model_folder())

        def run(cache, *arguments):
            own = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / cache), "HF_HUB_OFFLINE": "0"}
            own |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
            subprocess.run([sys.executable, "-m", "verbatim", *arguments], env=os.environ | own, check=True)

        train = "train", project, f"model.name={MODEL.name}", "data.eval=null"
        run("first", *train, "train.steps=1")
        hub.push(MODEL.name, model_folder(seed=1))
        hub.fail(503, 2)
        run("second", *train, "train.steps=2")
        run("third", "merge", tmp_path / "run", tmp_path / "merged")
    assert len((tmp_path / "run/metrics.jsonl").read_text().splitlines()) == 2
    assert {path.name for path in tmp_path.glob("*/hub/*/snapshots/*")} == {first}
