"""The examples and the code in the manual run, and the manual names everything public."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxsleep as js

pytestmark = pytest.mark.xdist_group("other")

ROOT = Path(__file__).parents[1]


def python(*arguments, cwd=ROOT):
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_code_in_the_manual_runs(tmp_path):
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    blocks = [block for page in pages for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)]
    assert python("-c", "\n".join([*blocks, "print('done')"]), cwd=tmp_path) == "done\n"


def test_reference_names_everything_public():
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    assert [name for name in js.__all__ if f"`{name}" not in reference] == []


def test_towers_example_sleeps_and_wakes_six_bodies_in_every_tenth_world():
    shares = [float(share) for share in re.findall(r"([\d.]+)% awake", python("examples/towers.py"))]
    assert shares[:5] == pytest.approx([100, 0, 0, 10 / 21, 60 / 21], abs=0.06)


def test_crates_example_drops_only_what_was_woken():
    heights = re.findall(r"-> ([\d.]+) m", python("examples/sleeping_crates.py"))
    assert list(map(float, heights)) == pytest.approx([4.5, 3, 0.5, 4.5, 0.5, 7, 3.5, 1.5], abs=0.02)
