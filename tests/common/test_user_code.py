"""A run imports one version of the user's files, whatever becomes of them."""

import subprocess
import sys
from textwrap import dedent

import pytest

from common.store import RunStore
from tests.tiny import ROOT


@pytest.fixture
def run(tmp_path):
    """Writes the files, and gives what the program prints. Each needs a process of its own, as a worker has."""

    def run(files, program):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        start = f"""
            from pathlib import Path
            from common import user_code
            here = Path({str(tmp_path)!r})
            gather, load = lambda name: user_code.gather(f"{{here}}/{{name}}", here), user_code.load
        """
        command = [sys.executable, "-c", dedent(start) + dedent(program)]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        return (result.stdout + result.stderr).strip()

    return run


def test_edits_reach_neither_a_new_worker_nor_a_late_import_and_data_is_still_found(run):
    reward = """
        from pathlib import Path
        import early

        def score():
            from parts import late
            return early.VALUE, late.VALUE, Path(__file__).with_name("table.txt").read_text()
    """
    files = {"reward.py": dedent(reward), "early.py": "VALUE = 1", "parts/late.py": "VALUE = 2", "table.txt": "three"}
    program = """
        code = gather("reward.py:score")
        (here / "early.py").write_text("VALUE = 8")
        (here / "reward.py").write_text("half written (")
        score = load(code)
        (here / "parts/late.py").write_text("VALUE = 9")
        print(score())
    """
    assert run(files, program) == "(1, 2, 'three')"


@pytest.mark.parametrize(("second", "printed"), [("VALUE = 2.0", None), ("VALUE = 1.0", "[1.0, 1.0]")])
def test_local_modules_of_one_name_are_refused_unless_they_are_the_same(run, tmp_path, second, printed):
    reward = "import scale\ndef score(): return scale.VALUE"
    files = {"a/reward.py": reward, "b/reward.py": reward, "a/scale.py": "VALUE = 1.0", "b/scale.py": second}
    found = run(files, 'print([load(gather(f"{name}/reward.py:score"))() for name in "ab"])')
    assert found.endswith(
        printed or f"{tmp_path}/a/scale.py and {tmp_path}/b/scale.py would both be imported as scale; rename one"
    )


def test_files_of_one_name_stay_apart_and_one_file_is_imported_once(run):
    files = {
        f"{name}/math.py": f"import math\nprint('{name}')\ndef f(): return math.floor(1.5)\ng = f" for name in "ab"
    }
    program = 'print([load(gather(name))() for name in ("a/math.py:f", "b/math.py:f", "a/math.py:g")])'
    assert run(files, program).split("\n") == ["a", "b", "[1, 1, 1]"]


def test_a_file_that_another_imports_is_one_module(run):
    files = {
        "first.py": "calls = []\ndef f(): calls.append(1)",
        "second.py": "import first\ndef f(): return first.calls",
    }
    assert run(files, 'load(gather("first.py:f"))(); print(load(gather("second.py:f"))())') == "[1]"


def test_the_store_keeps_the_code_of_each_step_that_it_has(tmp_path):
    store, first = RunStore(tmp_path), {tmp_path / "job-1/reward.py": b"1", tmp_path / "job-1/parts/a.py": b"a"}
    assert store.keep_code({tmp_path / "draft.py": b"0"}) == store.keep_code(first) == []
    store.checkpoint(3).mkdir(parents=True)
    moved = {tmp_path / "job-2/reward.py": b"2", tmp_path / "job-2/parts/a.py": b"a"}
    assert list(map(str, store.keep_code(moved))) == ["reward.py"]
    assert (store.code(4) / "reward.py").read_bytes() == b"2"
    assert store.keep_code(moved | {tmp_path / "job-2/reward.py": b"1"}) == []
    assert sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("code/**/*.py")) == [
        "code/step-000001/parts/a.py",
        "code/step-000001/reward.py",
    ]
