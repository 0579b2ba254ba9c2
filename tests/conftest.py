import functools
import json
import os
import shutil
import socket
import tempfile
import uuid
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import yaml

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.pop("RAY_ADDRESS", None)
os.environ.update(RAY_worker_niceness="0")  # or the other half of the suite starves a test's actors

from common.config import ModelConfig
from common.urls import Url
from tests import tiny
from tests.tiny import freeze, new_trainer


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    @functools.cache
    def make(name="llama", **options):
        return tiny.make_model(tmp_path_factory.mktemp(name), name, **options)

    return make


@pytest.fixture(scope="session")
def seeing_folder(tmp_path_factory):
    from tests.seeing import make_seeing_model

    return functools.cache(lambda kind: make_seeing_model(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="session")
def frozen(model_folder):
    return freeze(ModelConfig(name=str(model_folder())))


@pytest.fixture
def make_trainer(model_folder, frozen):
    def make(architecture="llama", resume=None, **sections):
        return new_trainer(tiny.make_config(model_folder(architecture), **sections), frozen, "cpu", 128, resume)

    return make


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    """Actors get their variables when the cluster starts, so the port is held until a test needs the server."""
    from tests.s3 import environment_for

    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        os.environ.update(environment_for(held.getsockname()[1]))
        os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))  # which would move as well
        os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
        yield held


@pytest.fixture(scope="session")
def s3_server(s3_port, tmp_path_factory):
    from tests.s3 import S3Server

    port = s3_port.getsockname()[1]
    s3_port.close()
    with closing(S3Server(tmp_path_factory.mktemp("s3"), port)) as server:
        yield server


@pytest.fixture
def bucket(s3_server):
    """An empty place on a real S3 server."""
    return Url.parse(s3_server.url) / uuid.uuid4().hex


@pytest.fixture(scope="session")
def ray_cluster(s3_port):
    from tests import forking, programs  # here, so that the GPU tests can be collected with few libraries
    from verbatim.runtime import cluster

    with ExitStack() as stack:
        path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/forks"
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (environment := forking.driver_environment(path)).items():
                patch.setenv(name, value)
            if environment:
                stack.enter_context(programs.serving(*forking.with_server(path, "sleep", "infinity")))
            stack.enter_context(cluster.connected())
        yield


@pytest.fixture
def project(tmp_path, model_folder):
    """A user's folder, with a task that a random model can learn. Returns the config's path."""
    return make_project(tmp_path, model_folder())


def make_project(folder, model):
    shutil.copytree(Path(__file__).with_name("user_files"), folder, dirs_exist_ok=True)
    for name, count in {"train": 6, "eval": 4}.items():
        rows = [{"prompt": f"hello {name} {index}", "limit": 128} for index in range(count)]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {
        "model": {"name": str(model), "lora": {"rank": 8}},
        "data": {"train": "train.jsonl", "eval": "eval.jsonl", "chat": True},
        "rewards": ["rewards.py:low_ids"],
        "scoring": {"workers": 1},
        "rollout": {"engine": "torch", "group_size": 8, "max_tokens": 8},
        "train": {"steps": 4, "groups_per_step": 3, "lr": 2e-2},
        "eval": {"temperature": 1, "samples": 8},
        "metrics": {"port": None},
        "run": {"dir": str(folder / "run"), "checkpoint_every": 2, "timeout_s": 300},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder / "config.yaml"
