import os
import subprocess
import sys

import pytest

from tests.tiny import ROOT

TWICE = """
import ray
from verbatim.runtime.cluster import connected

for number in (1, 2):
    with connected():
        print("answer", ray.get(ray.remote(lambda own: own).remote(number)))
"""


@pytest.mark.cluster
def test_one_process_can_start_a_cluster_for_each_of_its_runs():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    done = subprocess.run([sys.executable, "-c", TWICE], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["answer", "1", "answer", "2"], done.stderr
