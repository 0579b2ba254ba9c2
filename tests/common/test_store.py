"""A run's folder: what a resume keeps of it, and what it refuses."""

import json

import pyarrow as pa
import pytest

from common.errors import InputError, RunError
from common.store import FORMAT, RunStore


@pytest.fixture
def store(tmp_path):
    return RunStore(tmp_path)


def ran(store, steps, saved):
    """Leaves what a run does that crashes after so many steps."""
    store.start.mkdir()
    store.record_evaluation({"step": 0})
    for step in range(1, steps + 1):
        store.record_step({"step": step})
        store.record_evaluation({"step": step})
        store.write_archive(step, pa.table({"step": [step]}))
    for step in saved:
        store.checkpoint(step).mkdir(parents=True)
        (store.checkpoint(step) / "weights").write_text(str(step))


def kept(store):
    logs = store.metrics(), store.evaluations()
    return *([record["step"] for record in log] for log in logs), store.archive_steps(), store.start.exists()


def test_a_resume_keeps_exactly_the_steps_up_to_its_checkpoint(store):
    ran(store, 4, saved=[2])
    store.begin({}, {})
    assert kept(store) == ([1, 2], [0, 1, 2], [1, 2], True)


def test_a_run_with_no_checkpoint_begins_anew(store, frozen):
    ran(store, 2, saved=[])
    store.begin({}, {"student": frozen})
    assert kept(store) == ([], [], [], False)
    assert store.tokenizer() == frozen


def test_only_the_last_checkpoint_is_set_aside_and_only_for_an_earlier_one(store):
    ran(store, 4, saved=[2, 4])
    assert [store.set_aside(folder) for folder in (store.start, store.checkpoint(2))] == [None, None]
    place = store.set_aside(store.checkpoint(4))
    assert store.set_aside(store.checkpoint(2)) is None
    store.prune(1)
    assert (store.checkpoint_steps(), (place / "weights").read_text()) == ([2], "4")


@pytest.mark.parametrize(("keep", "steps"), [(None, [9, 999_999, 1_000_000]), (2, [999_999, 1_000_000])])
def test_pruning_leaves_the_newest_whole_checkpoints(store, keep, steps):
    ran(store, 0, saved=[9, 999_999, 1_000_000])
    (store.path / "checkpoints/.step-1000001.partial").mkdir()
    store.prune(keep)
    assert store.checkpoint_steps() == steps
    assert set((store.path / "checkpoints").iterdir()) == set(map(store.checkpoint, steps))


@pytest.mark.parametrize(
    ("marker", "message"),
    [(json.dumps({"format": FORMAT + 1, "identity": {}}), "newer than this release"), ("{", r"run\.json is damaged")],
)
def test_a_marker_that_cannot_be_read_is_refused(store, marker, message):
    (store.path / "run.json").write_text(marker)
    with pytest.raises(InputError, match=message):
        store.identity()


@pytest.mark.parametrize("line", ['{"step": 2', '{"reward": 1}', "[2]"])
def test_a_line_that_is_no_record_is_refused_unless_a_crash_cut_it_short(store, line):
    (log := store.path / "metrics.jsonl").write_text(f'{{"step": 1}}\n{line}')
    assert store.metrics() == [{"step": 1}]
    log.write_text(log.read_text() + "\n")
    with pytest.raises(InputError, match=r"metrics\.jsonl has a line that is not a record"):
        store.metrics()


def test_a_log_that_cannot_be_written_fails_the_run(store):
    (store.path / "metrics.jsonl").mkdir()
    with pytest.raises(RunError, match="cannot write in"):
        store.record_step({"step": 1})


def test_a_comparison_overwrites_no_other_and_stays_only_if_it_wrote(store):
    for text in ("first", "", "second"):
        with store.new_comparison() as folder:
            if text:
                (folder / "summary").write_text(text)
    found = {folder.name: (folder / "summary").read_text() for folder in (store.path / "evals").iterdir()}
    assert found == {"001": "first", "002": "second"}
