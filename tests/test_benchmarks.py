"""The benchmarks take too long for a test, but must keep up with the source that they import."""

import pkgutil

import pytest

from tests.tiny import ROOT


@pytest.mark.parametrize(
    "name", sorted(path.stem for path in ROOT.glob("benchmarks/*.py") if "def main(" in path.read_text())
)
def test_a_benchmark_imports(name):
    assert callable(pkgutil.resolve_name(f"benchmarks.{name}:main"))
