import sys

import pytest

from common.errors import RunError
from verbatim.monitoring.console_log import copied_to


def test_it_keeps_both_streams_and_the_error_as_plain_text(tmp_path, capsys):
    def run():
        with copied_to(tmp_path / "log"):
            print("\x1b[2Kbar 1\r\x1b[2Kbar 2\r\x1b[2K\x1b[1mstep 1\x1b[0m\r")
            print("from an actor: 日本\a", file=sys.stderr)
            raise RunError("it failed\nfor a reason")

    with pytest.raises(RunError):
        run()
    print("afterwards")
    lines = [line.partition("Z ")[2] for line in (tmp_path / "log").read_text().splitlines()]
    assert lines[0] == "step 1"
    assert lines[1].startswith("from an actor: 日本")
    assert lines[2:] == ["error: it failed", "for a reason"]
    assert "bar 2" in capsys.readouterr().out
