"""The two sets of pinned versions, and the scripts that choose between them."""

import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
PLAIN, WITH_VLLM = "constraints.txt", "constraints-vllm.txt"


def pins(file):
    lines = [line.split("==") for line in (ROOT / file).read_text().splitlines() if not line.startswith("#")]
    return {canonicalize_name(name): version for name, version in lines}


def test_the_pins_differ_only_where_vllm_needs_them_to():
    with_vllm = pins(WITH_VLLM)
    differing = {name for name, version in pins(PLAIN).items() if with_vllm.get(name, version) != version}
    assert differing <= {"torch", "transformers"}


def test_every_requirement_has_a_pin_with_vllm_that_satisfies_it():
    project, with_vllm = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"], pins(WITH_VLLM)
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for requirement in map(Requirement, group):
            assert with_vllm[canonicalize_name(requirement.name)] in requirement.specifier, requirement


def test_the_gpu_image_takes_its_versions_from_the_same_file():
    recipe = (ROOT / "k8s/Dockerfile").read_text()
    assert f"--extra vllm --constraint {WITH_VLLM}" in recipe
    assert re.search(f"^COPY .*{WITH_VLLM}", recipe, re.MULTILINE)
    assert "==" not in recipe


@pytest.mark.parametrize(
    ("extras", "has_vllm", "expected"),
    [("", False, PLAIN), ("dev,vllm", False, WITH_VLLM), ("vllm", False, WITH_VLLM), ("dev", True, WITH_VLLM)],
)
def test_setup_keeps_to_vllms_pins_once_it_is_there(tmp_path, extras, has_vllm, expected):
    """The installers here only print their arguments. CI's own installs run the real ones."""
    (tmp_path / "bin").mkdir()
    for program in ("pip", "uv", "vllm") if has_vllm else ("pip", "uv"):
        (tmp_path / "bin" / program).symlink_to(shutil.which("echo"))
    shown = subprocess.check_output([ROOT / "scripts/setup", extras], env=os.environ | {"VENV": tmp_path}, text=True)
    assert f"--constraint {expected} --editable" in shown
