"""Runs, locks and data in object storage, on a real S3 server."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from common import locks, outages, urls
from common.config import DataSource, ModelConfig
from common.data.places import resolved
from common.errors import InputError, RunError, StoreError
from common.files import remove, unfinished, write_atomically
from common.locks import Lease
from common.model.source import Source
from common.store import RunStore
from common.urls import Url, local, location

served = pytest.mark.tools


@pytest.fixture(params=["folder", pytest.param("bucket", marks=served)])
def store(request, tmp_path):
    return RunStore((tmp_path if request.param == "folder" else request.getfixturevalue("bucket")) / "run")


@pytest.mark.parametrize("text", ["s3://b/run", "s3://b/run/", "S3://b//run", " s3://b/run", Path("s3://b/run")])
def test_a_url_is_read_as_it_is_typed(text):
    assert str(location(text)) == "s3://b/run"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("GS://b/run", "only s3://"),
        (Path("gs://b/run"), "only s3://"),
        ("s3://", "BUCKET"),
        ("s3://host:9000/b", "port"),
        ("s3://b/../c", "no `..`"),
    ],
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
def test_of_two_writers_that_both_saw_no_lease_one_gets_it(bucket, monkeypatch):
    files, rival = Url.files, []

    def overtaken(url):
        found = files(url)
        monkeypatch.undo()
        rival.append(Lease.take(bucket))
        return found

    monkeypatch.setattr(Url, "files", overtaken)
    assert Lease.take(bucket) is None
    rival[0].require_held()


@served
def test_a_writer_whose_lease_was_taken_over_commits_nothing(bucket, monkeypatch):
    store = RunStore(bucket)
    (store.checkpoint(2) / "weights").write_bytes(b"the successor's, still without a manifest")
    with store.locked():
        monkeypatch.setattr(locks, "EXPIRE_S", -1)  # as if it had been frozen for long
        successor = Lease.take(bucket / ".lock")
        store.record_step({"step": 1})
        with pytest.raises(RunError, match="has taken over"):
            store.commit(store.checkpoint(1), b"{}")
        with pytest.raises(RunError, match="has taken over"):
            store.prune()
    successor.require_held()
    assert (store.saved_step, store.metrics()) == (0, [])
    assert (store.checkpoint(2) / "weights").exists()


@pytest.fixture
def away(monkeypatch):
    """A list of functions. While it has one, a request to write fails, and takes one off the list and calls it."""
    file_system, failures = urls._file_system, []

    class Failing:
        def __init__(self, bucket):
            self._real = file_system(bucket)

        def __getattr__(self, name):
            if name == "open_output_stream" and failures:
                failures.pop()()
                raise OSError("AWS Error NETWORK_CONNECTION during PutObject operation")
            return getattr(self._real, name)

    monkeypatch.setattr(urls, "_file_system", Failing)
    monkeypatch.setattr(outages, "outage", outages.Outage())
    return failures


@served
def test_a_write_is_not_tried_again_after_a_takeover(bucket, away, monkeypatch):
    monkeypatch.setattr(locks, "RENEW_S", 600)
    with RunStore(bucket).locked():
        monkeypatch.setattr(locks, "EXPIRE_S", -1)
        away.append(lambda: Lease.take(bucket / ".lock"))
        with pytest.raises(RunError, match="has taken over"):
            (bucket / "weights").write_bytes(b"old")
    assert not (bucket / "weights").exists()


@served
def test_a_run_saves_after_an_outage_that_outlasted_its_patience(bucket, away, monkeypatch):
    monkeypatch.setattr(locks, "RENEW_S", 0.05)
    monkeypatch.setattr(outages, "PATIENCE_S", 0)
    with (store := RunStore(bucket)).locked():
        away += [int] * 4
        store.record_step({"step": 1})
        while away:
            threading.Event().wait(0.02)
        store.commit(store.checkpoint(1), b"{}")
    assert (store.saved_step, store.metrics()) == (1, [{"step": 1}])


@pytest.mark.parametrize("cause", ["status 408", "status 503"])
def test_requests_share_one_patience_and_a_second_signal_ends_it(monkeypatch, cause):
    clock = SimpleNamespace(now=0)
    clock.monotonic, clock.sleep = lambda: clock.now, lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(outages, "time", clock)
    monkeypatch.setattr(outages, "outage", outages.Outage())

    def fail():
        raise OSError(f"AWS Error UNKNOWN (HTTP {cause})")

    def waited():
        before = clock.now
        with pytest.raises(StoreError):
            outages.patiently(fail, "place")
        return round(clock.now - before, -1)

    assert [waited(), waited()] == [600, 0]
    clock.sleep(3600)
    assert waited() == 600
    outages.patiently(int, "place")
    assert waited() == 600
    outages.patiently(int, "place")
    outages.outage.give_up()
    assert waited() == 0


@served
def test_start_stands_in_only_for_a_model_that_is_gone_or_unfinished(bucket):
    store, earlier = RunStore(bucket / "run"), RunStore(bucket / "earlier")
    for own in (store, earlier):
        own.write_identity({})
    for folder in (store.start, store.checkpoint(1)):
        store.commit(folder, b"{}")
    cases = {bucket / "model": False, bucket / "gone": True, earlier.checkpoint(1): True}
    for model, is_replaced in cases.items():
        if model.name != "gone":
            (model / "config.json").write_bytes(b"{}")
        store.settings_file.write_bytes(f"model: {{name: '{model}'}}".encode())
        assert store.stands_in_for(model) == is_replaced
    with pytest.raises(InputError, match="not a whole checkpoint"):
        Source.of(ModelConfig(name=str(earlier.checkpoint(1))))


@served
def test_a_run_asks_for_nothing_outside_its_folder_and_is_not_made_over_a_file(bucket, monkeypatch):
    call, asked, store = Url._call, [], RunStore(bucket / "runs/first")
    (store.path / ".lock/notes.txt").write_bytes(b"")
    monkeypatch.setattr(Url, "_call", lambda url, action: asked.append(url) or call(url, action))
    store.require_usable()
    with store.locked():
        store.begin({"model": {"name": "owner/name"}}, {})
    assert all(urls.is_within(url, store.path) for url in asked)
    with pytest.raises(InputError, match="it is a file"):
        RunStore(store.settings_file).require_usable()


@served
def test_a_refusal_is_reported_at_once_and_an_outage_is_not_an_absent_file(bucket, monkeypatch):
    with pytest.raises(InputError, match="the store refused"):
        Url.parse("s3://bucket/x")._call(lambda store, key: _with_wrong_secret(monkeypatch).get_file_info(key))

    def away(store, key):
        raise OSError("AWS Error NETWORK_CONNECTION during HeadObject operation")

    monkeypatch.setattr(outages, "PATIENCE_S", 0)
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
