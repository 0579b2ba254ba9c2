"""Runs, locks and data in object storage, on a real S3 server."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from common import locks, urls
from common.config import DataSource
from common.data.places import resolved
from common.errors import InputError, RunError, StoreError
from common.files import remove, unfinished, write_atomically
from common.locks import Lease
from common.store import RunStore
from common.urls import Url, local, location

served = pytest.mark.tools


@pytest.fixture(params=["folder", pytest.param("bucket", marks=served)])
def store(request, tmp_path):
    return RunStore((tmp_path if request.param == "folder" else request.getfixturevalue("bucket")) / "run")


@pytest.mark.parametrize("text", ["s3://b/run", "s3://b/run/", "S3://b//run", Path("s3://b/run")])
def test_a_url_is_read_as_it_is_typed(text):
    assert str(location(text)) == "s3://b/run"


@pytest.mark.parametrize(
    ("text", "cause"),
    [("gs://b/run", "only s3://"), ("s3://", "BUCKET"), ("s3://host:9000/b", "port"), ("s3://b/../c", "no `..`")],
)
def test_a_url_that_cannot_be_used_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        location(text)


def test_a_checkpoint_counts_only_once_it_is_committed_and_the_logs_are_stored(store):
    with store.locked():
        for step in (1, 2, 3):
            store.record_step({"step": step})
            write_atomically(unfinished(store.checkpoint(step)) / "weights", b"1")
            assert store.saved_step == step - 1
            if step < 3:
                store.commit(store.checkpoint(step), b"{}")
                assert (store.path / "metrics.jsonl").read_bytes().count(b"\n") == step
        store.prune(keep=1)
    assert [path.name for path in (store.path / "checkpoints").iterdir()] == ["step-000002"]
    assert [record["step"] for record in store.metrics()] == [1, 2, 3]


def test_a_second_writer_is_refused_or_waits(store, caplog):
    def second():
        with store.locked(timeout_s=60):
            return store.metrics()

    with ThreadPoolExecutor() as threads:
        with store.locked():
            with pytest.raises(InputError, match="another process is training"), store.locked():
                pass
            waiting = threads.submit(second)
            while "waiting up to 60 s" not in caplog.text:
                threading.Event().wait(0.02)
            store.record_step({"step": 1})
        assert waiting.result() == [{"step": 1}]


@served
def test_of_writers_that_start_together_at_most_one_gets_the_lease(bucket):
    with ThreadPoolExecutor(6) as threads:
        for number in range(10):
            assert sum(map(bool, threads.map(Lease.take, [bucket / str(number)] * 6))) <= 1


@served
def test_a_writer_whose_lease_was_taken_over_commits_nothing(bucket, monkeypatch):
    store = RunStore(bucket)
    with store.locked():
        monkeypatch.setattr(locks, "EXPIRE_S", -1)  # as if it had been frozen for long
        successor = Lease.take(bucket / ".lock")
        store.record_step({"step": 1})
        with pytest.raises(RunError, match="has taken over"):
            store.commit(store.checkpoint(1), b"{}")
    successor.require_held()
    assert (store.saved_step, store.metrics()) == (0, [])


@served
def test_a_refusal_is_reported_at_once_and_an_outage_is_not_an_absent_file(bucket, monkeypatch):
    with pytest.raises(InputError, match="the store refused"):
        Url.parse("s3://bucket/x")._call(lambda store, key: _with_wrong_secret(monkeypatch).get_file_info(key))

    def away(store, key):
        raise OSError("AWS Error NETWORK_CONNECTION during HeadObject operation")

    monkeypatch.setattr(urls, "PATIENCE_S", 0)
    with pytest.raises(StoreError, match="has not answered"):
        bucket._call(away)


def _with_wrong_secret(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    return urls._file_system.__wrapped__("bucket")


@served
def test_a_copy_follows_the_store(bucket):
    for name in ("a", "b", "big/c"):
        (bucket / name).write_bytes(b"1")
    assert (local(bucket / "big/c").read_bytes(), (local(bucket) / "b").read_bytes()) == (b"1", b"1")
    (bucket / "a").write_bytes(b"22")
    remove(bucket / "b")
    copy = local(bucket, lambda name: name == "a")
    assert {path.name: path.read_bytes() for path in copy.rglob("[!.]*") if path.is_file()} == {"a": b"22", "c": b"1"}


@served
def test_data_is_a_file_a_folder_or_a_glob(bucket):
    for name in ("train/1.jsonl", "train/2.jsonl", "train/more/3.jsonl", "train/notes.md", "test/1.jsonl"):
        (bucket / name).write_bytes(b"{}")

    def files(name):
        found = resolved(DataSource(files=[f"{bucket}/{name}"]), Path, "train").files
        return [file.removeprefix(f"{bucket}/train/") for file in found]

    assert files("train/2.jsonl") == ["2.jsonl"]
    assert files("train/*.jsonl") == files("tr*/?.jsonl") == ["1.jsonl", "2.jsonl"]
    assert files("train") == files("train/**/*.jsonl") == ["1.jsonl", "2.jsonl", "more/3.jsonl"]
    with pytest.raises(ValueError, match="several splits"):
        files("")
    with pytest.raises(ValueError, match="no data file at s3://"):
        files("train/4.jsonl")
